"""Things that belong to an event loop, and must end with it."""

import asyncio
import atexit
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from typing import Generic

from flowgraph.common.forks import after_fork, never_finalize
from flowgraph.models.base import T

_LONGEST_CLOSE = 2.0


class PerLoop(Generic[T]):
    """One value for each event loop, closed when the loop shuts down, or else at exit."""

    def __init__(self, make: Callable[[], T], close: Callable[[T], Awaitable[None]]) -> None:
        self._make = make
        self._close = close
        self._held: dict[asyncio.AbstractEventLoop, tuple[T, AsyncGenerator[None, None]]] = {}
        atexit.register(self._close_at_exit)
        after_fork(self._forget)

    async def get(self) -> T:
        loop = asyncio.get_running_loop()
        if held := self._held.get(loop):
            return held[0]
        value = self._make()
        keeper = self._keep(loop, value)
        self._held[loop] = value, keeper
        await anext(keeper)
        for other in list(self._held):
            if other.is_closed():
                await self._release(other)
        return value

    async def _keep(self, loop: asyncio.AbstractEventLoop, value: T) -> AsyncGenerator[None, None]:
        """A loop has no hook for its end, but `asyncio.run` closes the generators that were started on it."""
        try:
            yield
        finally:
            self._held.pop(loop, None)
            await self._close(value)

    async def _release(self, loop: asyncio.AbstractEventLoop) -> None:
        if held := self._held.pop(loop, None):
            with suppress(RuntimeError):  # a closed loop cannot see its sockets out; the collector does
                await held[1].aclose()

    def _close_at_exit(self) -> None:
        for loop in list(self._held):
            with suppress(TimeoutError, RuntimeError):  # an idle loop may be ending by itself just now
                if loop.is_running():
                    asyncio.run_coroutine_threadsafe(self._release(loop), loop).result(_LONGEST_CLOSE)
                elif loop.is_closed():
                    asyncio.run(self._release(loop))
                else:
                    loop.run_until_complete(self._release(loop))

    def _forget(self) -> None:
        if self._held:
            never_finalize(self._held)
            self._held = {}
