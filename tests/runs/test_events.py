"""Events as data: in a stream, and in the store for other processes."""

import asyncio
import json
import os
import time

import pytest

from flowgraph import Agent, Approval, Flow
from flowgraph.testing import ScriptedModel, call_tool
from helpers import agents
from store.support import calling, output_of, python, stored_run


def look(word: str) -> tuple:
    return (word, 1)


def test_every_event_is_json_with_its_run_its_number_and_its_time(stored):
    agent = Agent(name="a", model=ScriptedModel(calling(call_tool("look", word="owl"))), tools=[look])
    flow = Flow("pair -> a -> ok -> pass", {"pair": lambda: {1: {2.5}}, "a": agent, "ok": Approval("ok")})
    before = time.time()
    events = [*flow.stream("task", **stored), *flow.stream("task", answers={"ok": True}, **stored)]
    described = [json.loads(json.dumps(event.to_dict(), allow_nan=False)) for event in events]
    assert [event["seq"] for event in described] == list(range(1, len(events) + 1))
    assert {event["run_id"] for event in described} == {"x"}
    times = [event["time"] for event in described]
    assert times == sorted(times) and before - 0.1 < times[0] <= times[-1] < time.time() + 0.1
    assert {event["type"] for event in described} == {"step_start", "step_end", "token", "tool_call", "run_end"}
    assert described[-1]["result"]["output"] == '["owl", 1]'


def test_another_process_follows_a_run_as_it_goes(cli, spawn, store):
    code = """
        import sys
        from flowgraph import Flow
        def first(): print("begun", flush=True); return "one"
        def second(): return sys.stdin.readline().strip()
        Flow("first -> second", [first, second]).run(store=sys.argv[1], run_id="x")
    """
    running = python(code, store)
    assert running.stdout.readline() == "begun\n"
    follower = spawn("show", "x", "--store", store, "--follow")
    early = [json.loads(follower.stdout.readline()) for _ in range(3)]
    assert [(event["type"], event["step"]) for event in early][1:] == [("step_end", "first"), ("step_start", "second")]
    assert [step["status"] for step in stored_run(store)["trace"]["steps"]] == ["completed", "running"]
    assert cli("view", "x", "--store", store, "-o", "live.html").status == 0
    running.communicate("two\n", timeout=60)
    late = [json.loads(line) for line in follower.stdout]
    assert [(event["seq"], event.get("output")) for event in late] == [(4, "two"), (5, None)]


def test_a_killed_run_is_shown_as_far_as_it_got(cli, store):
    code = """
        import os, sys
        from flowgraph import Agent, Flow
        from flowgraph.testing import ScriptedModel
        agent = Agent(name="writer", model=ScriptedModel("the draft", cost=0.25))
        Flow("writer -> die -> pass", {"writer": agent, "die": lambda: os._exit(0)}).run("Write.", store=sys.argv[1])
    """
    output_of(python(code, store))
    shown = cli("show", "last", "--store", store, "--full", "--json").json
    assert (shown["status"], shown["usage"]["cost"]) == ("killed", 0.25)
    steps = [(step["name"], step["status"], step.get("output")) for step in shown["trace"]["steps"]]
    assert steps == [("writer", "completed", "the draft"), ("die", "cancelled", None), ("pass", "skipped", None)]
    assert "Write." in cli("show", "last", "--store", store, "--full").out
    assert [cli("view", "last", "--store", store, "-o", name).status for name in ("run.html", "run.svg")] == [0, 0]


@pytest.mark.parametrize("text", ["each(400) { a }", " -> ".join("a" * 50), "looker"], ids=["wide", "long", "tools"])
def test_nothing_new_starts_while_the_reader_is_behind(text):
    model = ScriptedModel(lambda request: call_tool("look", word="more") if request.tools else "fine")
    flow = Flow(text, [*agents("a", model=model), Agent(name="looker", model=model, tools=[look], max_turns=500)])
    stream = flow.stream("task", concurrency=4)
    next(stream)
    time.sleep(0.5)
    assert len(model.requests) <= 4
    for _ in range(100):
        next(stream)
    assert len(model.requests) > 4
    stream.close()


def test_an_async_reader_holds_the_run_back_too():
    async def main():
        model = ScriptedModel()
        stream = Flow("each(400) { a }", agents("a", model=model)).astream("task", concurrency=4)
        await anext(stream)
        await asyncio.sleep(0.3)
        await stream.aclose()
        return len(model.requests)

    assert asyncio.run(main()) <= 4


def test_a_long_conversation_grows_the_store_in_step_with_itself(tmp_path):
    def size_after(turns):
        store, history = tmp_path / f"{turns}.db", None
        flow = Flow("a", agents("a", model=ScriptedModel(lambda _: os.urandom(300).hex())))
        for turn in range(turns):
            result = flow.run(f"Question {turn}", history=history, store=store)
            history = result.history
        assert flow.resume(result.run_id, store).history == history
        return store.stat().st_size

    assert size_after(160) < 4.5 * size_after(40)
