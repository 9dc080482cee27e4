"""Keeps the process's model calls within its limit on open files, since each call in flight needs a socket.

Whether a call will open a socket or reuse an idle one is known only inside the HTTP libraries. So every call in flight
is taken to need one more than are open now, and a call waits if that could eat into the files that are kept for the
store, imports and users' functions.
"""

import math

from flowgraph.common.open_files import count_open_files, open_file_limit
from flowgraph.models.waiting import Clock, Gate, PerClock

_KEPT_SHARE = 1 / 8
# A call counts twice once its socket is open. With a larger share, one wave's sockets would shut out the next wave.
_CALLS_SHARE = 3 / 8
_RECOUNT_SECONDS = 0.1


class Connections(Gate):
    def __init__(self, now: Clock) -> None:
        super().__init__(now)
        self._running = 0
        self._most_running = 0.0
        self._room = 0.0  # the calls that may start before the files must be counted again
        self._counted_at = -math.inf

    def admit(self) -> float:
        now = self.now()
        if now > self._counted_at + _RECOUNT_SECONDS or (self._room < 1 and self._running < self._most_running):
            limit = open_file_limit()
            self._most_running = limit * _CALLS_SHARE
            self._room = limit * (1 - _KEPT_SHARE) - count_open_files() - self._running
            self._counted_at = now
        # One call may always go, or a program that keeps most of its files open would wait for ever.
        if self._running and (self._room < 1 or self._running >= self._most_running):
            return _RECOUNT_SECONDS
        self._room -= 1
        self._running += 1
        return 0

    def leave(self) -> None:
        with self.lock:
            self._running -= 1
            if self.lines:
                self.wake()


CONNECTIONS = PerClock(Connections)
