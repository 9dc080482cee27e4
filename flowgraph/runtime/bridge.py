"""Sync calls over the one async path. They share a background loop, so that connections outlive a run."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncGenerator, Coroutine, Generator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from flowgraph.common.forks import after_fork
from flowgraph.runtime.job import Job, current_job
from flowgraph.runtime.outcome import Interrupt

T = TypeVar("T")
_CANCEL_SECONDS = 2.0

home_loop: ContextVar[asyncio.AbstractEventLoop | None] = ContextVar("flowgraph_home_loop", default=None)
"""A running loop for sync calls to use in place of the shared one, as virtual time needs."""
blocks_outer_loop: ContextVar[Job | None] = ContextVar("flowgraph_blocks_outer_loop", default=None)

_lock = threading.Lock()
_shared: asyncio.AbstractEventLoop | None = None


def enclosing_job() -> Job | None:
    """The step that a run started here joins."""
    job = current_job.get()
    if job and job.cancelled:
        raise Interrupt("cancelled")  # a sync function that was left behind starts nothing new
    return job if job and job.ended is None else None


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        with _loop_for_sync_calls() as loop:
            return _wait_for(coroutine, loop)
    except Interrupt:
        coroutine.close()
        raise


def iterate_sync(batches: AsyncGenerator[list[T]]) -> Generator[T]:
    async def next_batch() -> list[T] | None:
        return await anext(batches, None)

    with _loop_for_sync_calls() as loop:
        try:
            while (batch := _wait_for(next_batch(), loop)) is not None:
                yield from batch
        finally:
            if batches.ag_frame is not None and not loop.is_closed():  # type: ignore[attr-defined]
                closing = asyncio.run_coroutine_threadsafe(_close(batches), loop)
                # The collector may close an abandoned stream on the loop's own thread, which must not wait for itself.
                if _running_loop() is not loop:
                    closed = threading.Event()
                    closing.add_done_callback(lambda _: closed.set())
                    closed.wait(_CANCEL_SECONDS)


async def on_loop(coroutine: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> T:
    """Await, from another loop, a coroutine that belongs on `loop`."""
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, loop))


async def _close(batches: AsyncGenerator[Any]) -> None:
    await batches.aclose()


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


@contextmanager
def _loop_for_sync_calls() -> Iterator[asyncio.AbstractEventLoop]:
    job = enclosing_job()
    loop = job.run.loop if job else home_loop.get() or _shared_loop()
    if loop is not _running_loop():
        yield loop
        return
    # Async code made a sync call, and so blocks the very loop that should serve it.
    blocked = blocks_outer_loop.get()
    blocks_outer_loop.set(job)
    try:
        # A loop in virtual time makes its own spare, so that the call stays in virtual time.
        with loop_on_thread(getattr(loop, "spare", asyncio.new_event_loop)()) as spare:
            yield spare
    finally:
        blocks_outer_loop.set(blocked)


@contextmanager
def loop_on_thread(loop: asyncio.AbstractEventLoop) -> Iterator[asyncio.AbstractEventLoop]:
    """Run `loop` on a thread for the length of the block, and then shut it down as `asyncio.run` would."""
    finished = loop.create_future()

    async def until_finished() -> None:
        await finished

    def serve() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(until_finished())

    thread = threading.Thread(target=serve, name="flowgraph-loop", daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(finished.set_result, None)
        thread.join(_CANCEL_SECONDS)


def _shared_loop() -> asyncio.AbstractEventLoop:
    global _shared
    with _lock:
        if _shared is None:
            _shared = asyncio.new_event_loop()
            threading.Thread(target=_shared.run_forever, name="flowgraph-loop", daemon=True).start()
        return _shared


def _wait_for(coroutine: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> T:
    done = threading.Event()
    tasks: list[asyncio.Task[None]] = []
    values: list[T] = []
    errors: list[BaseException] = []

    async def guarded() -> None:
        try:
            values.append(await coroutine)
        except BaseException as error:  # `SystemExit` or `KeyboardInterrupt` in a task would end the shared loop
            errors.append(error)
        done.set()

    try:
        loop.call_soon_threadsafe(lambda: tasks.append(loop.create_task(guarded())))
        while not done.wait(0.1):  # an endless wait misses a Ctrl-C that comes just as it begins
            pass
    except BaseException as interruption:
        # Two hops, so that the task has begun by the time it is cancelled.
        loop.call_soon_threadsafe(loop.call_soon, lambda: [task.cancel() for task in tasks])
        done.wait(_CANCEL_SECONDS)
        for note in (note for error in errors for note in getattr(error, "__notes__", ())):
            interruption.add_note(note)
        raise
    if errors:
        raise errors.pop()
    return values.pop()


def _forget_loops() -> None:
    global _lock, _shared
    _lock, _shared = threading.Lock(), None
    current_job.set(None)
    home_loop.set(None)


after_fork(_forget_loops)
