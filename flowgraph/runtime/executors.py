"""Where users' functions run: on the loop, on threads, or wherever a run's `executor` sends them."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import queue
import threading
import time
from abc import ABC
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from concurrent import futures
from contextlib import AbstractContextManager, aclosing, closing, nullcontext
from dataclasses import dataclass
from functools import partial
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, Protocol, TypeVar, runtime_checkable

from flowgraph.common.errors import StepError
from flowgraph.common.extras import require_extra
from flowgraph.common.forks import after_fork

T = TypeVar("T")
_IDLE_SECONDS = 10
_READ_ONCE = (GeneratorType, map, filter, zip, enumerate, reversed)
_ANY_GENERATOR = (AsyncGeneratorType, *_READ_ONCE)
_LONGEST_TURN = 0.005  # the seconds for which a generator may keep the event loop to itself

left_behind: contextvars.ContextVar[Callable[[futures.Future[Any]], None] | None] = contextvars.ContextVar(
    "flowgraph_left_behind", default=None
)
"""Called when `on_thread` is cancelled after its function has started, with a future for what the function gives.

The future resolves on the function's thread, unless the function has just ended. Set this only around the call of a
sync function: around an async one, it would hear of every thread that the function's own runs use.
"""

in_worker = threading.Event()
"""Set while this process runs a function for a driver elsewhere, whose limits a run started here would escape."""


class CutShort(StepError):
    """A function that was left behind returned work, such as a generator, that was never finished."""


class WorkerLost(StepError):
    """The process that ran a call died, and the call may or may not have had its effect."""


@dataclass(frozen=True, slots=True)
class Resources:
    """What a step asks of an executor that places work."""

    cpus: float | None = None
    gpus: float | None = None


@runtime_checkable
class Executor(Protocol):
    async def call(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], resources: Resources
    ) -> Any:
        """Run a function step or a tool, sync or async, once."""


@runtime_checkable
class Host(Protocol):
    """An executor that works in other processes, and takes local models too."""

    async def call_resident(
        self, key: str, function: Callable[..., Any], argument: Any, on_text: Callable[[str], Awaitable[None]] | None
    ) -> Any:
        """Await `function(argument, on_text)` in the one process that serves `key`, which outlives the call."""


class Pretender(ABC):  # noqa: B024
    """An executor that only pretends, as a dry run's does. Nothing may go round it to a real model or server."""


def check_executor(choice: Any) -> None:
    if choice == "ray":
        require_extra("ray", "ray", "executor='ray'")
    elif choice not in (None, "threads") and not isinstance(choice, Executor):
        raise ValueError(f"executor must be 'threads', 'ray' or an object with `call`, not {choice!r}.")


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


async def on_thread(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a sync function on a thread. Cancelling this cannot stop the function; see `left_behind`."""
    call = _ThreadCall(partial(function, *args, **kwargs))
    on_left_behind = left_behind.get()
    context = contextvars.copy_context()
    if on_left_behind:  # it is meant for this function, and not for those of a run that this function starts
        context.run(left_behind.set, None)
    try:
        await asyncio.get_running_loop().run_in_executor(_threads, context.run, call.perform)
    except asyncio.CancelledError:
        if call.abandon() and on_left_behind:
            on_left_behind(call.final_outcome())
        raise
    if (error := call.outcome.exception()) is not None:
        raise error
    value = call.outcome.result()
    if not _needs_loop(value):
        return value
    reset = left_behind.set(None)
    try:
        return await completed(value)
    finally:
        left_behind.reset(reset)


def drained(value: Any) -> Any:
    """A generator as a list. It can be read only once, and an output may have many readers."""
    return list(value) if isinstance(value, _READ_ONCE) else value


async def completed(value: Any) -> Any:
    """The value behind what a call returned, which may be a coroutine, a generator, or a coroutine that gives one."""
    if type(value) is CoroutineType or inspect.isawaitable(value):
        value = await value
    if not isinstance(value, _ANY_GENERATOR):
        return value
    parts = []
    next_turn = time.monotonic() + _LONGEST_TURN
    async with aclosing(value if isinstance(value, AsyncGeneratorType) else _as_async(value)) as generator:
        async for part in generator:
            parts.append(part)
            # A generator that never awaits would otherwise keep the loop, and its own timeout, from running.
            if time.monotonic() > next_turn:
                await asyncio.sleep(0)
                next_turn = time.monotonic() + _LONGEST_TURN
    return parts


async def _as_async(parts: Iterator[Any]) -> AsyncGenerator[Any]:
    with _closing(parts):
        for part in parts:
            yield part


def _closing(parts: Iterator[Any]) -> AbstractContextManager[Any]:
    return closing(parts) if isinstance(parts, GeneratorType) else nullcontext()


def _needs_loop(value: Any) -> bool:
    return inspect.isawaitable(value) or isinstance(value, AsyncGeneratorType)


class _ThreadCall:
    """One call of a sync function. Its outcome needs no event loop, which may be gone by the time the function ends."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function
        self._abandoned = False
        self.outcome: futures.Future[Any] = futures.Future()

    def perform(self) -> None:
        if not self.outcome.set_running_or_notify_cancel():
            return
        try:
            value = self._function()
            if isinstance(value, _READ_ONCE):
                value = self._drain(value)
        except BaseException as error:
            self.outcome.set_exception(error)
        else:
            self.outcome.set_result(value)

    def _drain(self, generator: Iterator[Any]) -> list[Any]:
        parts = []
        with _closing(generator):
            for part in generator:
                if self._abandoned:
                    raise CutShort("The step was cancelled before its generator ended.")
                parts.append(part)
        return parts

    def abandon(self) -> bool:
        """Says whether the function has started. If it has not, it now never will."""
        self._abandoned = True
        return not self.outcome.cancel()

    def final_outcome(self) -> futures.Future[Any]:
        """The outcome of an abandoned call. A coroutine that it returned is work not done, since nobody awaits it."""
        final: futures.Future[Any] = futures.Future()
        final.set_running_or_notify_cancel()

        def settle(outcome: futures.Future[Any]) -> None:
            if (error := outcome.exception()) is not None:
                final.set_exception(error)
            elif _needs_loop(value := outcome.result()):
                if isinstance(value, CoroutineType):
                    value.close()
                final.set_exception(CutShort("The step was cancelled before what it returned was awaited."))
            else:
                final.set_result(value)

        self.outcome.add_done_callback(settle)
        return final


class _Threads(futures.Executor):
    """As many threads as there are calls. The standard pool has a cap, and holds the exit up for a cancelled call."""

    def __init__(self) -> None:
        self._work: queue.SimpleQueue[tuple[futures.Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> futures.Future[T]:
        future: futures.Future[T] = futures.Future()
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._serve, name="flowgraph-step", daemon=True).start()
        self._work.put((future, partial(function, *args, **kwargs)))
        return future

    def _serve(self) -> None:
        while True:
            try:
                self._perform(*self._work.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                if self._idle.acquire(blocking=False):
                    return

    def _perform(self, future: futures.Future[Any], call: Callable[[], Any]) -> None:
        wanted = future.set_running_or_notify_cancel()
        outcome = call() if wanted else None
        self._idle.release()  # before the result, or the next step of a chain would start another thread
        if wanted:
            future.set_result(outcome)


_threads = _Threads()


def _forget_threads() -> None:
    global _threads
    _threads = _Threads()


after_fork(_forget_threads)
