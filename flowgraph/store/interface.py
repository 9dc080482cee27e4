"""What a store does, whatever database is under it, and how a run uses one without holding up its event loop.

A store's methods block. Code on an event loop goes through `call` and `commit`, which run them on the store's own
thread, one after another, unless they are small and can be done at once. Commits that queue up meanwhile share one
transaction, and so one flush to the disk.
"""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

from flowgraph.common.errors import StoreError
from flowgraph.runtime.usage import Usage
from flowgraph.store.one_thread import OneThread
from flowgraph.store.rows import Change, EventChunk, OldRecord, Record, StoredBatch, StoredRequest, StoredRun

T = TypeVar("T")


class RunIsLive(StoreError):
    """Another call holds the run or the batch."""

    def __init__(self, name: str) -> None:
        super().__init__(f"The run '{name}' is already running, in this or another process.")


class WouldWait(Exception):
    """An action cannot be done at once, and nothing of it was done."""


@dataclass(slots=True)
class _Commit:
    changes: Sequence[Change]
    flush: bool
    error: Exception | None = None


class Store(ABC):
    has_old_replies = False

    def __init__(self, name: str) -> None:
        self.name = name  # for messages, so it holds no password
        self.lock = threading.RLock()  # held by the thread that is using the database
        self._thread = OneThread()
        self._queued: deque[_Commit] = deque()

    @abstractmethod
    def write(self, changes: Sequence[Change], flush: bool = False) -> None:
        """Commit all of the changes or none. With `flush`, they and all earlier commits also survive a power cut."""

    @abstractmethod
    def lease(self) -> AbstractContextManager[str]:
        """A name under which one call holds its runs. It is live until the block ends or the process dies."""

    @abstractmethod
    def is_live(self, lease: str | None) -> bool: ...

    @abstractmethod
    def claim(self, run_id: str, lease: str, if_new: Sequence[Change]) -> tuple[int, StoredRun | None]:
        """Hold a run under `lease`, or raise `RunIsLive` if a live lease holds it.

        Gives the run's number, and the run as it was found. If there is none, `if_new` is written and must add it.
        """

    @abstractmethod
    def claim_batch(self, batch_id: str, lease: str, if_new: Sequence[Change]) -> StoredBatch | None:
        """As `claim`, for a batch."""

    @abstractmethod
    def run(self, run_id: str) -> StoredRun | None: ...

    @abstractmethod
    def batch(self, batch_id: str) -> StoredBatch | None: ...

    @abstractmethod
    def runs_of(self, batch: StoredBatch, but: Collection[str] = ()) -> Iterator[StoredRun]:
        """The batch's present tasks in order, `but` those of some statuses. They are read a page at a time."""

    @abstractmethod
    def tally(self, batch: StoredBatch) -> tuple[Counter[tuple[str, str | None]], Usage]:
        """The batch's present tasks by status and owner, and the usage of all that it ever had."""

    @abstractmethod
    def newest(self, most: int) -> list[str]:
        """The ids of the runs and batches that were worked on last."""

    @abstractmethod
    def records(self, run: StoredRun) -> list[Record]: ...

    @abstractmethod
    def old_records(self, run: StoredRun) -> list[OldRecord]:
        """Those of format 1 that no call has replayed since the migration."""

    @abstractmethod
    def record_counts(self, run: StoredRun) -> list[tuple[str, int]]:
        """How many results each step has stored."""

    @abstractmethod
    def requests(self, of: StoredRun | StoredBatch) -> list[StoredRequest]: ...

    @abstractmethod
    def last_events(self, run: StoredRun) -> EventChunk | None: ...

    @abstractmethod
    def events(self, run: StoredRun, start: int) -> Iterator[EventChunk]:
        """The chunks from number `start` on, read a page at a time."""

    @abstractmethod
    def text(self, digest: str) -> str | None: ...

    @abstractmethod
    def reply(self, key: bytes, old: bool = False) -> str | None:
        """A cached reply. Those that format 1 kept are `old`, and have keys of another form."""

    @abstractmethod
    def prune(self, seconds: float) -> int:
        """Delete what has been untouched for that long, unless it is live or waits for approval, and count the runs.

        A batch is deleted whole or not at all, since a task that was deleted would be paid for again.
        """

    def at_once(self, action: Callable[..., T], *args: Any) -> T:
        """Call one of the methods above if that will wait for no lock, disk or network. Else raise `WouldWait`."""
        raise WouldWait

    def damaged(self) -> StoreError:
        return StoreError(f"The store {self.name} is damaged: a record is not as it was written.")

    def call(self, action: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        """Run `action` on the store's thread, after all the commits that were asked for before it."""
        return asyncio.get_running_loop().run_in_executor(self._thread, action, *args)

    async def call_briefly(self, action: Callable[..., T], *args: Any) -> T:
        """As `call`, for a small action. A trip to the thread costs more than such an action, so it is tried here."""
        if not self._queued:
            try:
                return self.at_once(action, *args)
            except WouldWait:
                pass
        return await self.call(action, *args)

    def commit(self, changes: Sequence[Change], flush: bool = False) -> asyncio.Future[None] | None:
        """Start to write the changes, in the order of asking. Gives what to await, unless they are written already.

        Cancelling that wait does not take the changes back: they go with the next commit.
        """
        if not (flush or self._queued):
            try:
                return self.at_once(self.write, changes)
            except WouldWait:
                pass
        self._queued.append(commit := _Commit(changes, flush))
        return self.call(self._write_queued, commit)

    def _write_queued(self, own: _Commit | None = None) -> None:
        with self.lock:
            commits = self._queued.copy()
            try:
                if commits:
                    self.write([change for c in commits for change in c.changes], any(c.flush for c in commits))
            except Exception as error:
                for commit in commits:
                    commit.error = error
            finally:
                # They leave the queue only now, so that no commit made at once can overtake them.
                for _ in commits:
                    self._queued.popleft()
        if own and own.error:
            raise own.error
