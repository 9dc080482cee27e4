"""What runs in Ray's processes, and how calls and their outcomes travel.

They travel as bytes of our own making, so that a worker can find the driver's modules before it unpickles, and so that
an exception arrives as itself and not wrapped in one of Ray's.
"""

import asyncio
import inspect
import os
import pickle
import sys
import traceback
from collections.abc import AsyncIterator, Awaitable
from contextlib import suppress
from typing import Any

from ray import cloudpickle

from flowgraph.runtime.executors import in_worker
from flowgraph.runtime.outcome import StepError, describe

Packed = tuple[list[str], bytes]


def pack_call(*call: Any) -> Packed:
    try:
        return [os.path.abspath(folder) for folder in sys.path], cloudpickle.dumps(call)
    except Exception as error:
        raise StepError(
            f"The function, its input or the run's deps cannot be sent to Ray ({describe(error)}). "
            "To keep it in this process, mark it with step(driver=True) or tool(driver=True)."
        ) from error


def unpack_outcome(outcome: bytes) -> Any:
    value, error, where = pickle.loads(outcome)
    if error is None:
        return value
    error.__cause__ = _WorkerTraceback(where)
    raise error


class _WorkerTraceback(Exception):
    """Shows, above an error's own traceback, where in the worker it was raised."""


def perform(packed: Packed) -> bytes:
    in_worker.set()
    try:
        function, args, kwargs = _unpack_call(packed)
        value = function(*args, **kwargs)
        return _success(asyncio.run(_awaited(value)) if inspect.isawaitable(value) else value)
    except (Exception, SystemExit, asyncio.CancelledError) as error:  # Ray cancels with `KeyboardInterrupt`
        return _failure(error)
    finally:
        in_worker.clear()


class Resident:
    """An actor for functions that keep something large in their process."""

    def __init__(self) -> None:
        os.environ.pop("OMP_NUM_THREADS", None)  # Ray sets it to 1

    async def stream(self, packed: Packed, wants_text: bool) -> AsyncIterator[str | bytes]:
        """The pieces of text, and then the outcome."""
        news: asyncio.Queue[str | bytes] = asyncio.Queue()

        async def call() -> None:
            try:
                function, argument = _unpack_call(packed)
                news.put_nowait(_success(await function(argument, news.put if wants_text else None)))
            except Exception as error:
                news.put_nowait(_failure(error))

        calling = asyncio.create_task(call())
        try:
            while isinstance(piece := await news.get(), str):
                yield piece
            yield piece
        finally:
            calling.cancel()


def _unpack_call(packed: Packed) -> Any:
    folders, call = packed
    sys.path += [folder for folder in folders if folder not in sys.path and os.path.isdir(folder)]
    try:
        return pickle.loads(call)
    except ImportError as error:
        raise StepError(
            f"A Ray worker cannot import what the function needs ({error}). Install it on every node, or call "
            "ray.init with a runtime_env before the run."
        ) from error


async def _awaited(value: Awaitable[Any]) -> Any:
    running = asyncio.ensure_future(value)
    while not running.done():  # Ray's cancellation is a signal that is noted but does not wake a sleeping loop
        await asyncio.wait([running], timeout=0.1)
    return running.result()


def _success(value: Any) -> bytes:
    try:
        return bytes(cloudpickle.dumps((value, None, "")))
    except Exception as error:
        raise StepError(f"Its output cannot be sent back from Ray ({describe(error)}).") from error


def _failure(error: BaseException) -> bytes:
    where = "\n" + "".join(traceback.format_exception(error))
    # Pickle calls an exception's class with its `args`, which fails or garbles it if `__init__` takes others.
    fields = {name: value for name, value in vars(error).items() if _can_travel(value)}
    for form in (error, _Remade(error, error.args, fields), _Remade(error, (str(error),), fields)):
        with suppress(Exception):
            outcome = bytes(cloudpickle.dumps((None, form, where)))
            if describe(pickle.loads(outcome)[1]) == describe(error):
                return outcome
    return bytes(cloudpickle.dumps((None, StepError(describe(error)), where)))


def _can_travel(value: Any) -> bool:
    try:
        pickle.loads(cloudpickle.dumps(value))
    except Exception:
        return False
    return True


class _Remade:
    def __init__(self, error: BaseException, args: tuple[Any, ...], fields: dict[str, Any]) -> None:
        self._parts = (type(error), args, fields)

    def __reduce__(self) -> tuple[Any, ...]:
        return _without_init, self._parts


def _without_init(kind: type[BaseException], args: tuple[Any, ...], fields: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(fields)
    return error
