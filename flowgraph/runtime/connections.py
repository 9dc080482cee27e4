"""What the runs of one call keep open between their steps."""

from collections.abc import Callable, Hashable
from contextlib import AsyncExitStack
from typing import Any, Protocol, TypeVar


class Closable(Protocol):
    async def aclose(self) -> None: ...


C = TypeVar("C", bound=Closable)


class Connections:
    """A run, the runs inside it and the runs of one `map` share one. The last of them to leave closes what it holds."""

    def __init__(self) -> None:
        self._things: dict[Hashable, Any] = {}
        self._users = 0

    def get(self, key: Hashable, make: Callable[[], C]) -> C:
        if key not in self._things:
            self._things[key] = make()
        thing: C = self._things[key]
        return thing

    async def __aenter__(self) -> None:
        self._users += 1

    async def __aexit__(self, *_: object) -> None:
        self._users -= 1
        if self._things and not self._users:
            things, self._things = self._things, {}
            async with AsyncExitStack() as stack:
                for thing in things.values():
                    stack.push_async_callback(thing.aclose)
