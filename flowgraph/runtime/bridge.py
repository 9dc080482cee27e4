"""Sync calls over the one async path. Each hands its coroutine to an event loop on another thread, and waits."""

from __future__ import annotations

import asyncio
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from flowgraph.common.forks import after_fork
from flowgraph.runtime import ctrl_c
from flowgraph.runtime.loop_threads import LoopThread, PooledLoop, pool
from flowgraph.runtime.outcome import Interrupt
from flowgraph.runtime.scheduler import Job, current_job

T = TypeVar("T")
_CANCEL_SECONDS = 2.0

CTRL_C = "interrupted by Ctrl-C"
"""The message with which a sync call's task is cancelled when a `KeyboardInterrupt` reaches its caller."""

home_loop: ContextVar[asyncio.AbstractEventLoop | None] = ContextVar("flowgraph_home_loop", default=None)
"""A running loop for sync calls to use in place of a borrowed one, as virtual time needs."""
blocks_outer_loop: ContextVar[Job | None] = ContextVar("flowgraph_blocks_outer_loop", default=None)
"""The async step that made this sync call. Its own loop can do nothing until the call returns."""


class KeepsOwnTime(ABC):
    """An event loop whose clock is not the real one, so that an ordinary loop cannot stand in for it."""

    @abstractmethod
    def stand_in(self) -> asyncio.AbstractEventLoop:
        """A new loop of the same kind, for a sync call that blocks this one."""


def enclosing_job() -> Job | None:
    """The step that a run started here joins."""
    job = current_job.get()
    if job and job.cancelled:
        raise Interrupt("cancelled")  # a sync function that was left behind starts nothing new
    return job if job and job.ended is None else None


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        with sync_caller() as call:
            return call(coroutine)
    except Interrupt:
        coroutine.close()
        raise


def iterate_sync(batches: AsyncGenerator[list[T]]) -> Generator[T]:
    async def next_batch() -> list[T] | None:
        return await anext(batches, None)

    with ctrl_c.counting(), sync_caller() as call:
        try:
            while (batch := call(next_batch())) is not None:
                yield from batch
        finally:
            call.close(batches)


async def on_loop(coroutine: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> T:
    """Await, from another loop, a coroutine that belongs on `loop`."""
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, loop))


class SyncCaller:
    """Runs coroutines on one loop, for a thread that waits for each of them."""

    def __init__(self, loop: asyncio.AbstractEventLoop, blocked_step: Job | None = None) -> None:
        self._loop = loop
        self._blocked_step = blocked_step
        self._unfinished: set[_Call] = set()

    def __call__(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if asyncio._get_running_loop() is self._loop:
            coroutine.close()
            raise RuntimeError("A step cannot read the sync stream that it is a part of. Use the async one.")
        call = _Call(coroutine)
        try:
            self._start(call)
            while not call.done.wait(0.1):  # an endless wait misses a Ctrl-C that comes just as it begins
                pass
        except BaseException as interruption:
            self._cancel(call, CTRL_C if isinstance(interruption, KeyboardInterrupt) else None)
            for note in (note for error in call.errors for note in getattr(error, "__notes__", ())):
                interruption.add_note(note)
            raise
        if call.errors:
            raise call.errors.pop()
        value: T = call.values.pop()
        return value

    def close(self, generator: AsyncGenerator[Any]) -> None:
        """Close a generator that runs on the loop. This is safe wherever a sync generator's `finally` may run."""
        if generator.ag_frame is None or self._loop.is_closed():  # type: ignore[attr-defined]
            return
        call = _Call(generator.aclose())
        self._start(call)
        # The collector may close an abandoned stream on the loop's own thread, which must not wait for itself.
        if asyncio._get_running_loop() is not self._loop:
            call.done.wait(_CANCEL_SECONDS)

    def when_finished(self, callback: Callable[[], None]) -> None:
        """Call back now, or else when the calls that outlived an interruption have ended."""

        def after_the_rest() -> None:
            if task := next((call.task for call in tuple(self._unfinished) if call.task), None):
                task.add_done_callback(lambda _: after_the_rest())
            else:
                callback()

        if self._unfinished:
            self._loop.call_soon_threadsafe(after_the_rest)
        else:
            callback()

    def _start(self, call: _Call) -> None:
        def create_task() -> None:
            call.task = self._loop.create_task(self._perform(call))

        self._unfinished.add(call)
        self._loop.call_soon_threadsafe(create_task)

    async def _perform(self, call: _Call) -> None:
        if self._blocked_step:
            blocks_outer_loop.set(self._blocked_step)
        try:
            call.values.append(await call.coroutine)
        except BaseException as error:  # it is the caller's to handle, even a `SystemExit`
            call.errors.append(error)
        self._unfinished.discard(call)
        call.done.set()

    def _cancel(self, call: _Call, message: str | None) -> None:
        """Give the call a moment to record what it has done. A second Ctrl-C does not cut that moment short."""
        deadline = time.monotonic() + _CANCEL_SECONDS
        while True:
            with suppress(KeyboardInterrupt):
                # Two hops, so that the task has begun by the time it is cancelled.
                self._loop.call_soon_threadsafe(self._loop.call_soon, call.cancel_once, message)
                call.done.wait(max(0.0, deadline - time.monotonic()))
                return


class _Call:
    task: asyncio.Task[None] | None = None
    _cancelled = False

    def __init__(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self.coroutine = coroutine
        self.done = threading.Event()
        self.values: list[Any] = []
        self.errors: list[BaseException] = []

    def cancel_once(self, message: str | None) -> None:
        if self.task and not self._cancelled:
            self._cancelled = True
            self.task.cancel(message)


@contextmanager
def sync_caller() -> Iterator[SyncCaller]:
    """Gives `call(coroutine) -> result`. All the calls in the block run on the same loop."""
    job = enclosing_job()
    loop = job.run.loop if job else home_loop.get()
    if loop and loop is not asyncio._get_running_loop():
        yield SyncCaller(loop)
    # From here on, a `job` is an async step that made a sync call, and so blocks the very loop that should serve it.
    elif isinstance(loop, KeepsOwnTime):
        with loop_on_thread(loop.stand_in()) as stand_in:
            yield SyncCaller(stand_in, job)
    else:
        loan = _loan_for_this_thread()
        caller = SyncCaller(loan.pooled.loop, job)
        try:
            yield caller
        finally:
            loan.callers -= 1
            caller.when_finished(loan.pooled.give_back)


@dataclass(slots=True)
class _Loan:
    pooled: PooledLoop
    thread: int
    callers: int = 1


_last_loan: ContextVar[_Loan | None] = ContextVar("flowgraph_last_loan", default=None)


def _loan_for_this_thread() -> _Loan:
    """A thread that makes a call while it reads a stream stays on the stream's loop, where its async clients work."""
    loan = _last_loan.get()
    if loan and loan.callers and loan.thread == threading.get_ident():
        loan.callers += 1
        loan.pooled.borrow()
    else:
        loan = _Loan(pool.borrow(), threading.get_ident())
        _last_loan.set(loan)
    return loan


@contextmanager
def loop_on_thread(loop: asyncio.AbstractEventLoop) -> Iterator[asyncio.AbstractEventLoop]:
    """Run `loop` on a thread for the length of the block, and then shut it down as `asyncio.run` would."""
    running = LoopThread(loop)
    try:
        yield loop
    finally:
        running.stop()
        running.thread.join(_CANCEL_SECONDS)


def _forget_loops() -> None:
    current_job.set(None)
    home_loop.set(None)
    _last_loan.set(None)


after_fork(_forget_loops)
