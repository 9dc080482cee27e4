"""Virtual time: whenever everything waits, the clock jumps to the next timer."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from looptime import LoopTimeEventLoop

from flowgraph.runtime.bridge import KeepsOwnTime, home_loop, loop_on_thread

T = TypeVar("T")
# A working thread holds the clock for this long in real time, or until the next timer if that is further off.
_PATIENCE = 2.0


@dataclass(eq=False)
class _Thread:
    awaited: int = 0  # the tasks that it handed to the loop, and is taken to be waiting for


class VirtualLoop(LoopTimeEventLoop, asyncio.SelectorEventLoop, KeepsOwnTime):
    """looptime falls back to real time while any thread runs, even one that only waits for an agent on this loop.

    Here the clock stands still while a thread works, and jumps while all of them wait for the loop.
    """

    def __init__(self, *, has_callers: bool = False) -> None:
        self._callers = _Thread()  # all the threads that the loop did not start
        self._threads = {self._callers} if has_callers else set()
        self._own = threading.local()
        self._handing_over: _Thread | None = None
        super().__init__(noop_cycles=0)
        selector = self._selector
        selector.select = partial(self._select, selector.select, partial(type(selector).select, selector))  # type: ignore[method-assign]

    def stand_in(self) -> "VirtualLoop":
        """For a sync call that async code makes, which blocks this loop. Its time is its own."""
        return VirtualLoop()

    def _select(self, jump: Callable[..., Any], wait: Callable[..., Any], timeout: float | None) -> Any:
        if not timeout:
            return wait(timeout)
        if any(not thread.awaited for thread in self._threads) and (ready := wait(max(timeout, _PATIENCE))):
            return ready
        before = self.time()
        # looptime idles for a cycle before it jumps, and the patience must not be spent twice.
        return jump(timeout) or (jump(timeout) if self.time() == before else [])

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        thread = _Thread()

        def work() -> Any:
            self._own.thread = thread
            return func(*args)

        future = asyncio.SelectorEventLoop.run_in_executor(self, executor, work)
        self._threads.add(thread)
        future.add_done_callback(lambda _: self._threads.discard(thread))
        return future

    def call_soon_threadsafe(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        thread = getattr(self._own, "thread", self._callers)

        def hand_over() -> None:
            self._handing_over = thread
            try:
                callback(*args)
            finally:
                self._handing_over = None

        return super().call_soon_threadsafe(hand_over, context=context)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task = super().create_task(coro, **options)
        if thread := self._handing_over:

            def release(_: object) -> None:
                thread.awaited -= 1

            thread.awaited += 1
            task.add_done_callback(release)
        return task


@contextmanager
def virtual_time() -> Iterator[asyncio.AbstractEventLoop]:
    """Sync calls such as `flow.run` take virtual time in this block. `.time()` of what it gives starts at zero."""
    with loop_on_thread(VirtualLoop(has_callers=True)) as loop:
        reset = home_loop.set(loop)
        try:
            yield loop
        finally:
            home_loop.reset(reset)


def run_in_virtual_time(coroutine: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, in virtual time. It also works where a loop is running, as in Jupyter."""
    # That loop is set aside, and no thread is used, because Hypothesis draws only on the thread of its test.
    outer = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            return runner.run(coroutine)
    finally:
        asyncio._set_running_loop(outer)
