import asyncio
import base64
import datetime
import functools
import json
import re

import pytest
from pydantic import BaseModel, Field

from flowgraph import Agent, Context, Flow, ModelError, RunError, ToolError, tool
from flowgraph.testing import ScriptedModel, call_tool
from helpers import agents
from provider import Answer, Provider


def results_of(request):
    return [message["content"] for message in request.messages if message["role"] == "tool"]


def test_both_spellings_pass_and_read():
    agent = Agent(agent_name="a", agent_description="d", model_name="m")
    assert (
        (agent.name, agent.description, agent.model)
        == (agent.agent_name, agent.agent_description, agent.model_name)
        == ("a", "d", "m")
    )
    with pytest.raises(ValueError, match="frozen"):
        agent.name = "b"


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"system_promt": "x"}, "Did you mean 'system_prompt'"),
        ({"retries": -1}, "retries"),
        ({"context": "task"}, "list of references"),
        ({"prompt": "x", "context": "input"}, "cannot have a context"),
        ({"output": {"type": "objekt"}}, "schema is not valid"),
        ({"tools": [5]}, "A tool is"),
        ({"output": {"vote": "string"}}, "properties"),
        ({"output": {"type": "object", "requird": ["vote"]}}, "did you mean .required."),
        ({"tools": [lambda: 1, lambda: 2]}, "Two tools"),
    ],
)
def test_a_wrong_definition_is_an_error(settings, says):
    with pytest.raises(ValueError, match=says) as caught:
        Agent(name="a", api_key="sk-secret", **settings)
    assert "sk-secret" not in str(caught.value)


def test_no_key_in_a_repr():
    agent = Agent(
        name="a", model="m@http://u:secret@host/v1", api_key="secret", options={"extra_headers": {"k": "secret"}}
    )
    assert "secret" not in f"{agent!r} {agent} {Flow('a', [agent])!r}"


@pytest.mark.parametrize(
    ("settings", "sent"),
    [
        ({"context": "input"}, "second {task}"),
        ({"context": ["task", "one.text"]}, '<task>\nT\n</task>\n\n<output of="one.text">\nfirst\n</output>'),
        (
            {"prompt": 'Do {two}, {one.text} as {"a": {}} \\d{3} {{task}}'},
            'Do second {task}, first as {"a": {}} \\d{3} {task}',
        ),
    ],
)
def test_context_and_prompt(settings, sent):
    model = ScriptedModel()
    steps = {
        "one": lambda: {"text": "first"},
        "two": lambda: "second {task}",
        "a": Agent(name="a", system_prompt="S", **settings),
    }
    Flow("one -> two -> a", steps).run("T", model=model)
    assert list(model.requests[0].messages) == [{"role": "system", "content": "S"}, {"role": "user", "content": sent}]


class Verdict(BaseModel):
    approved: bool = Field(alias="isApproved")
    due: datetime.date


def test_structured_output_is_repaired_and_then_typed():
    model = ScriptedModel(['{"isApproved": "maybe"}', 'Sure:\n```json\n{"isApproved": true, "due": "2030-01-02"}\n```'])
    result = Flow("loop(until=a.approved, max=1) { a }", [Agent(name="a", output=Verdict)]).run("T", model=model)
    assert result.output.due == datetime.date(2030, 1, 2)
    assert "isApproved" in model.requests[1].messages[-1]["content"]


def test_output_that_breaks_the_schema_is_never_passed_on():
    model = ScriptedModel("[1]")
    with pytest.raises(RunError, match=r"Step 'a'.*does not fit"):
        Agent(name="a", model=model, output=list[str]).run("T")
    assert len(model.requests) == 3


def test_a_refusal_by_the_provider_names_step_model_and_cause():
    model = ScriptedModel(ModelError("401 bad key", status=401))
    with pytest.raises(RunError, match=r"'a'.*scripted.*401 bad key"):
        Agent(name="a", model=model)("T")
    assert len(model.requests) == 1


def test_max_loops_reworks_the_answer():
    model = ScriptedModel(["one", "two", "three"])
    assert Agent(name="a", model=model, max_loops=3)("T") == "three"
    assert [message["role"] for message in model.requests[2].messages] == ["user", "assistant"] * 2 + ["user"]


def test_a_tool_is_described_by_its_signature_and_docstring():
    def search(context: Context, query: str, schema: int = 3, token: str = "") -> str:
        """Search the archive.

        Args:
            query: What to look for.
        """
        return f"{context.deps} {query} {schema} {token}"

    model = ScriptedModel([call_tool("search", query="q"), "done"])
    Agent(name="a", model=model, tools=[functools.partial(search, token="t")]).run("T", deps="db")
    [spec] = model.requests[0].tools
    assert (spec.name, spec.description, spec.parameters["required"]) == ("search", "Search the archive.", ["query"])
    assert spec.parameters["properties"] == {
        "query": {"type": "string", "description": "What to look for."},
        "schema": {"type": "integer", "default": 3},
    }
    assert results_of(model.requests[1]) == ["db q 3 t"]


def test_every_tool_call_gets_its_answer_and_no_exception_text_reaches_the_model():
    barrier = asyncio.Barrier(2)

    @tool(name="meet")
    async def together(n: int):
        await barrier.wait()
        return {"n": n}

    def explains():
        raise ToolError("no such order")

    def leaks():
        raise KeyError("password")

    calls = call_tool("meet", n=1) + call_tool("meet", n=2) + call_tool("meet", n="x") + call_tool("meet", "{oops")
    model = ScriptedModel([calls + call_tool("nope") + call_tool("explains") + call_tool("leaks"), "done"])
    events = list(Flow("a", [Agent(name="a", model=model, tools=[together, explains, leaks])]).stream("T", timeout=20))
    told = results_of(model.requests[1])
    expected = ['{"n": 1}', '{"n": 2}', "valid integer", "JSON object", "no tool 'nope'", "no such order", "KeyError"]
    assert [part in text for part, text in zip(expected, told, strict=True)] == [True] * 7
    assert "password" not in json.dumps(told)
    assert [event.error for event in events if event.tool == "leaks"] == ["KeyError: 'password'"]


def test_an_endless_tool_loop_fails_at_max_turns():
    model = ScriptedModel(call_tool("again"))
    with pytest.raises(RunError, match="max_turns=4"):
        Agent(name="a", model=model, tools=[tool(name="again")(lambda: 1)], max_turns=4).run("T")
    assert len(model.requests) == 4


def test_agents_and_flows_as_tools_have_safe_names_and_see_only_their_request():
    def call_all(request):
        calls = [call_tool(spec.name, request=f"ask {n}") for n, spec in enumerate(request.tools)]
        return sum(calls[1:], calls[0])

    model = ScriptedModel({"lead": [call_all, "done"]})
    helpers = [Agent(name=name) for name in ("Risk Analyst", "Risk_Analyst", "研究员", "审稿人")]
    lead = Agent(name="lead", tools=[*helpers, Flow("x", agents("x")).as_tool()])
    result = Flow("lead", [lead]).run("T", model=model, concurrency=1, history=[{"role": "user", "content": "old"}])
    names = [spec.name for spec in model.requests[0].tools]
    assert len(set(names)) == 5 and all(re.fullmatch(r"[A-Za-z_][\w-]{0,63}", name, re.ASCII) for name in names)
    assert sorted(model.prompts()[1:6]) == [f"ask {n}" for n in range(5)]
    assert result.usage.calls == 7


def test_images_reach_every_agent(tmp_path):
    pixel = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
    (tmp_path / "dot.png").write_bytes(base64.b64decode(pixel))
    model = ScriptedModel()
    Flow("a -> inner", [*agents("a"), Flow("b", agents("b"), name="inner")]).run(
        "T", model=model, images=[tmp_path / "dot.png"]
    )
    assert [r.messages[0]["content"][1]["image_url"]["url"] for r in model.requests] == [
        f"data:image/png;base64,{pixel}"
    ] * 2


def test_a_cut_stream_is_retried_under_max_cost_and_is_not_free():
    def last_event(max_cost):
        with Provider(Answer("word " * 50, cut="drop"), "whole") as server:
            flow = Flow("a", [Agent(name="a", model="gpt-4o", base_url=server.url)])
            return list(flow.stream("T", max_cost=max_cost))[-1]

    assert last_event(1).result.output == "whole"
    with pytest.raises(RunError, match="has spent"):
        last_event(0.0001)


def test_a_tools_defaults_may_be_fields():
    def look(query: str = Field(description="What to find."), most: int = Field(3, ge=1)):
        return f"{query} {most}"

    model = ScriptedModel([call_tool("look", query="q") + call_tool("look", query="q", most=0), "done"])
    Agent(name="a", model=model, tools=[look])("T")
    parameters = model.requests[0].tools[0].parameters
    assert (parameters["required"], parameters["properties"]["query"]["description"]) == (["query"], "What to find.")
    fine, refused = results_of(model.requests[1])
    assert fine == "q 3" and "greater than or equal to 1" in refused


def test_generators_become_lists():
    def rows():
        yield from "ab"

    async def pages():
        yield "one"

    assert Flow("rows -> len, len", [rows, len]).run().output == [2, 2]
    model = ScriptedModel([call_tool("pages"), "done"])
    Agent(name="a", model=model, tools=[pages])("T")
    assert results_of(model.requests[1]) == ['["one"]']


def test_a_pattern_cannot_hang_the_run():
    model = ScriptedModel(['"' + "word " * 30 + '."', '"two words"'])
    assert Agent(name="a", model=model, output={"type": "string", "pattern": "^([a-z]+ ?)*$"})("T") == "two words"


def test_credentials_in_options_do_not_follow_another_model():
    with Provider("own") as own, Provider("other") as other:
        options = {"extra_headers": {"x-gateway": "secret"}, "seed": 1}
        agent = Agent(name="a", model="m", base_url=own.url, options=options)
        assert (agent.run("T", model="m2"), agent.run("T", model=other.model)) == ("own", "other")
    assert [seen.headers.get("x-gateway") for seen in (*own.requests, *other.requests)] == ["secret", None]
    assert other.requests[0].body["seed"] == 1
