import datetime
import enum
import subprocess
import sys
import uuid
from typing import Annotated, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from flowgraph import Agent, Flow, RunError
from flowgraph.models import schema_errors
from flowgraph.testing import (
    ScriptedModel,
    broken_json,
    call_tool,
    cut,
    dropped,
    empty,
    example_of,
    handoff,
    hang,
    http_status,
    refusal,
    values,
    virtual_time,
)
from helpers import agents, schema
from properties.effort import examples


def run(source, steps, model, **options):
    with virtual_time():
        return Flow(source, steps).run("go", model=model, **options)


def test_a_list_is_used_in_turn_and_its_last_reply_repeats():
    model = ScriptedModel({"a": ["one", "two"], "b": lambda request: request.step})
    assert run("each(3) { a }, last: b", agents("a b"), model).output == [["one", "two", "two"], "last"]
    assert sorted(request.agent for request in model.requests) == ["a", "a", "a", "b"]


def test_tool_calls_and_handoffs():
    def double(n: int) -> int:
        return 2 * n

    model = ScriptedModel({"a": [call_tool("double", n=2) + call_tool("double", n=5), handoff("b")], "b": "done"})
    result = run("swarm(a, b)", [Agent(name="a", tools=[double]), Agent(name="b")], model)
    assert [message["content"] for message in model.requests[1].messages[-2:]] == ["4", "10"]
    assert (result.output, [turn.node_id for turn in result.node_history]) == ("done", ["a", "b"])


@pytest.mark.parametrize(
    "fault", [http_status(429), http_status(503), hang(60), dropped(), cut(), broken_json(), empty()], ids=repr
)
def test_a_passing_fault_is_retried_and_a_lasting_one_fails(fault):
    steps = agents("a", output=schema(ok=bool))
    result = run("a", steps, ScriptedModel([fault, {"ok": False}]))
    assert (result.output, result.usage.calls) == ({"ok": False}, 2)
    with pytest.raises(RunError, match="after 3 attempts"):
        run("a", steps, ScriptedModel(fault))


@pytest.mark.parametrize(("fault", "cause"), [(http_status(401), "HTTP 401"), (refusal("No."), "refused: No")])
def test_a_final_fault_is_not_retried(fault, cause):
    model = ScriptedModel([fault, "fine"])
    with pytest.raises(RunError, match=cause):
        run("a", agents("a"), model)
    assert len(model.requests) == 1


def test_retry_after_is_kept_and_a_hang_ends_at_the_timeout():
    assert 90 <= run("a", agents("a"), ScriptedModel([http_status(429, retry_after=90), "fine"])).seconds < 91
    with pytest.raises(RunError, match="step_timeout") as failed:
        run("a", agents("a"), ScriptedModel(hang()), step_timeout=600)
    assert failed.value.result.seconds == 600


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Tree(BaseModel):
    label: str = Field(min_length=12, max_length=14)
    children: list["Tree"]
    parent: "Tree | None"


class Report(BaseModel):
    ok: bool
    share: float = Field(gt=0, lt=1)
    year: int = Field(ge=1990, multiple_of=10)
    debt: int = Field(lt=-5)
    colours: set[Colour] = Field(min_length=2)
    pair: tuple[int, str]
    scores: dict[str, float]
    kind: Literal["only"]
    when: datetime.datetime
    id: uuid.UUID
    code: str = Field(pattern=r"^[A-Z]{3}$", examples=["ABC"])
    few: Annotated[list[int], Field(min_length=4, max_length=5)]
    tree: Tree
    note: str | None = None


def test_an_unscripted_reply_fits_the_output_schema():
    result = run("a", agents("a", output=Report), ScriptedModel())
    assert (result.usage.calls, result.output.ok, result.output.note) == (1, True, "note")


@examples(40)
@given(st.data())
def test_every_drawn_value_fits(data):
    value = data.draw(values(Report))
    assert schema_errors(value, Report.model_json_schema()) == []
    Report.model_validate(value)


def test_all_of_joins_its_parts():
    assert example_of({"allOf": [schema(a=int), {"$ref": "#/$defs/b"}], "$defs": {"b": schema(b=bool)}}) == {
        "a": 1,
        "b": True,
    }


def test_a_pattern_that_cannot_be_met_is_named():
    with pytest.raises(RunError, match=r"no reply for 'a'.*matches '\^\\\\d\+\$'"):
        run("a", agents("a", output={"type": "string", "pattern": r"^\d+$"}), ScriptedModel())


@pytest.mark.parametrize(
    ("source", "asked"),
    [
        ("plan(lead)", "lead worker lead"),
        ("plan(lead, a, b)", "lead a b lead"),
        ("plan(lead, a, b, allow_inline_agents=false)", "lead a b lead"),
        ("plan(lead, a, b, max_agents=1)", "lead a lead"),
    ],
)
def test_an_unscripted_lead_writes_a_plan_that_runs(source, asked):
    model = ScriptedModel()
    assert run(source, agents("lead a b", description="Does: things."), model).output == "lead's answer"
    assert [request.agent for request in model.requests] == asked.split()


def test_the_scripted_model_needs_no_extra():
    code = """
import sys
sys.modules.update(hypothesis=None, looptime=None, pytest=None)
from flowgraph import Agent
from flowgraph.testing import *
print(Agent(name="a", model=ScriptedModel("hello")).run("go"))
from flowgraph.testing import virtual_time
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "hello\n"
    assert "virtual_time needs looptime: pip install 'flowgraph-agents[testing]'" in done.stderr
