"""The store: the runs in one SQLite file."""

from __future__ import annotations

import os
import sqlite3
import threading
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import platformdirs
from filelock import FileLock, Timeout

from flowgraph.common.errors import StoreError
from flowgraph.common.forks import after_fork
from flowgraph.common.usage import Usage
from flowgraph.runtime.options import StorePath
from flowgraph.store.database import checksum, connect, locks_folder, reporting, store_error
from flowgraph.store.texts import Texts, sealed
from flowgraph.syntax import did_you_mean, nearest
from flowgraph.values.digests import digest

_RUN_COLUMNS = "number, id, batch, status, created, updated, flow, task, settings, withheld, summary"
_GLANCE_SECONDS = 0.25  # `is_live` holds a run for a moment, which must not look like running it


def store_path(store: StorePath) -> Path:
    """`True` is the default store, under `FLOWGRAPH_HOME` or the user's state folder."""
    if store is None or isinstance(store, bool):
        store = Path(os.environ.get("FLOWGRAPH_HOME") or platformdirs.user_state_path("flowgraph")) / "runs.db"
    return Path(store).expanduser().resolve()


class RunIsLive(StoreError):
    """Another process or thread holds the run."""


@dataclass(frozen=True, slots=True)
class StoredRun:
    """`summary` is `Result.to_dict()` as of the run's last ending, if it has had one."""

    number: int
    id: str
    batch: str | None
    status: str
    created: float
    updated: float
    flow: str
    task: Any
    settings: dict[str, Any]
    withheld: list[str]  # options that the run had and that cannot be stored
    summary: dict[str, Any]

    def options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The options to carry the run on with."""
        # Without them, steps would quietly run again, on another model. `deps` is missed only by a step that asks.
        if missing := [name for name in self.withheld if name not in given and name != "deps"]:
            raise StoreError(
                f"The run '{self.id}' had the option {' and '.join(missing)}, which was not stored, since it is an "
                "object or may hold a credential. Pass it again."
            )
        return {**self.settings, **given}


class Store:
    """Opened with `Store.open`. The runs of one process share a connection, for as long as any of them lasts."""

    _open: ClassVar[dict[Path, Store]] = {}
    _opening: ClassVar[threading.RLock] = threading.RLock()

    def __init__(self, path: Path) -> None:
        self.path = path
        self._connected: sqlite3.Connection | None = None
        self._lock = threading.RLock()
        self._users = 0

    @classmethod
    @contextmanager
    def open(cls, store: StorePath, *, create: bool = True) -> Iterator[Store]:
        path = store_path(store)
        if not create and not path.exists():
            raise StoreError(f"There is no store at {path}.")
        with cls._opening:
            opened = cls._open.setdefault(path, cls(path))
            opened._users += 1
        try:
            with opened._lock:
                opened._connection()
            yield opened
        finally:
            with cls._opening:
                opened._users -= 1
                if not opened._users:
                    cls._open.pop(path, None)
                    opened._disconnect()

    def _connection(self) -> sqlite3.Connection:
        if self._connected is None:
            if not self._users:  # for a step that was left behind
                raise StoreError(f"The store {self.path} is closed.")
            self._connected = connect(self.path)
        return self._connected

    def _disconnect(self) -> None:
        with self._lock:
            if self._connected:
                self._connected.close()
                self._connected = None

    @classmethod
    def _before_fork(cls) -> None:
        # SQLite in the child would believe that it holds the parent's locks, and lose commits when the parent leaves.
        cls._opening.acquire()
        for store in cls._open.values():
            store._lock.acquire()
            store._disconnect()

    @classmethod
    def _after_fork(cls) -> None:
        for store in cls._open.values():
            store._lock.release()
        cls._opening.release()

    @classmethod
    def _after_fork_in_child(cls) -> None:
        cls._after_fork()
        cls._open = {}

    def execute(self, statement: str, *values: Any) -> list[Any]:
        """Outside a transaction, a write is committed before this returns."""
        try:
            with self._lock:
                return self._connection().execute(statement, values).fetchall()
        except (sqlite3.Error, UnicodeDecodeError) as error:
            raise store_error(self.path, error) from error

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._lock, reporting(self.path), self._connection() as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def claim(self, run_id: str, patience: float = _GLANCE_SECONDS) -> Iterator[None]:
        """Hold a run against every other process and thread. The system lets go if this one is killed."""
        lock = FileLock(locks_folder(self.path) / digest(run_id).hex(), thread_local=False)
        with reporting(self.path):
            try:
                lock.acquire(timeout=patience, poll_interval=0.01)
            except Timeout:
                raise RunIsLive(f"The run '{run_id}' is already running, in this or another process.") from None
        try:
            yield
        finally:
            if os.name == "posix":  # while it is held: filelock sees that a file it has locked is gone, and tries anew
                with suppress(OSError):
                    Path(lock.lock_file).unlink()
            lock.release()

    def is_live(self, run_id: str) -> bool:
        """Whether a process is running it now, which tells a running run from a killed one."""
        with suppress(RunIsLive), self.claim(run_id, patience=0):
            return False
        return True

    def runs(self, where: str = "1", *values: Any) -> list[StoredRun]:
        """Newest first."""
        query = f"SELECT {_RUN_COLUMNS} FROM runs LEFT JOIN endings ON run = number WHERE {where} ORDER BY number DESC"
        return list(map(self._stored_run, self.execute(query, *values)))

    def _stored_run(self, row: Any) -> StoredRun:
        texts = Texts(self, row[0])
        fields: list[Any] = [*row[:6], *({} if text is None else texts.loads(self.unsealed(text)) for text in row[6:])]
        return StoredRun(*fields)

    def records(self, run: StoredRun, kind: str | None = None) -> Iterator[tuple[bytes, str, str]]:
        """The key, kind and packed text of each, checked."""
        query = "SELECT key, kind, value, checksum FROM records WHERE run = ? AND kind = coalesce(?, kind)"
        for key, its_kind, packed, written in self.execute(query, run.number, kind):
            if checksum(key, its_kind, packed) != written:
                raise self.damaged()
            yield key, its_kind, packed

    def usage(self, run: StoredRun) -> Usage:
        """Over all attempts. One that is live or was killed has no ending, and its stored turns tell what it spent."""
        counts, texts = run.summary.get("total_usage"), Texts(self, run.number)
        reported = Usage.from_dict(counts) if counts else Usage()
        if run.status != "running":
            return reported
        turns = (texts.loads(packed) for _, _, packed in self.records(run, "turn"))
        return sum((Usage.from_dict(t["usage"]) for t in turns if t["calls_before"] >= reported.calls), reported)

    def run(self, run_id: str) -> StoredRun:
        if found := self.runs("id = ?", run_id):
            return found[0]
        if self.execute("SELECT 1 FROM runs WHERE batch = ? LIMIT 1", run_id):
            raise StoreError(
                f"'{run_id}' is a map, whose tasks are runs of their own. Call map again with this run_id, or resume "
                "one task by the run_id of its result."
            )
        near = nearest(run_id, (row[0] for row in self.execute("SELECT id FROM runs ORDER BY number DESC LIMIT 500")))
        raise StoreError(f"There is no run '{run_id}' in {self.path}." + did_you_mean(near))

    def trace(self, run: StoredRun) -> dict[str, Any] | None:
        """What ran, as of the run's last ending. A run that was killed the first time has none."""
        for (packed,) in self.execute("SELECT trace FROM endings WHERE run = ?", run.number):
            try:
                return Texts(self, run.number).unpack_trace(zlib.decompress(packed).decode())
            except (zlib.error, TypeError) as error:
                raise self.damaged() from error
        return None

    def record_counts(self, run: StoredRun) -> list[tuple[str, int]]:
        return self.execute("SELECT step, count(*) FROM records WHERE run = ? GROUP BY step", run.number)

    def prune(self, seconds: float) -> int:
        """Delete the runs and cached replies untouched for that long, unless live or awaiting approval. Counts runs."""
        before = time.time() - seconds
        pruned = 0
        asking = "EXISTS (SELECT 1 FROM approvals WHERE run = number AND pending)"
        old = f"updated < ? AND status != 'paused' AND NOT {asking}"
        for number, run_id in self.execute(f"SELECT number, id FROM runs WHERE {old}", before):
            with suppress(RunIsLive), self.claim(run_id, patience=0), self.transaction():
                if self.execute(f"DELETE FROM runs WHERE number = ? AND {old} RETURNING 1", number, before):
                    pruned += 1
                    for table in ("records", "approvals", "endings", "texts"):
                        self.execute(f"DELETE FROM {table} WHERE run = ?", number)
        self.execute("DELETE FROM replies WHERE created < ?", before)
        return pruned

    def unsealed(self, column: Any) -> str:
        if not isinstance(column, str) or sealed(column[:-9]) != column:
            raise self.damaged()
        return column[:-9]

    def damaged(self) -> StoreError:
        return StoreError(f"The store {self.path} is damaged: a record is not as it was written.")


after_fork(Store._after_fork_in_child, before=Store._before_fork, after_in_parent=Store._after_fork)
