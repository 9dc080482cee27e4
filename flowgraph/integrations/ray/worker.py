"""What runs in Ray's processes."""

import asyncio
import inspect
import os
import sys
from collections.abc import AsyncIterator, Awaitable
from contextlib import redirect_stdout
from typing import Any

from flowgraph.integrations.ray.parcel import Packed, Parcel
from flowgraph.runtime.executors import completed, drained, in_worker


def perform(packed: Packed) -> bytes:
    parcel = Parcel()
    in_worker.set()
    try:
        # Ray relays prints to the driver late, when its standard output may be carrying the answer.
        with redirect_stdout(sys.stderr):
            function, args, kwargs = parcel.unpack(packed)
            value = function(*args, **kwargs)
            needs_loop = inspect.isawaitable(value) or inspect.isasyncgen(value)
            return parcel.success(asyncio.run(_awaited(completed(value))) if needs_loop else drained(value))
    except (Exception, SystemExit, asyncio.CancelledError) as error:  # Ray cancels with `KeyboardInterrupt`
        return parcel.failure(error)
    finally:
        in_worker.clear()


async def _awaited(value: Awaitable[Any]) -> Any:
    running = asyncio.ensure_future(value)
    while not running.done():  # Ray's cancellation is a signal that is noted but does not wake a sleeping loop
        await asyncio.wait([running], timeout=0.1)
    return running.result()


class Resident:
    """An actor for functions that keep something large in their process."""

    def __init__(self) -> None:
        os.environ.pop("OMP_NUM_THREADS", None)  # Ray sets it to 1

    async def stream(self, packed: Packed, wants_text: bool) -> AsyncIterator[str | bytes]:
        """The pieces of text, and then the outcome."""
        news: asyncio.Queue[str | bytes] = asyncio.Queue()
        parcel = Parcel()

        async def call() -> None:
            try:
                function, argument = parcel.unpack(packed)
                news.put_nowait(parcel.success(await function(argument, news.put if wants_text else None)))
            except Exception as error:
                news.put_nowait(parcel.failure(error))

        calling = asyncio.create_task(call())
        try:
            while isinstance(piece := await news.get(), str):
                yield piece
            yield piece
        finally:
            calling.cancel()
