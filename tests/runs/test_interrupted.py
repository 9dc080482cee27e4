"""A stored call with no run_id, made again after Ctrl-C, as a notebook's cell is."""

import os

import pytest

from store.support import python

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")

CELL = """
    import asyncio, os, signal, sys
    from flowgraph import Flow, RunError
    signal.signal(signal.SIGINT, signal.default_int_handler)
    paid, cut = [], ["ctrl-c"]

    def cell(way, task="task", **options):
        async def pay(task): paid.append(task)
        async def wait():
            await asyncio.sleep(0.2)
            if cut == ["ctrl-c"]: os.kill(os.getpid(), signal.SIGINT)
            if cut: await asyncio.sleep(600)
        flow, options = Flow("pay -> wait", [pay, wait]), options | dict(store=sys.argv[1])
        try:
            match way:
                case "run": flow.run(task, **options)
                case "stream": list(flow.stream(task, **options))
                case "reading":
                    for event in flow.stream(task, **options):
                        if cut and event.type == "step_end": signal.raise_signal(signal.SIGINT)
                case "map": flow.map([task], **options)
                case "arun": asyncio.run(flow.arun(task, **options))
                case "wait_for": asyncio.run(asyncio.wait_for(flow.arun(task, **options), 2))
        except (KeyboardInterrupt, TimeoutError, RunError): pass
        cut.clear()
        print(len(paid), end=" ")
"""


def payments(store, calls):
    return python(f"{CELL}    {calls}", store).communicate(timeout=120)


@pytest.mark.parametrize("way", ["run", "stream", "reading", "map", "arun"])
def test_the_next_same_call_carries_the_run_on_and_says_so(way, store):
    paid, said = payments(store, f"[cell('{way}', deps={{'user': 1}}) for _ in range(3)]")
    assert (paid, said.count("Carrying on the run")) == ("1 1 2 ", 1), said


@pytest.mark.parametrize("other", ["task='other'", "deps=2", "max_calls=5"])
def test_another_call_starts_afresh(other, store):
    assert payments(store, f"cell('run'); cell('run', {other}); cell('run')")[0] == "1 2 2 "


@pytest.mark.parametrize("call", ["cell('run', timeout=2)", "cell('wait_for')"])
def test_a_timeout_is_no_interruption(call, store):
    assert payments(store, f"cut[0] = 'timeout'; {call}; {call}") == ("1 2 ", "")
