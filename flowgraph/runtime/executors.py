"""Where users' functions run: on the loop, on threads, or wherever a run's `executor` sends them."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import queue
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent import futures
from dataclasses import dataclass
from functools import partial
from types import GeneratorType
from typing import Any, Protocol, TypeVar, runtime_checkable

from flowgraph.common.errors import StepError
from flowgraph.common.extras import require_extra
from flowgraph.common.forks import after_fork

T = TypeVar("T")
_IDLE_SECONDS = 10
_READ_ONCE = (GeneratorType, map, filter, zip, enumerate, reversed)

in_worker = threading.Event()
"""Set while this process runs a function for a driver elsewhere, whose limits a run started here would escape."""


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


def check_executor(choice: Any) -> None:
    if choice == "ray":
        require_extra("ray", "ray", "executor='ray'")
    elif choice not in (None, "threads") and not isinstance(choice, Executor):
        raise ValueError(f"executor must be 'threads', 'ray' or an object with `call`, not {choice!r}.")


def start_ray() -> Executor:
    """Blocks for seconds the first time."""
    from flowgraph.integrations.ray.executor import RayExecutor

    return RayExecutor()


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


async def on_thread(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = partial(contextvars.copy_context().run, _call, function, args, kwargs)
    value, error = await asyncio.get_running_loop().run_in_executor(_threads, call)
    if error:
        raise error
    return await completed(value)


def drained(value: Any) -> Any:
    """A generator as a list. It can be read only once, and an output may have many readers."""
    return list(value) if isinstance(value, _READ_ONCE) else value


async def completed(value: Any) -> Any:
    """The value behind what a call returned: a lambda or a decorator may hand back a coroutine or a generator."""
    if inspect.isasyncgen(value):
        return [part async for part in value]
    return drained(await value if inspect.isawaitable(value) else value)


def _call(function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, BaseException | None]:
    try:
        return drained(function(*args, **kwargs)), None
    except BaseException as error:  # as a value, because a future refuses `StopIteration` and would never end
        return None, error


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
