"""Which braces in a prompt are filled, which are refused, and which are text."""

import pytest

from flowgraph import Agent, AgentRearrange, Flow, FlowError, PhasedFanOutWorkflow, RunError, Swarm
from flowgraph.testing import ScriptedModel
from helpers import schema

TASK = {
    "people": [{"name": "Ada"}, {"name": "Bo"}],
    "Price (USD)": 5,
    "Weight [kg]": 6,
    "Margin %": 7,
    "a.b  c=": "{task.x}",
    "x": "X",
    "years": {2027: "now"},
}


def prompt_from(template):
    model = ScriptedModel({"Q&A bot": {"said": ["yes"]}})
    steps = [Agent(name="Q&A bot", output=schema(said=list)), Agent(name="a", prompt=template), Agent(name="later")]
    Flow('"Q&A bot" -> each(task.people) { a } -> later', steps).run(TASK, model=model)
    return min((r for r in model.requests if r.agent == "a"), key=lambda request: request.path).prompt


@pytest.mark.parametrize(
    ("template", "sent"),
    [
        ("{task.people[0].name} {task.people[-1]['name']} {task.people.1.name}", "Ada Bo Bo"),
        ("{task.Price (USD)} {task.Weight [kg]} {task.Margin %}", "5 6 7"),
        ('{task["a.b  c="]} {task."x"} {task.years[2027]}', "{task.x} X now"),
        ("{ task.x } {item.name }", "X Ada"),
        ('{"Q&A bot".said[0]} {Q&A bot.said} {Q&A bot}', 'yes ["yes"] {"said": ["yes"]}'),
        ('{"name": {item.name}}', '{"name": Ada}'),
        (
            "{{task}} {{task.people[0]}} {{ item.name }} {{task.x:>9}}",
            "{task} {task.people[0]} { item.name } {task.x:>9}",
        ),
    ],
)
def test_what_names_something_is_filled(template, sent):
    assert prompt_from(template) == sent


@pytest.mark.parametrize(
    "text",
    [
        '{"task": 1, "item": {"a": [2]}} {"task"} {task: 1} {}',
        r"\d{3} x{2,5} \p{L}+ {...} { 3 }",
        "if (ok) { item.count += 1; } else { task.run() } {item.x=1} { return item.x }",
        "{item.id: item for item in rows} {item[0] for item in rows} {x for x in rows}",
        "const { item } = props; {{ user.name }} {rows[0]} { color: red }",
    ],
)
def test_json_patterns_and_code_are_text(text):
    assert prompt_from(text) == text


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{item.name.upper()}", r"only fields can follow.*\{\{item.name.upper\(\)\}\}"),
        ("{task.x:>10}", "only fields can follow"),
        ("{task!r}", "only fields can follow"),
        ("{task.people[i]}", "only fields can follow"),
        ("{task.people[0:2]}", "only fields can follow"),
        ("{later[0]}", "'later' does not run before it"),
        ('{ "Q&A bot".sad }', "has no field 'sad'"),
    ],
)
def test_what_cannot_be_filled_is_a_compile_error(template, message):
    with pytest.raises(FlowError, match=message):
        prompt_from(template)


def test_fields_after_an_index_are_checked():
    people = {"type": "array", "items": schema(name=str)}
    steps = [Agent(name="a", output=people), Agent(name="b", prompt="{a[0].nmae}")]
    with pytest.raises(FlowError, match="Did you mean 'name'"):
        Flow("a -> b", steps)
    with pytest.raises(FlowError, match="has an output for every item"):
        Flow("each(2) { a } -> b", steps)


def test_an_index_past_the_end_fails_the_step():
    with pytest.raises(RunError, match="has no field '-3'"):
        prompt_from("{task.people[-3]}")


@pytest.mark.parametrize(
    ("build", "field"),
    [
        (lambda a: Flow("a", [a]), "task.topic"),
        (lambda a: Flow("each(task, as=row) { a }", [a]), "row['due date']"),
        (lambda a: Flow("each(task) { swarm(a) }", [a]), "item.name"),
        (lambda a: Flow("plan(a)", [a]), "task.topic"),
        (lambda a: Flow("plan(lead, a)", [a, Agent(name="lead")]), "item.name"),
        (lambda a: a.run({"topic": "trees"}), "task.topic"),
        (lambda a: AgentRearrange(agents=[a], flow="a").run("go"), "task.topic"),
        (lambda a: Swarm([a])("go"), "task.topic"),
        (lambda a: PhasedFanOutWorkflow(agents=[a]).run("go"), "task.topic"),
    ],
)
def test_a_field_in_a_system_prompt_is_a_compile_error(build, field):
    model = ScriptedModel()
    with pytest.raises(FlowError, match=r"system_prompt of .* prompt=") as raised:
        build(Agent(name="a", system_prompt=f"You know about {{{field}}}.", model=model))
    assert f"{{{{{field}}}}}" in str(raised.value) and not model.requests


def test_the_rest_of_a_system_prompt_is_sent_as_it_is():
    model, rest = ScriptedModel(), ' {task} {{task}} {name} {{user.name}} {"task.x": 1} {item.name}'
    Agent(name="a", system_prompt="{{task.topic}}" + rest, model=model).run("go")
    assert model.requests[0].messages[0]["content"] == "{task.topic}" + rest


def test_a_lead_may_write_any_system_prompt_and_indexes():
    system = "Mind {task.x} and {item.name}."
    steps = [
        {"id": "one", "agent": "w", "prompt": "Greet {task.people[1].name}"},
        {"id": "all", "agent": "w", "prompt": "Greet { item.name }", "for_each": "task.people"},
    ]
    plan = {"inline_agents": [{"name": "w", "system_prompt": system}], "phases": [{"title": "Go", "steps": steps}]}
    model = ScriptedModel({"lead": [plan, "done"]})
    assert Flow("plan(lead)", [Agent(name="lead", model=model)]).run(TASK).output == "done"
    asked = sorted([message["content"] for message in r.messages] for r in model.requests if r.agent == "w")
    assert asked == [[system, "Greet Ada"], [system, "Greet Bo"], [system, "Greet Bo"]]


@pytest.mark.parametrize(
    ("setting", "place"), [("system_prompt: Mind { task.topic }", "4:27"), ("prompt: Say {task.x[i]}", "4:18")]
)
def test_the_error_is_placed_in_a_workflow_file(cli, write, setting, place):
    done = cli("check", write("w.yaml", f"flow: a\nagents:\n  a:\n    {setting}\n"))
    assert done.status and f"w.yaml:{place}" in done.err
