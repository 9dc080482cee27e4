import asyncio

import pytest

from flowgraph import Agent, Flow, RunError, Swarm, tool
from flowgraph.testing import ScriptedModel, call_tool, handoff, hang, virtual_time
from helpers import agents

PING_PONG = {"a": handoff("b", "ping"), "b": handoff("a", "pong")}


def lookup(host: str):
    return f"{host} is down"


def team(script, latency=0.0):
    model = ScriptedModel(script, latency=latency)
    return [Agent(name=name, description=f"knows {name}", model=model, tools=[lookup]) for name in "abc"], model


def test_handoffs_cost_one_call_each_and_findings_are_shared_once():
    members, model = team(
        {
            "a": handoff("b", "see logs", {"id": 7}) + call_tool("lookup", host="db") + handoff("c"),
            "b": handoff("c", "sum up"),
            "c": "done",
        }
    )
    events = list(Swarm(members).stream("T"))
    result = events[-1].result
    assert (result.output, result.status, result.stop_reason, result.usage.calls) == ("done", "completed", None, 3)
    assert [(h.source, h.target, h.message) for h in result.handoffs] == [("a", "b", "see logs"), ("b", "c", "sum up")]
    assert [turn.node_id for turn in result.node_history] == ["a", "b", "c"]
    assert [(event.step, event.target) for event in events if event.type == "handoff"] == [("a", "b"), ("b", "c")]
    assert [model.prompts("c")[0].count(text) for text in ("db is down", "see logs", '"id": 7', "sum up")] == [1] * 4
    tool = model.requests[0].tools[-1]
    assert (tool.name, tool.parameters["properties"]["agent_name"]["enum"]) == ("handoff_to_agent", ["b", "c"])
    assert "knows b" in tool.description
    assert members[0].tools == (lookup,)


def test_a_handoff_to_no_one_goes_back_to_the_model():
    members, model = team({"a": [handoff("nobody"), handoff("b")], "b": "done"})
    assert Swarm(members)("T").output == "done"
    assert "must be one of: b, c" in model.requests[1].messages[-1]["content"]


@pytest.mark.parametrize(
    ("limits", "reason", "turns"),
    [
        ({"max_handoffs": 3}, "max_handoffs", 4),
        ({"max_handoffs": 0}, "max_handoffs", 1),
        ({}, "max_handoffs", 21),
        ({"max_iterations": 3}, "max_iterations", 3),
        (
            {"repetitive_handoff_detection_window": 6, "repetitive_handoff_min_unique_agents": 2},
            "repetitive_handoff",
            6,
        ),
    ],
)
def test_limits_stop_it_with_what_was_found(limits, reason, turns):
    swarm = Swarm(team(PING_PONG)[0], **limits)
    result = asyncio.run(swarm.arun("T"))
    assert (result.status, result.stop_reason, len(result.node_history), len(result.handoffs)) == (
        "stopped",
        reason,
        turns,
        turns - 1,
    )
    assert "ping" in result.output
    with pytest.raises(RunError, match=reason):
        Flow("Swarm -> pass", [swarm]).run("T")


@pytest.mark.parametrize("limit", ["execution_timeout", "node_timeout"])
def test_timeouts_cut_a_call_in_flight(limit):
    members, _ = team({"a": handoff("b", "ping")}, latency={"b": 600})
    result = Swarm(members, **{limit: 0.5}).run("T", timeout=30)
    assert (result.status, result.stop_reason) == ("stopped", limit)
    assert "ping" in result.output


def test_entry_point_and_a_second_turn():
    members, model = team({"b": handoff("c"), "c": ["first", "second"]})
    for entry in ("b", members[1]):
        assert Swarm(members, entry_point=entry)("T").node_history[0].node_id == "b"
    swarm = Swarm(members, entry_point="b")
    again = swarm("more", history=swarm("question").history)
    assert [turn.node_id for turn in again.node_history] == ["c"]
    assert "question" in model.prompts("c")[-1]


@pytest.mark.parametrize(
    "settings", [{"entry_point": "x"}, {"entry_point": Agent(name="a")}, {"max_handoffs": -1}, {"node_timeout": 0}]
)
def test_wrong_settings(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        Swarm(agents("a b"), **settings)


def test_a_flow_as_a_member_sees_the_findings_and_ends_the_swarm():
    model = ScriptedModel({"a": handoff("report", "write it up"), "writer": "written"})
    steps = [*agents("alert a after"), Flow("writer", agents("writer"), name="report")]
    result = Flow("alert -> swarm(a, report) -> after", steps).run("T", model=model, concurrency=1)
    assert result.outputs["swarm"] == "written"
    assert "write it up" in model.prompts("writer")[0] and "alert's answer" in model.prompts("writer")[0]


def test_on_limit_continue_passes_on_what_there_is():
    result = Flow("swarm(a, b, max_handoffs=1, on_limit=continue) -> pass", team(PING_PONG)[0]).run("T")
    assert result.status == "completed" and "pong" in result.output


def test_on_limit_stop_ends_the_flows_around_it():
    inner = Flow("swarm(a, b, max_handoffs=1, on_limit=stop)", team(PING_PONG)[0], name="inner")
    result = Flow("inner -> len", [inner, len]).run("T")
    assert (result.status, result.stop_reason, list(result.outputs)) == ("stopped", "max_handoffs", ["inner"])


def test_a_timeout_keeps_what_a_member_that_is_a_flow_had_found():
    model = ScriptedModel({"a": handoff("inner"), "x": "the cause", "y": hang()})
    inner = Flow("x -> y", agents("x y", model=model), name="inner")
    with virtual_time():
        result = Swarm([*agents("a", model=model), inner], execution_timeout=float("inf")).run("T")
    assert result.stop_reason == "node_timeout" and "the cause" in result.output


def test_a_tool_with_the_name_of_the_handoff_is_refused_at_once():
    with pytest.raises(ValueError, match="Two tools are named 'handoff_to_agent'"):
        Swarm([Agent(name="a"), Agent(name="b", tools=[tool(lookup, name="handoff_to_agent")])])
