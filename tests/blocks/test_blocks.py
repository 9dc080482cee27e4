import enum

import networkx as nx
import pytest

from flowgraph import Agent, Flow, RunError, step
from flowgraph.testing import ScriptedModel
from helpers import Gauge, agents, schema

ROWS = [f"row-{n:04}" for n in range(300)]


def rows_in(prompt):
    return prompt.count("row-")


@pytest.mark.parametrize(
    ("text", "task"),
    [
        ("each(task) { a }", ROWS),
        ("each(task.rows) { a }", {"rows": ROWS, "rule": "keep"}),
        ("load -> each(load) { a }", "T"),
        ("load -> each(load) { pass -> each(1) { a } }", "T"),
        ("each(task, flatten=true) { a }", [ROWS[:100], ROWS[100:]]),
        ("each(task) { echo } -> each(echo) { a }", [row[4:] for row in ROWS]),
        ("all: each(task) { echo } -> each(all) { a }", [row[4:] for row in ROWS]),
    ],
)
@pytest.mark.parametrize("store", [None, True])
def test_each_prompt_holds_one_row(text, task, store):
    model = ScriptedModel()
    steps = {
        "a": Agent(name="a", model=model),
        "load": lambda: ROWS,
        "echo": lambda number: f"row-{number}",
    }
    Flow(text, steps).run(task, store=store)
    assert [rows_in(prompt) for prompt in model.prompts()] == [1] * len(ROWS)


def test_what_lies_beside_the_list_is_still_seen_and_the_item_comes_last():
    model = ScriptedModel()
    steps = {
        "rules": lambda: ["x", "y", "z"],
        "pick": lambda: {"rows": ["x"], "note": "careful"},
        "a": Agent(name="a", model=model),
    }
    Flow("rules, pick -> each(pick.rows) { a }", steps).run("T")
    [prompt] = model.prompts()
    assert '["x", "y", "z"]' in prompt and "careful" in prompt
    assert prompt.endswith("<item>\nx\n</item>")


def test_each_keeps_item_order_and_lists_what_it_skipped():
    async def invert(n):
        await Gauge(0.002 * (4 - n))(n)
        return 12 // n

    result = Flow("each(task, on_error=skip) { invert }", [invert]).run([1, 0, 3])
    assert (result.output, result.outputs, result.status) == ([12, None, 4], {"invert": [12, None, 4]}, "completed")
    assert [(f.step, f.item, "ZeroDivisionError" in f.error) for f in result.failures] == [("invert", 0, True)]
    assert Flow("each(task) { invert }", [invert]).run([]).outputs == {"invert": []}


def test_a_failed_fan_out_keeps_the_items_that_finished():
    with pytest.raises(RunError, match="for the item 0") as caught:
        Flow("each(task) { invert }", {"invert": lambda n: 12 // n}).run([1, 0, 3], concurrency=1)
    assert caught.value.result.outputs == {"invert": [12, None, None]}


@pytest.mark.parametrize(
    ("task", "says"),
    [
        ([1, 2, 3], "3 items, which is past max=2"),
        ("text", "needs a list"),
        (iter("ab"), "pass list"),
        (None, "needs a list"),
    ],
)
def test_each_never_truncates_or_guesses(task, says):
    gauge = Gauge()
    with pytest.raises(RunError, match=says):
        Flow("each(task, max=2) { work }", {"work": gauge}).run(task)
    assert gauge.calls == 0


@pytest.mark.parametrize("optimize", [True, False])
def test_a_second_fan_out_joins_lists_and_knows_where_each_item_came_from(optimize):
    @step(pure=True)
    def find(file):
        return {"file": file, "bugs": [f"{file}{n}" for n in range(2)] if file != "bad" else 1 / 0}

    @step(pure=True)
    def verify(*, bug, find):
        return f"{bug} in {find['file']}"

    flow = Flow("each(task, on_error=skip) { find } -> each(find.bugs, as=bug) { verify }", [find, verify])
    assert flow.run(["a", "bad", "b"], optimize=optimize).output == ["a0 in a", "a1 in a", "b0 in b", "b1 in b"]


def test_one_item_for_each_or_flattened():
    steps = {"pair": lambda n: [n, n], "text": str}
    assert Flow("each(2) { pair } -> each(pair) { text }", steps).run().output == ["[0, 0]", "[1, 1]"]
    assert Flow("each(2) { pair } -> each(pair, flatten=true) { text }", steps).run().output == ["0", "0", "1", "1"]


class Kind(enum.Enum):
    BUG = "bug"


@pytest.mark.parametrize(
    ("value", "arm"), [(" BUG ", "fix"), (Kind.BUG, "fix"), (True, "fix"), (2, "answer"), ("other", "other")]
)
def test_route_runs_one_arm_and_the_join_runs_once(value, arm):
    steps = {"fix": lambda: "fix", "answer": lambda: "answer", "reply": lambda got, *, fix: [got, fix]}
    result = Flow("route(task) { bug, true => fix; 2 => answer; else => pass } -> reply", steps).run(value)
    assert result.output == [arm, "fix" if arm == "fix" else None]
    assert set(result.outputs) == {arm, "reply"} - {"other"}


def test_an_agent_sees_only_the_arm_that_ran():
    model = ScriptedModel({"classify": {"kind": "bug"}})
    steps = [Agent(name="classify", output=schema(kind=str)), *agents("fix answer reply")]
    Flow("classify -> route(classify.kind) { bug => fix; question => answer } -> reply", steps).run("T", model=model)
    assert 'of="fix"' in model.prompts("reply")[0] and 'of="answer"' not in model.prompts("reply")[0]


def test_no_matching_arm_shows_the_value():
    with pytest.raises(RunError, match='"praise", which matches no arm'):
        Flow("route(task) { bug => pass }").run("praise")


def review_loop(options="", approvals=(False, True)):
    model = ScriptedModel({"writer": ["draft 1", "draft 2", "draft 3"], "critic": [{"ok": ok} for ok in approvals]})
    steps = {
        "writer": Agent(name="writer", model=model),
        "critic": Agent(name="critic", model=model, output=schema(ok=bool)),
        "publish": lambda *, writer: writer,
    }
    return Flow(f"loop(until=critic.ok, max=3{options}) {{ writer -> critic }} -> publish", steps), model


def test_a_loop_ends_when_until_holds_and_agents_see_earlier_rounds():
    flow, model = review_loop()
    result = flow.run("T")
    assert (result.output, result.usage.calls) == ("draft 2", 4)
    assert model.prompts("writer")[1].count("draft 1") == 1
    assert nx.is_directed_acyclic_graph(result.graph)
    assert nx.dag_longest_path_length(result.graph) == 5


def test_nothing_unapproved_flows_on():
    with pytest.raises(RunError, match="did not hold in max=3") as caught:
        review_loop(approvals=[False])[0].run("T")
    assert caught.value.result.outputs == {"writer": "draft 3", "critic": {"ok": False}}
    assert review_loop(", on_limit=continue", [False])[0].run("T").output == "draft 3"


def test_a_later_step_means_the_round_before():
    steps = {"first": lambda got, *, second: [got, second], "second": len}
    assert Flow("loop(max=1) { first -> second }", steps).run("T").outputs["first"] == ["T", None]
    assert Flow("loop(max=2) { first -> second }", steps).run("T").outputs["first"] == [2, 2]


def test_try_falls_back_and_lets_the_rest_of_its_body_finish():
    gauge = Gauge()
    steps = {"search": lambda: 1 / 0, "work": gauge, "recall": lambda task: f"recalled {task}"}
    result = Flow("try { search, (work -> work) } else { recall }", steps).run("T")
    assert (result.output, gauge.calls, [failure.step for failure in result.failures]) == ("recalled T", 2, ["search"])
    with pytest.raises(RunError, match="search"):
        Flow("try { search } else { search }", steps).run("T")


def test_a_nested_flow_has_its_own_scope_and_fails_its_step():
    model = ScriptedModel()
    inner = Flow("b", agents("b"), name="inner")
    Flow("a -> inner -> c", [inner, *agents("a c")]).run("T", model=model)
    assert model.prompts("b") == ["a's answer"]
    assert 'of="inner"' in model.prompts("c")[0]
    broken = Flow("each(task) { invert }", {"invert": lambda n: 1 / n}, name="broken")
    assert Flow("try { broken } else { pass }", [broken]).run([0]).failures[0].step == "invert"
