"""Who may run: a counter with a queue in order of priority, and step clocks that stand still outside it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from typing import Protocol

_arrivals = count()


class Ticket(Protocol):
    slots: Slots

    def take(self) -> bool:
        """Use the slot that is offered, or say that it is no longer wanted."""


class Slots:
    """A run with its own `concurrency` inside another has slots of its own, and a ticket needs one of each."""

    __slots__ = ("_holds", "free", "outer", "size", "waiting")

    def __init__(self, size: int, outer: Slots | None = None) -> None:
        self.size = self.free = size
        self.outer = outer
        self._holds = 0
        self.waiting: list[tuple[float, int, Ticket]] = []

    def ask(self, ticket: Ticket, priority: float) -> None:
        """Queue a ticket. Nothing is granted until `grant`, so that all who became ready together compete."""
        heappush(self.waiting, (-priority, next(_arrivals), ticket))

    def grant(self, freed: int = 0) -> None:
        outermost = self._pass_outward(freed)
        while outermost.free and outermost.waiting and not outermost._holds:
            ticket = heappop(outermost.waiting)[2]
            outermost.free -= 1
            if not ticket.take():
                ticket.slots._pass_outward(1)

    def let_block_react(self, loop: asyncio.AbstractEventLoop) -> None:
        """Grant nothing until the block that was just woken has had its turn, as its steps may outrank those waiting.

        The loop runs callbacks in the order in which they were queued, so this one comes right after the block's.
        """
        outermost = self._pass_outward(0)
        outermost._holds += 1
        loop.call_soon(outermost._end_hold)

    def grant_soon(self, loop: asyncio.AbstractEventLoop) -> None:
        """Grant once the running task yields, so that all the steps that it queues until then compete."""
        if not self._pass_outward(0)._holds:
            self.let_block_react(loop)

    def _end_hold(self) -> None:
        self._holds -= 1
        self.grant()

    def _pass_outward(self, freed: int) -> Slots:
        slots = self
        slots.free += freed
        while outer := slots.outer:
            while slots.free and slots.waiting:
                slots.free -= 1
                heappush(outer.waiting, heappop(slots.waiting))
            slots = outer
            slots.free += freed
        return slots


class Clock:
    """A countdown that runs only while at least one step under it holds a slot."""

    __slots__ = ("_on_expiry", "_remaining", "_timer", "_users", "expired")

    def __init__(self, seconds: float, on_expiry: Callable[[], None]) -> None:
        self._remaining = seconds
        self._on_expiry = on_expiry
        self._timer: asyncio.TimerHandle | None = None
        self._users = 0
        self.expired = False

    def start(self, loop: asyncio.AbstractEventLoop) -> None:
        self._users += 1
        if self._users == 1 and not self.expired:
            self._timer = loop.call_later(self._remaining, self._expire)

    def pause(self, loop: asyncio.AbstractEventLoop) -> None:
        self._users -= 1
        if self._users == 0 and self._timer:
            self._remaining = self._timer.when() - loop.time()
            self._timer.cancel()
            self._timer = None

    def _expire(self) -> None:
        self.expired = True
        self._on_expiry()
