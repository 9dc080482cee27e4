"""A queue that calls from any thread and event loop can wait in."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary, WeakSet, ref

from flowgraph.common.forks import after_fork
from flowgraph.models.base import Caller

Clock = Callable[[], float]


class _Place:
    woken: asyncio.Future[None]

    def wake(self) -> None:
        if not self.woken.done():
            self.woken.set_result(None)


class Gate:
    """Calls wait in order, in one line an event loop, so that a loop that is blocked holds up no other."""

    def __init__(self, now: Clock) -> None:
        self.now = now
        self.lock = threading.RLock()  # the collector may finalize an abandoned call while this is held
        self.lines: dict[asyncio.AbstractEventLoop, deque[_Place]] = {}

    async def pass_through(self, admit: Callable[[], float], caller: Caller, *, first: bool = False) -> None:
        """`admit` runs under the lock. It lets the call in and returns 0, or says how long to wait before asking again.

        Nothing is awaited once it has, so a call that is cancelled here holds nothing.
        """
        loop = asyncio.get_running_loop()
        with self.lock:
            if loop not in self.lines and not admit():
                return
            line = self.lines.setdefault(loop, deque())
            place = _Place()
            place.woken = loop.create_future()
            line.insert(0 if first else len(line), place)
        try:
            while True:
                timer = None
                if line[0] is place:
                    with self.lock:
                        if not (delay := admit()):
                            return
                    timer = loop.call_later(max(delay, 0.001), place.wake)
                try:
                    await caller.wait(place.woken, queued=True)
                finally:
                    if timer:
                        timer.cancel()
                place.woken = loop.create_future()
        finally:
            with self.lock:
                line.remove(place)
                if not line:
                    del self.lines[loop]
                self.wake()

    def wake(self) -> None:
        """Have the head of each line ask again. The lock is held."""
        for loop, line in list(self.lines.items()):
            with suppress(RuntimeError):  # the loop was closed with calls still waiting
                loop.call_soon_threadsafe(_wake_head, line)


def _wake_head(line: deque[_Place]) -> None:
    if line:
        line[0].wake()


G = TypeVar("G", bound=Gate)


class PerClock(Generic[G]):
    """One gate for all loops on real time, and one for each loop on virtual time, whose readings fit no other's."""

    def __init__(self, make: Callable[[Clock], G]) -> None:
        self._make = make
        self.reset()
        _EVERY_ONE.add(self)

    def reset(self) -> None:
        self._real = self._make(time.monotonic)
        self._virtual: WeakKeyDictionary[asyncio.AbstractEventLoop, G] = WeakKeyDictionary()

    def current(self) -> G:
        loop = asyncio.get_running_loop()
        if type(loop).time is asyncio.BaseEventLoop.time or not isinstance(loop, asyncio.BaseEventLoop):
            return self._real
        if loop not in self._virtual:
            weak: Any = ref(loop)
            self._virtual[loop] = self._make(lambda: weak().time() if weak() else 0.0)
        return self._virtual[loop]

    def __reduce__(self) -> tuple[Any, ...]:
        return PerClock, (self._make,)


_EVERY_ONE: WeakSet[PerClock[Any]] = WeakSet()


def _forget_parents_calls() -> None:
    for gates in _EVERY_ONE:
        gates.reset()


after_fork(_forget_parents_calls)
