"""The user's own limit on requests and tokens a minute."""

from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from flowgraph.models.base import Caller, Request
from flowgraph.models.waiting import Clock, Gate, PerClock

_MINUTE = 60.0
_FIRST_GUESS_AT_A_REPLY = 1000


class RateLimit:
    """At most `rpm` requests and `tpm` tokens in any 60 seconds, over all the agents and runs that share this object.

    A call's tokens are estimated while it is in flight, and then counted as the provider reports them.
    """

    def __init__(self, rpm: int | None = None, tpm: int | None = None) -> None:
        if rpm is None and tpm is None:
            raise ValueError("a RateLimit needs rpm, tpm or both")
        for name, value in (("rpm", rpm), ("tpm", tpm)):
            if value is not None and (type(value) not in (int, float) or not value >= 1):
                raise ValueError(f"{name} must be a number of at least 1, not {value!r}")
        self._rpm, self._tpm = rpm, tpm
        self._windows = PerClock(partial(_Window, rpm, tpm))

    @property
    def rpm(self) -> int | None:
        return self._rpm

    @property
    def tpm(self) -> int | None:
        return self._tpm

    async def reserve(self, request: Request, caller: Caller) -> "Booking":
        """Wait for room in the current minute."""
        window = self._windows.current()
        booking = Booking(window, request.estimated_tokens if self.tpm else 0, request.max_tokens)
        await window.pass_through(partial(window.admit, booking), caller)
        return booking

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # a copy of an agent still shares its limit

    def __repr__(self) -> str:
        return f"RateLimit(rpm={self.rpm}, tpm={self.tpm})"


@dataclass(eq=False, slots=True)
class Booking:
    """Room for one call. Its minute runs from `start`, since the call may first have to wait for the provider."""

    window: "_Window"
    prompt_tokens: int
    max_tokens: int | None
    tokens: int = 0
    started: float | None = None
    counted: bool = True

    def start(self) -> None:
        with self.window.lock:
            self.started = self.window.now()
            self.window.started.append((self.started + _MINUTE, self))

    def settle(self, used_tokens: int | None) -> None:
        """Put what the call used in place of the estimate, which stands if that is unknown."""
        window = self.window
        with window.lock:
            if self.started is None:
                window.drop(self)
            elif used_tokens is not None:
                if used_tokens:
                    window.learn(used_tokens - self.prompt_tokens)
                if self.counted:
                    window.tokens += used_tokens - self.tokens
                    self.tokens = used_tokens
            window.wake()


class _Window(Gate):
    def __init__(self, rpm: int | None, tpm: int | None, now: Clock) -> None:
        super().__init__(now)
        self.rpm = rpm or float("inf")
        self.tpm = tpm or float("inf")
        self.requests = 0
        self.tokens = 0
        self.started: deque[tuple[float, Booking]] = deque()
        self.reply_tokens: int | None = None

    def admit(self, booking: Booking) -> float:
        now = self.now()
        while self.started and self.started[0][0] <= now:
            self.drop(self.started.popleft()[1])
        seen = self.reply_tokens
        tokens = booking.prompt_tokens + max(booking.max_tokens or 0, seen or 0)
        if seen is None and booking.max_tokens is None:
            tokens += _FIRST_GUESS_AT_A_REPLY
        # A call larger than the whole limit has a minute to itself, since it would otherwise never go.
        if self.requests and (self.requests + 1 > self.rpm or self.tokens + tokens > self.tpm):
            return self.started[0][0] - now if self.started else _MINUTE
        booking.tokens = tokens
        self.requests += 1
        self.tokens += tokens
        return 0

    def drop(self, booking: Booking) -> None:
        booking.counted = False
        self.requests -= 1
        self.tokens -= booking.tokens

    def learn(self, beyond_prompt: int) -> None:
        """Follow the larger replies, since too low a guess breaks the limit and too high a one only delays."""
        self.reply_tokens = max(beyond_prompt, (self.reply_tokens or 0) * 9 // 10)
