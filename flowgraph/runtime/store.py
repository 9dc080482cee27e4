"""The store: the runs in one SQLite file, and the cache of replies."""

from __future__ import annotations

import json
import os
import sqlite3
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import platformdirs
from filelock import FileLock, Timeout

from flowgraph.runtime.database import connect, locks_folder, reporting, store_error
from flowgraph.runtime.options import StorePath
from flowgraph.runtime.outcome import StoreError
from flowgraph.runtime.values import digest
from flowgraph.syntax import nearest

_RUN_COLUMNS = "number, id, batch, status, created, updated, flow, task, settings, summary"


def store_path(store: StorePath) -> Path:
    """`True` is the default store, under `FLOWGRAPH_HOME` or the user's state folder."""
    if store is None or isinstance(store, bool):
        store = Path(os.environ.get("FLOWGRAPH_HOME") or platformdirs.user_state_path("flowgraph")) / "runs.db"
    return Path(store).expanduser().resolve()


@dataclass(frozen=True, slots=True)
class StoredRun:
    """`summary` is `Result.to_dict()` as of the run's last ending, and empty if it has had none."""

    number: int
    id: str
    batch: str | None
    status: str
    created: float
    updated: float
    flow: str
    task: Any
    settings: dict[str, Any]
    summary: dict[str, Any]


class Store:
    """Opened with `Store.open`. The runs of one process share a connection, for as long as any of them lasts."""

    _open: ClassVar[dict[tuple[int, Path], Store]] = {}
    _opening: ClassVar[dict[int, threading.Lock]] = {}

    def __init__(self, path: Path) -> None:
        self.path = path
        self._connection = connect(path)
        self._lock = threading.RLock()
        self._users = 0

    @classmethod
    @contextmanager
    def open(cls, store: StorePath, *, create: bool = True) -> Iterator[Store]:
        path = store_path(store)
        if not create and not path.exists():
            raise StoreError(f"There is no store at {path}.")
        key = (os.getpid(), path)  # neither a connection nor a held lock may cross a fork
        opening = cls._opening.setdefault(key[0], threading.Lock())
        with opening:
            opened = cls._open[key] = cls._open.get(key) or cls(path)
            opened._users += 1
        try:
            yield opened
        finally:
            with opening:
                opened._users -= 1
                if not opened._users:
                    del cls._open[key]
                    opened._connection.close()

    def execute(self, statement: str, *values: Any) -> list[Any]:
        """Outside a transaction, a write is committed before this returns."""
        try:
            with self._lock:
                return self._connection.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            raise store_error(self.path, error) from error

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._lock, reporting(self.path), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def claim(self, run_id: str) -> Iterator[None]:
        """Hold a run against every other process and thread. The system lets go if this one is killed."""
        lock = FileLock(locks_folder(self.path) / digest(run_id).hex(), thread_local=False)
        with reporting(self.path):
            try:
                lock.acquire(blocking=False)
            except Timeout:
                raise StoreError(f"The run '{run_id}' is already running, in this or another process.") from None
        try:
            yield
        finally:
            if os.name == "posix":  # while it is held: filelock sees that a file it has locked is gone, and tries anew
                Path(lock.lock_file).unlink(missing_ok=True)
            lock.release()

    def is_live(self, run_id: str) -> bool:
        """Whether a process is running it now, which tells a running run from a killed one."""
        try:
            with self.claim(run_id):
                return False
        except StoreError:
            return True

    def runs(self, where: str = "1", *values: Any) -> list[StoredRun]:
        """Newest first."""
        query = f"SELECT {_RUN_COLUMNS} FROM runs LEFT JOIN endings ON run = number WHERE {where} ORDER BY number DESC"
        return [StoredRun(*row[:6], *(self.loads(t or "{}") for t in row[6:])) for row in self.execute(query, *values)]

    def run(self, run_id: str) -> StoredRun:
        if found := self.runs("id = ?", run_id):
            return found[0]
        near = nearest(run_id, (row[0] for row in self.execute("SELECT id FROM runs ORDER BY number DESC LIMIT 500")))
        raise StoreError(f"There is no run '{run_id}' in {self.path}." + (f" Did you mean '{near}'?" if near else ""))

    def trace(self, run: StoredRun) -> dict[str, Any] | None:
        """What ran, as of the run's last ending. A run that was killed the first time has none."""
        for (packed,) in self.execute("SELECT trace FROM endings WHERE run = ?", run.number):
            try:
                trace: dict[str, Any] = self.loads(zlib.decompress(packed))
            except zlib.error as error:
                raise self.damaged() from error
            return trace
        return None

    def prune(self, seconds: float) -> int:
        """Delete the runs and cached replies untouched for that long, but no live or paused run. Counts the runs."""
        before = time.time() - seconds
        pruned = 0
        old = "updated < ? AND status != 'paused'"
        for number, run_id in self.execute(f"SELECT number, id FROM runs WHERE {old}", before):
            if not self.is_live(run_id):
                with self.transaction():
                    if self.execute(f"DELETE FROM runs WHERE number = ? AND {old} RETURNING 1", number, before):
                        pruned += 1
                        for table in ("records", "approvals", "endings"):
                            self.execute(f"DELETE FROM {table} WHERE run = ?", number)
        self.execute("DELETE FROM replies WHERE created < ?", before)
        return pruned

    def cached_reply(self, key: bytes) -> Any:
        return next((self.loads(row[0]) for row in self.execute("SELECT value FROM replies WHERE key = ?", key)), None)

    def cache_reply(self, key: bytes, reply: Any) -> None:
        self.execute("INSERT OR REPLACE INTO replies VALUES (?, ?, ?)", key, json.dumps(reply), time.time())

    def loads(self, text: str | bytes) -> Any:
        try:
            return json.loads(text)
        except ValueError as error:
            raise self.damaged() from error

    def damaged(self) -> StoreError:
        return StoreError(f"The store {self.path} is damaged: a record is not as it was written.")
