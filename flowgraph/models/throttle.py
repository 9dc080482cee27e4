"""What all calls to one provider do after it answers 429.

They hold off together, and no more run at once than the provider was still serving. Each round of successes lets one
more in, and a spell without a 429 doubles their number, or lifts the limit if the provider is idle.
"""

import math
import random

from flowgraph.models.base import Model
from flowgraph.models.waiting import Clock, Gate, PerClock

_QUIET_SPELL = 30.0
_PATIENCE = 75.0  # providers count by the minute, so one that served a call this recently is busy, not broken


def back_off(failures: int) -> float:
    """Seconds to wait after so many failures in a row: about half a second, doubling up to half a minute."""
    return min(0.5 * 2.0 ** min(failures - 1, 6), 30.0) * random.uniform(1, 1.5)


class Throttle(Gate):
    def __init__(self, now: Clock) -> None:
        super().__init__(now)
        self.running = 0
        self.limit = math.inf
        self.held_until = -math.inf
        self.widens_at = -math.inf
        self.holds_in_a_row = 0
        self.successes = 0
        self.last_success = -math.inf

    def admit(self) -> float:
        if self.limit != math.inf:
            now = self.now()
            if now < self.held_until:
                return self.held_until - now
            if now >= self.widens_at:
                self.limit = self.limit * 2 if self.running or self.lines else math.inf
                self.widens_at = now + _QUIET_SPELL
            if self.running + 1 > self.limit:
                return self.widens_at - now
        self.running += 1
        return 0

    def leave(self, *, served: bool) -> None:
        with self.lock:
            self.running -= 1
            if served:
                self.successes += 1
                self.last_success = self.now()
                self.holds_in_a_row = 0
                self.limit += 1 / self.limit
            if self.lines:
                self.wake()

    def is_crowded(self, successes_before: int) -> bool:
        """Whether other calls are to blame for a 429: the provider works, and this call has had company."""
        with self.lock:
            company = self.running > 0 or bool(self.lines) or self.successes > successes_before
            return company and self.now() - self.last_success < _PATIENCE

    def hold(self, retry_after: float | None, failures: int | None) -> None:
        """Without word from the provider, the hold grows with the call's own `failures`, or else with the crowd's."""
        with self.lock:
            now = self.now()
            self.holds_in_a_row += now >= self.held_until
            if retry_after is None:
                seconds = back_off(failures or max(self.holds_in_a_row, 1))
            else:
                seconds = retry_after + random.uniform(0.01, 0.05)
            self.held_until = max(self.held_until, now + seconds)
            self.widens_at = self.held_until + _QUIET_SPELL
            self.limit = max(1, min(self.limit, self.running))


_SCOPES: dict[str, PerClock[Throttle]] = {}


def throttle_of(model: Model) -> Throttle:
    home, key = (_SCOPES, model.rate_scope) if model.rate_scope else (vars(model), "_throttles")
    throttles: PerClock[Throttle] = home.get(key) or home.setdefault(key, PerClock(Throttle))
    return throttles.current()
