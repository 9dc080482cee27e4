import asyncio
import threading
import time

import pytest

from flowgraph import Agent, Flow, RunError
from flowgraph.testing import ScriptedModel, call_tool, run_in_virtual_time, virtual_time
from helpers import agents

HOUR = 3600  # a test that fell back on real time would not end


def test_sync_and_async_runs():
    flow = Flow("a -> b, c", agents("a b c", model=ScriptedModel(latency={"a": HOUR, "b": 1, "c": 2})))
    with virtual_time() as clock:
        assert [flow.run("go").seconds, flow.run("go").seconds, clock.time()] == [HOUR + 2, HOUR + 2, 2 * HOUR + 4]
    assert run_in_virtual_time(flow.arun("go")).seconds == HOUR + 2


def test_the_clock_stands_still_while_a_sync_function_works():
    def work():
        time.sleep(0.05)

    flow = Flow("(work -> a), b", [work, *agents("a b", model=ScriptedModel(latency={"a": HOUR, "b": 0.001}))])
    with virtual_time():
        assert flow.run("go", step_timeout=2 * HOUR).seconds == HOUR


def test_sync_functions_and_tools_that_call_agents():
    helper = Agent(name="helper", model=ScriptedModel(latency=HOUR))

    def twice(item: int = 0) -> str:
        helper.run("first")
        time.sleep(0.01)
        return helper.run("second")

    user = Agent(name="user", tools=[twice], model=ScriptedModel([call_tool("twice") + call_tool("twice"), "done"]))
    flow = Flow("each(3) { twice } -> user", [twice, user])
    with virtual_time():
        assert flow.run("go").seconds == 4 * HOUR
    assert run_in_virtual_time(Flow("each(3) { twice }", [twice]).arun("go", concurrency=1)).seconds == 6 * HOUR


def test_the_clock_waits_for_the_reader_of_a_stream():
    model = ScriptedModel(latency=HOUR)
    with virtual_time() as clock:
        for event in Flow("a -> b -> c", agents("a b c", model=model)).stream("go"):
            if event.type == "step_end":
                time.sleep(0.05)
                break
        assert clock.time() == HOUR
    assert "c" not in [request.agent for request in model.requests]


def test_a_sync_function_that_never_returns_still_times_out():
    release = threading.Event()
    with virtual_time(), pytest.raises(RunError, match="step_timeout"):
        Flow("stuck", {"stuck": lambda: release.wait()}).run("go", step_timeout=0.5)
    release.set()


def test_real_time_is_back_after_the_block():
    async def which_clock():
        return abs(asyncio.get_running_loop().time() - time.monotonic()) < 5

    flow = Flow("which_clock", [which_clock])
    with virtual_time():
        assert flow.run("go").output is False
    assert flow.run("go").output is True


def test_where_a_loop_is_already_running():
    async def notebook_cell():
        outer = asyncio.get_running_loop()
        assert run_in_virtual_time(asyncio.sleep(HOUR, "slept")) == "slept"
        await asyncio.sleep(0)
        assert asyncio.get_running_loop() is outer

    asyncio.run(notebook_cell())


def test_an_async_step_that_makes_a_sync_call():
    async def blocking():
        return Agent(name="helper", model=ScriptedModel(latency=HOUR)).run("go")

    with virtual_time():
        assert Flow("blocking", [blocking]).run("go", timeout=60).output == "helper's answer"
