"""Event loops on background threads, and the pool from which sync calls borrow them.

A sync call borrows the oldest loop that is free. Calls that follow one another therefore all get the first loop, and
the connections and async clients that belong to it stay usable. Calls that overlap get a loop each, so a step that
blocks its loop holds up no other thread's run. Every loop but the first ends once it has been idle for a while.
"""

from __future__ import annotations

import asyncio
import threading

from flowgraph.common.forks import after_fork
from flowgraph.common.open_files import open_file_limit

_IDLE_SECONDS = 5.0
# A loop keeps three files open, and all loops together may take a quarter of what the process is allowed.
_OPEN_FILES_A_LOOP = 3 * 4


class LoopThread:
    """Runs a loop until `stop`, whatever its tasks and callbacks raise, then shuts it down as `asyncio.run` does."""

    def __init__(self, loop: asyncio.AbstractEventLoop, name: str = "flowgraph-loop") -> None:
        self.loop = loop
        self._stopped = False
        self.thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self.thread.start()

    def stop(self) -> None:
        def stop_on_loop() -> None:
            self._stopped = True
            self.loop.stop()

        self.loop.call_soon_threadsafe(stop_on_loop)

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop):
            while not self._stopped:
                try:
                    self.loop.run_forever()
                except (SystemExit, KeyboardInterrupt) as error:
                    # asyncio lets these two out of the loop, where it would report any other exception and go on.
                    message = "A task or a callback tried to exit. Its event loop carries on."
                    self.loop.call_exception_handler({"message": message, "exception": error})


class PooledLoop(LoopThread):
    def __init__(self, pool: LoopPool) -> None:
        super().__init__(asyncio.new_event_loop())
        self.pool = pool
        self.borrowers = 0
        self.was_used = True

    def borrow(self) -> PooledLoop:
        with self.pool.lock:
            self.borrowers += 1
            self.was_used = True
        return self

    def give_back(self) -> None:
        with self.pool.lock:
            self.borrowers -= 1

    def end_if_idle(self) -> None:
        """Runs on the loop, again and again. A task that a step left running keeps the loop alive."""
        with self.pool.lock:
            if self.borrowers or self.was_used or asyncio.all_tasks(self.loop):
                self.was_used = bool(self.borrowers)
                self.loop.call_later(_IDLE_SECONDS, self.end_if_idle)
            else:
                self.pool.loops.remove(self)
                self.stop()


class LoopPool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.RLock()  # the collector may close an abandoned stream while this is held
        self.loops: list[PooledLoop] = []

    def borrow(self) -> PooledLoop:
        with self.lock:
            here = threading.current_thread()
            for pooled in self.loops:
                if not pooled.borrowers and pooled.thread is not here:
                    return pooled.borrow()
            # With no files to spare for another loop, calls share one. A caller that is itself on a loop never does,
            # since two loops could then each be waiting for the other.
            is_full = len(self.loops) >= max(1, open_file_limit() // _OPEN_FILES_A_LOOP)
            if is_full and asyncio._get_running_loop() is None:
                return min(self.loops, key=lambda pooled: pooled.borrowers).borrow()
            added = PooledLoop(self).borrow()
            if self.loops:
                added.loop.call_soon_threadsafe(added.end_if_idle)
            self.loops.append(added)
            return added


pool = LoopPool()
after_fork(pool.reset)
