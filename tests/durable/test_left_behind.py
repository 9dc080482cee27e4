"""A sync function cannot be cancelled, so it may have its effect after its step has ended."""

import asyncio
import threading

import pytest

from flowgraph import Agent, Flow, RunError, StoreError
from flowgraph.testing import ScriptedModel, call_tool
from store.support import calling, python


class Till:
    def __init__(self):
        self.paid, self.go = [], threading.Event()

    def pay(self, who: str) -> str:
        self.go.wait(60)
        self.paid.append(who)
        return f"paid {who}"

    def open_soon(self):
        threading.Timer(0.3, self.go.set).start()


@pytest.mark.parametrize("as_tool", [False, True])
def test_a_resume_waits_for_it_and_takes_its_result(as_tool, stored):
    till = Till()
    agent = Agent(name="pay", tools=[till.pay], model=ScriptedModel(calling(call_tool("pay", who="ann"))))
    flow = Flow("pay", [agent if as_tool else till.pay])
    with pytest.raises(RunError, match="timeout"):
        flow.run("ann", timeout=1, **stored)
    with pytest.raises(StoreError, match=r"'pay'.*not started again"):
        flow.resume("x", stored["store"], timeout=0.1)
    elsewhere = "import sys, flowgraph; flowgraph.Flow('pass').resume('x', sys.argv[1])"
    assert "already running" in python(elsewhere, stored["store"]).communicate(timeout=60)[1]
    till.open_soon()
    assert (flow.resume("x", stored["store"]).output, till.paid) == ("paid ann", ["ann"])


def test_retry_failed_does_not_repeat_one_that_timed_out_and_then_finished(stored):
    till = Till()
    flow = Flow("each(task, on_error=skip) { pay }", [till.pay])
    assert flow.run(["ann"], step_timeout=0.5, **stored).output == [None]
    till.open_soon()
    assert (flow.resume("x", stored["store"], retry_failed=True).output, till.paid) == (["paid ann"], ["ann"])


def test_a_batch_waits_for_those_of_its_tasks(stored):
    till = Till()
    flow = Flow("pay", [till.pay])
    assert {result.status for result in flow.map(["ann", "bob"], timeout=0.5, **stored)} == {"cancelled"}
    till.open_soon()
    assert [result.output for result in flow.resume("x", stored["store"])] == ["paid ann", "paid bob"]
    assert sorted(till.paid) == ["ann", "bob"]


def test_an_async_effect_that_puts_its_cancellation_off_is_recorded_too(stored):
    till = Till()

    async def pay(who):
        paying = asyncio.ensure_future(asyncio.to_thread(till.pay, who))
        try:
            return await asyncio.shield(paying)
        except asyncio.CancelledError:
            return await paying

    flow = Flow("pay", [pay])
    with pytest.raises(RunError, match="timeout"):
        flow.run("ann", timeout=0.5, **stored)
    till.open_soon()
    assert (flow.resume("x", stored["store"]).output, till.paid) == ("paid ann", ["ann"])


def test_a_process_that_ctrl_c_ends_waits_for_the_record(store):
    code = """
        import signal, sys, threading, time
        from flowgraph import Flow
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def pay():
            print("paid", flush=True)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(2)
        Flow("pay", [pay]).run(store=sys.argv[1], run_id="x")
    """
    assert [python(code, store).communicate(timeout=60)[0] for _ in range(2)] == ["paid\n", ""]
