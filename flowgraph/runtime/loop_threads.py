"""Event loops on background threads, and the pool from which sync calls borrow them.

A sync call borrows the oldest loop that is free. Calls that follow one another therefore all get the first loop, and
the connections and async clients that belong to it stay usable. Calls that overlap get a loop each, so a step that
blocks its loop holds up no other thread's run. Every loop but the first ends once it has been idle for a while.
"""

from __future__ import annotations

import asyncio
import inspect
import threading
from traceback import walk_tb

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
        while not self._stopped:
            self._run_for_a_while()
        self._stopped = False
        winding_up = self.loop.create_task(self._wind_up())
        winding_up.add_done_callback(lambda _: self.stop())
        while not self._stopped:
            self._run_for_a_while()
        self.loop.close()

    def _run_for_a_while(self) -> None:
        try:
            self.loop.run_forever()
        except (SystemExit, KeyboardInterrupt) as error:
            # asyncio lets these two out of the loop. A task also keeps its exception for whoever awaits it, but a
            # callback's would be lost, so it is reported as any other exception of a callback is.
            if not any(frame.f_code.co_flags & inspect.CO_COROUTINE for frame, _ in walk_tb(error.__traceback__)):
                self.loop.call_exception_handler({"message": "A callback tried to exit.", "exception": error})

    async def _wind_up(self) -> None:
        # Not `asyncio.Runner`, which starts a thread as it closes. Python 3.12 refuses that at exit.
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.loop.shutdown_asyncgens()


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
