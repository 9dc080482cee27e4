"""One run's exits, blocking steps and interruptions are its own, and no other run's."""

import argparse
import asyncio
import gc
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from flowgraph import Agent, Flow, RunError, tool
from flowgraph.models import RateLimit
from flowgraph.runtime import bridge, loop_threads
from flowgraph.testing import ScriptedModel, call_tool
from model_calls import run_program
from provider import Fail, Provider

PATIENCE = 30
INTERFACES = {
    "run": lambda flow: flow.run("go"),
    "arun": lambda flow: asyncio.run(flow.arun("go")),
    "map": lambda flow: flow.map(["go"])[0],
    "amap": lambda flow: asyncio.run(flow.amap(["go"]))[0],
    "stream": lambda flow: list(flow.stream("go"))[-1].result,
}


async def own_loop():
    return id(asyncio.get_running_loop())


WHICH_LOOP = Flow("own_loop", [own_loop])


def parses():
    argparse.ArgumentParser().parse_args(["--unknown"])


async def exits():
    await asyncio.sleep(0)
    sys.exit(3)


def exits_midway():
    yield 1
    sys.exit("no more")


@tool(approval=lambda: sys.exit(1))
def has_a_rule_that_exits():
    return "never"


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("function", [parses, exits, exits_midway])
def test_a_tool_that_exits_is_a_tool_error(function, interface):
    model = ScriptedModel([call_tool(function.__name__), "done"])
    result = INTERFACES[interface](Flow("a", [Agent(name="a", model=model, tools=[function])]))
    assert result.output == "done"
    assert model.requests[1].messages[-1]["content"] == "Error: The tool raised SystemExit."


def test_an_approval_rule_that_exits_is_a_tool_error(store):
    model = ScriptedModel([call_tool("has_a_rule_that_exits"), "done"])
    assert Agent(name="a", model=model, tools=[has_a_rule_that_exits]).run("go", store=store) == "done"
    assert "SystemExit" in model.requests[1].messages[-1]["content"]


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("function", [parses, exits, exits_midway])
def test_a_step_that_exits_fails_as_a_step(function, interface):
    result = INTERFACES[interface](Flow("try { f } else { spare }", {"f": function, "spare": lambda: "spare"}))
    assert result.output == "spare"
    assert result.failures[0].error.startswith("SystemExit")


def test_a_step_that_exits_does_not_set_the_commands_status(cli, write):
    write("quits.py", "import sys\ndef work(): sys.exit(0)")
    outcome = cli("run", write("flow.yaml", "flow: work\nsteps: {work: 'quits:work'}"), "go")
    assert outcome.status == 1 and "SystemExit" in outcome.err


@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["task", "callback"])
def test_what_a_step_spawns_cannot_end_the_loop(where, kind, caplog):
    def leave():
        raise kind

    async def in_task():
        leave()

    async def spawns():
        if where == "task":
            await asyncio.gather(in_task(), return_exceptions=True)
        else:
            asyncio.get_running_loop().call_soon(leave)
        await asyncio.sleep(0.01)
        return await own_loop()

    assert Flow("spawns", [spawns]).run().output == WHICH_LOOP.run().output
    assert ("tried to exit" in caplog.text) == (where == "callback")


def test_a_step_cannot_stop_the_loop():
    async def stops():
        asyncio.get_running_loop().stop()
        await asyncio.sleep(0.01)
        return "still here"

    assert Flow("stops", [stops]).run().output == "still here"


def test_an_exit_in_on_result_reaches_the_caller_alone():
    with pytest.raises(SystemExit):
        WHICH_LOOP.map([1, 2], on_result=lambda *_: sys.exit(4))
    assert WHICH_LOOP.run().status == "completed"


@pytest.mark.parametrize("other", ["run", "map", "stream"])
@pytest.mark.parametrize("blocker", ["run", "map", "stream"])
def test_a_blocking_step_holds_up_no_other_threads_run(blocker, other):
    blocking, other_ended = threading.Event(), threading.Event()

    async def blocks():
        blocking.set()
        return other_ended.wait(PATIENCE)

    with ThreadPoolExecutor() as threads:
        blocked = threads.submit(INTERFACES[blocker], Flow("blocks", [blocks]))
        assert blocking.wait(PATIENCE)
        assert INTERFACES[other](Flow("a", [Agent(name="a", model=ScriptedModel("ok"))])).output == "ok"
        other_ended.set()
        assert blocked.result().output is True


def at_once(count, then=own_loop):
    """Runs that are all under way together, each from a thread of its own."""
    barrier = threading.Barrier(count, timeout=PATIENCE)
    flow = Flow("meet -> then", {"meet": lambda: str(barrier.wait()), "then": then})
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(lambda _: flow.run().output, range(count)))


def test_calls_that_follow_one_another_share_a_loop_whatever_came_between():
    first = WHICH_LOOP.run().output
    assert len(set(at_once(5))) == 5
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(WHICH_LOOP.run).result().output == first
    assert WHICH_LOOP.map([0])[0].output == first


def test_a_call_made_while_reading_a_stream_is_on_the_streams_loop():
    loops = set()
    for event in WHICH_LOOP.stream():
        loops.add(WHICH_LOOP.run().output)
        last = event
    assert loops == {last.result.output}


def test_an_abandoned_stream_gives_its_loop_back():
    first = WHICH_LOOP.run().output

    def abandon():
        next(Flow("each(1000) { own_loop }", [own_loop]).stream())

    with ThreadPoolExecutor(1) as thread:
        thread.submit(abandon).result()
    gc.collect()
    assert WHICH_LOOP.run().output == first


def test_extra_loops_end_when_idle_unless_a_task_is_left_on_them(monkeypatch, wait_until):
    monkeypatch.setattr(loop_threads, "_IDLE_SECONDS", 0.05)
    monkeypatch.setattr(bridge, "pool", loop_threads.LoopPool())
    loops, tasks, release = [], [], threading.Event()

    async def leaves_a_task():
        async def background():
            while not release.is_set():
                await asyncio.sleep(0.01)
            return "finished"

        loops.append(asyncio.get_running_loop())
        tasks.append(asyncio.create_task(background()))

    at_once(4, leaves_a_task)
    time.sleep(0.3)
    release.set()
    wait_until(lambda: sum(loop.is_closed() for loop in loops) == 3 and all(task.done() for task in tasks))
    assert [task.result() for task in tasks] == ["finished"] * 4
    assert WHICH_LOOP.run().output in {id(loop) for loop in loops if not loop.is_closed()}


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on open files")
def test_more_threads_than_there_are_files_for_loops():
    program = """
        import resource
        from concurrent.futures import ThreadPoolExecutor
        from flowgraph import Flow
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        barrier = threading.Barrier(40, timeout=60)
        flow = Flow("meet", {"meet": lambda: barrier.wait()})
        with ThreadPoolExecutor(40) as threads:
            print(len(set(threads.map(lambda _: flow.run().output, range(40)))))
    """
    assert run_program(program) == "40\n"


def test_a_429_holds_off_the_calls_of_other_threads_loops():
    refused = threading.Event()
    with Provider(Fail(429, retry_after=0.5), "ok") as server, ThreadPoolExecutor() as threads:
        flow = Flow("a", [Agent(name="a", model=server.model, rate_limit=RateLimit(rpm=100))])

        def first():
            for event in flow.stream("go"):
                if event.type == "retry":
                    refused.set()

        calls = [threads.submit(first)]
        assert refused.wait(PATIENCE)
        calls += [threads.submit(flow.run, "go") for _ in range(3)]
        for call in calls:
            call.result()
    refusal, *rest = server.requests
    assert len(rest) == 4 and all(seen.time >= refusal.time + 0.5 for seen in rest)


def press_ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.mark.skipif(os.name != "posix", reason="sends signals")
@pytest.mark.parametrize("presses", [1, 3])
def test_ctrl_c_cancels_once_with_its_own_message_and_waits_for_the_wind_up(presses):
    seen = []

    async def work():
        try:
            await asyncio.sleep(0.05)
            press_ctrl_c()
            await asyncio.sleep(PATIENCE)
        except asyncio.CancelledError as cancelled:
            for _ in range(presses - 1):
                await asyncio.sleep(0.05)
                press_ctrl_c()
            await asyncio.sleep(0.2)
            seen.append(cancelled.args)
            cancelled.add_note("how to resume")
            raise

    with pytest.raises(KeyboardInterrupt) as interrupted:
        bridge.run_sync(work())
    assert seen == [(bridge.CTRL_C,)]
    assert interrupted.value.__notes__ == ["how to resume"]


@pytest.mark.skipif(os.name != "posix", reason="sends signals")
def test_a_loop_that_is_still_blocked_after_ctrl_c_is_not_lent_again(monkeypatch, wait_until):
    monkeypatch.setattr(bridge, "_CANCEL_SECONDS", 0.1)
    first, release = WHICH_LOOP.run().output, threading.Event()

    async def blocks():
        time.sleep(0.05)
        press_ctrl_c()
        release.wait(PATIENCE)

    with pytest.raises(KeyboardInterrupt):
        Flow("blocks", [blocks]).run()
    assert WHICH_LOOP.run().output != first
    release.set()
    wait_until(lambda: WHICH_LOOP.run().output == first)


def test_a_failure_gives_the_loop_back():
    first = WHICH_LOOP.run().output
    with pytest.raises(RunError):
        Flow("exits", [exits]).run()
    assert WHICH_LOOP.run().output == first
