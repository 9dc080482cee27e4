"""The limits on a reply's size and time, without which a server that never stops would be read for ever."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import aclosing
from types import TracebackType
from typing import Any, Self

from flowgraph import limits
from flowgraph.models.base import ModelError


class TooLarge(ModelError):
    def __init__(self) -> None:
        super().__init__(limits.past("reply_bytes", "the reply has too many bytes"))


async def within_size_limit(body: Any) -> AsyncIterator[bytes]:
    """Passes on what httpx's `aiter_bytes` gives. Every way to read a response goes through that, decompressed."""
    size = 0
    async with aclosing(body):
        async for data in body:
            size += len(data)
            if size > limits.reply_bytes:
                raise TooLarge
            yield data


async def limit_size(response: Any) -> None:
    """An httpx response hook. It also covers an error's body, which the openai SDK reads by itself."""
    read: Callable[..., Any] = response.aiter_bytes
    response.aiter_bytes = lambda *args, **kwargs: within_size_limit(read(*args, **kwargs))


class Deadline:
    """Ends its block with a `ModelError` once the server has had the request's `timeout` for the whole reply.

    The time between `pause` and `resume` is not counted, so that a slow reader of a stream does not fail the call.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._given = given = options.get("timeout")
        if given is not None and (isinstance(given, bool) or not isinstance(given, int | float) or not given > 0):
            raise ModelError(f"the option 'timeout' must be a number of seconds above 0, not {given!r}")
        self._loop = asyncio.get_running_loop()
        self._timeout = asyncio.timeout(None)
        self._paused_at: float | None = None

    async def __aenter__(self) -> Self:
        await self._timeout.__aenter__()
        self._due = self._loop.time() + (self._given or limits.reply_seconds)
        self._timer: asyncio.TimerHandle | None = self._loop.call_at(self._due, self._check)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._timer:
            self._timer.cancel()
        try:
            await self._timeout.__aexit__(kind, error, traceback)
        except TimeoutError:
            if self._given:
                raise ModelError(f"no whole reply within the timeout of {self._given:g} s", retryable=True) from None
            raise ModelError(limits.past("reply_seconds", "the reply took too many seconds"), retryable=True) from None

    def pause(self) -> None:
        self._paused_at = self._loop.time()

    def resume(self) -> None:
        assert self._paused_at is not None
        self._due += self._loop.time() - self._paused_at
        self._paused_at = None
        if self._timer is None:
            self._timer = self._loop.call_at(self._due, self._check)

    def _check(self) -> None:
        # Streams pause at every token, so the timer is moved only when it fires.
        if self._paused_at is not None:
            self._timer = None
        elif self._due > self._loop.time() + 0.01:
            self._timer = self._loop.call_at(self._due, self._check)
        else:
            self._timeout.reschedule(self._loop.time())
