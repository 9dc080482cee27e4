"""What becomes of a function or a generator whose step was cancelled."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from flowgraph import Agent, Flow, RunError
from flowgraph.runtime import executors
from flowgraph.runtime.executors import CutShort, left_behind, on_thread
from flowgraph.testing import ScriptedModel, call_tool

PATIENCE = 30


def endless(kind, closed):
    """A function whose generator never ends, and sets `closed` when it is closed."""

    def pages():
        try:
            while True:
                time.sleep(0.001)
                yield "page"
        finally:
            closed.set()

    async def async_pages(awaits):
        try:
            while True:
                await asyncio.sleep(0.001) if awaits else time.sleep(0.001)
                yield "page"
        finally:
            closed.set()

    async def returns(generator):
        return generator

    async def async_function_gives_sync():
        return pages()

    async def async_function_gives_async():
        return async_pages(awaits=True)

    return {
        "sync": pages,
        "async": lambda: async_pages(awaits=True),
        "async that never awaits": lambda: async_pages(awaits=False),
        "sync from a coroutine": lambda: returns(pages()),
        "sync from an async function": async_function_gives_sync,
        "async from an async function": async_function_gives_async,
    }[kind]


KINDS = [
    *("sync", "async", "async that never awaits"),
    *("sync from a coroutine", "sync from an async function", "async from an async function"),
]


@pytest.mark.parametrize("limit", ["timeout", "step_timeout"])
@pytest.mark.parametrize("kind", KINDS)
def test_an_endless_generator_is_closed_when_its_step_times_out(kind, limit):
    closed = threading.Event()
    with pytest.raises(RunError, match="timeout"):
        Flow("pages", {"pages": endless(kind, closed)}).run(**{limit: 0.3})
    assert closed.wait(PATIENCE)


def test_an_endless_map_is_read_no_further():
    read = []

    def fetch(number):
        time.sleep(0.001)
        read.append(number)

    def pages():
        return map(fetch, iter(int, 1))

    assert Flow("pages", [pages]).map(["go"], timeout=0.3)[0].status != "completed"
    time.sleep(0.2)
    so_far = len(read)
    time.sleep(0.2)
    assert len(read) == so_far > 0


def test_a_tools_generator_is_closed_when_the_stream_is_left():
    closed, started = threading.Event(), threading.Event()

    def pages():
        started.set()
        yield from endless("sync", closed)()

    stream = Flow("a", [Agent(name="a", model=ScriptedModel(call_tool("pages")), tools=[pages])]).stream("go")
    next(stream)
    assert started.wait(PATIENCE)
    stream.close()
    assert closed.wait(PATIENCE)


def test_an_async_functions_generator_is_a_list():
    async def numbers():
        return (number for number in range(3))

    assert Flow("numbers", [numbers]).run().output == [0, 1, 2]


def abandoned(function):
    """Cancel a call that has started, end its loop, and only then let `function` go on. Gives what was reported."""
    started, loop_ended, reported = threading.Event(), threading.Event(), []

    def call():
        started.set()
        loop_ended.wait(PATIENCE)
        return function()

    async def main():
        left_behind.set(reported.append)
        task = asyncio.create_task(on_thread(call))
        await asyncio.to_thread(started.wait, PATIENCE)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() and not reported[0].done()

    asyncio.run(main())
    loop_ended.set()
    [future] = reported
    return future


def test_a_value_is_reported_after_the_loop_has_gone():
    assert abandoned(lambda: "paid").result(PATIENCE) == "paid"


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda: 1 / 0, ZeroDivisionError),
        (lambda: next(iter(())), StopIteration),
        (lambda: (page for page in "ab"), CutShort),
        (lambda: asyncio.sleep(0), CutShort),
    ],
)
def test_an_exception_or_unfinished_work_is_reported_as_an_exception(function, kind):
    assert isinstance(abandoned(function).exception(PATIENCE), kind)


def test_a_function_that_has_just_ended_is_reported_too():
    reported = []

    async def main():
        left_behind.set(reported.append)
        task = asyncio.create_task(on_thread(lambda: "paid"))
        await asyncio.sleep(0)
        time.sleep(0.3)  # the function ends, and the loop has not heard of it
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    assert [future.result(PATIENCE) for future in reported] == ["paid"]


def test_a_function_that_has_not_started_never_does(monkeypatch):
    happened, free = [], threading.Event()

    async def main():
        left_behind.set(happened.append)
        task = asyncio.create_task(on_thread(happened.append, "ran"))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])

    with ThreadPoolExecutor(1) as busy:
        busy.submit(free.wait, PATIENCE)
        monkeypatch.setattr(executors, "_threads", busy)
        asyncio.run(main())
        free.set()
    assert happened == []


def test_the_callback_does_not_reach_what_the_function_starts():
    async def inner():
        return left_behind.get()

    async def main():
        left_behind.set(print)
        return await on_thread(left_behind.get), await on_thread(lambda: inner()), left_behind.get()

    assert asyncio.run(main()) == (None, None, print)
