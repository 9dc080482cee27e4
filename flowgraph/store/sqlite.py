"""A store in one SQLite file."""

import json
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from flowgraph.common.errors import StoreError
from flowgraph.runtime.usage import Usage
from flowgraph.store import file_leases, rows
from flowgraph.store.interface import RunIsLive, Store, WouldWait
from flowgraph.store.rows import Change, EventChunk, OldRecord, Record, StoredBatch, StoredRequest, StoredRun
from flowgraph.store.schema import FORMAT_VERSION, keyed_checksum, record_checksum
from flowgraph.store.sqlite_file import BUSY_SECONDS, connect, reporting, store_error

T = TypeVar("T")

_PAGE = 500
# SQLite merges its log into the file, which waits for the disk, only in a commit that may wait. One in so many does.
_MOST_COMMITS_AT_ONCE = 400
_MOST_CHANGES_AT_ONCE = 50
_LONGEST_TEXT_AT_ONCE = 64 * 1024

_USAGE = "calls, input_tokens, output_tokens, cached_tokens, reasoning_tokens, cost"
_RUN = f"number, id, batch, status, owner, answered, format, updated, flow, task, settings, summary, {_USAGE}"
_STATEMENTS: dict[type, str] = {
    rows.AddRun: f"""
        INSERT INTO runs (id, batch, position, edition, status, created, updated, flow, task, settings, format)
        VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?6, ?7, ?8, ?9, {FORMAT_VERSION})
        ON CONFLICT (id) DO UPDATE SET position = coalesce(?3, position), edition = coalesce(?4, edition)""",
    rows.BeginRun: """
        UPDATE runs SET status = 'running', answered = 0, updated = ?2, flow = ?3, task = ?4, settings = ?5
        WHERE number = ?1""",
    rows.SetUsage: f"UPDATE runs SET ({_USAGE}) = (?2, ?3, ?4, ?5, ?6, ?7) WHERE number = ?1",
    rows.EndRun: "UPDATE runs SET updated = ?2, status = ?3, summary = coalesce(?4, summary) WHERE number = ?1",
    rows.ReleaseRun: "UPDATE runs SET owner = NULL WHERE number = ? AND owner = ?",
    rows.PutRecord: f"INSERT OR REPLACE INTO records VALUES (?, {'?, ' * len(Record._fields)}?)",
    rows.DropRecord: "DELETE FROM records WHERE run = ? AND place = ?",
    rows.DropOldRecord: "DELETE FROM old_records WHERE run = ? AND key = ?",
    rows.PutRequest: "INSERT OR REPLACE INTO requests VALUES (?, ?, ?, ?, 1, NULL)",
    rows.PutAnswer: "UPDATE requests SET answer = ?3, pending = 0 WHERE run = ?1 AND id = ?2",
    rows.MarkAnswered: "UPDATE runs SET answered = 1, updated = ?2 WHERE number = ?1",
    rows.WithdrawRequests: (
        "UPDATE requests SET pending = 0 WHERE run = ? AND id NOT IN (SELECT value FROM json_each(?))"
    ),
    rows.PutText: "INSERT OR IGNORE INTO texts VALUES (?1, ?3, ?2)",
    rows.UseText: "INSERT OR IGNORE INTO uses SELECT number, ?2 FROM runs WHERE id = ?1",
    rows.PutEvents: "INSERT INTO events VALUES (?, ?, ?, ?, ?)",
    rows.PutBatch: f"""
        INSERT INTO batches VALUES (?1, NULL, {FORMAT_VERSION}, ?2, ?3, ?4, ?5, ?6)
        ON CONFLICT (id) DO UPDATE SET updated = ?2, edition = ?3, settled = ?4, size = ?5, settings = ?6""",
    rows.TouchBatch: "UPDATE batches SET updated = ?2 WHERE id = ?1",
    rows.ReleaseBatch: "UPDATE batches SET owner = NULL WHERE id = ? AND owner = ?",
    rows.PutReply: "INSERT OR REPLACE INTO replies VALUES (?, ?, ?, ?)",
}
_STILL_WANTED = (
    "updated >= ?2 OR status = 'paused' OR answered OR EXISTS (SELECT 1 FROM requests WHERE run = number AND pending)"
)
_SWEEP_TEXTS = """
    WITH RECURSIVE used (digest) AS (
        SELECT digest FROM uses UNION SELECT part.value FROM used JOIN texts USING (digest), json_each(parts) AS part
    )
    DELETE FROM texts WHERE digest NOT IN used"""


class SQLiteStore(Store):
    """The runs of one process share a connection, for as long as any of them uses the store."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self.path = path
        self.users = 0
        self._connected: sqlite3.Connection | None = None
        self._may_wait = True
        self._mode: tuple[bool, bool] | None = None
        self._commits_at_once = 0

    def connect(self) -> None:
        self.has_old_replies = bool(self._select("SELECT 1 FROM old_replies LIMIT 1"))

    def disconnect(self) -> None:
        with self.lock:
            if self._connected:
                self._write_queued()
                self._connected.close()
                self._connected = self._mode = None

    def _connection(self, flush: bool = False) -> sqlite3.Connection:
        if (connection := self._connected) is None:
            if not self.users:  # for a step that was left behind
                raise StoreError(f"The store {self.path} is closed.")
            connection = self._connected = connect(self.path)
        if self._mode != (self._may_wait, flush) and not connection.in_transaction:
            self._mode = (self._may_wait, flush)
            connection.execute(f"PRAGMA busy_timeout = {BUSY_SECONDS * 1000 * self._may_wait}")
            connection.execute(f"PRAGMA wal_autocheckpoint = {1000 * self._may_wait}")
            # With a log, NORMAL survives a killed process, and FULL a power cut too.
            connection.execute(f"PRAGMA synchronous = {'FULL' if flush else 'NORMAL'}")
        return connection

    def at_once(self, action: Callable[..., T], *args: Any) -> T:
        if not (self._connected and self.lock.acquire(blocking=False)):
            raise WouldWait
        self._may_wait = False
        try:
            return action(*args)
        finally:
            self._may_wait = True
            self.lock.release()

    def _failure(self, error: Exception) -> Exception:
        is_busy = getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")
        return WouldWait() if is_busy and not self._may_wait else store_error(self.path, error)

    def _select(self, statement: str, *values: Any) -> list[Any]:
        with self.lock:
            try:
                return self._connection().execute(statement, values).fetchall()
            except (sqlite3.Error, UnicodeDecodeError) as error:
                raise self._failure(error) from error

    @contextmanager
    def _transaction(self, flush: bool = False) -> Iterator[sqlite3.Connection]:
        with self.lock:
            try:
                with self._connection(flush) as connection:
                    connection.execute("BEGIN IMMEDIATE")
                    yield connection
            except (sqlite3.Error, UnicodeDecodeError) as error:
                raise self._failure(error) from error

    def write(self, changes: Sequence[Change], flush: bool = False) -> None:
        with self.lock:
            if self._may_wait:
                self._commits_at_once = 0
            elif self._commits_at_once > _MOST_COMMITS_AT_ONCE:
                raise WouldWait
            self._commits_at_once += 1
            if len(changes) > 1:
                with self._transaction(flush) as connection:
                    return self._apply(connection, changes)
            try:  # a lone statement is its own transaction, which saves two
                self._apply(self._connection(flush), changes)
            except sqlite3.Error as error:
                raise self._failure(error) from error

    def _apply(self, connection: sqlite3.Connection, changes: Sequence[Change]) -> None:
        if not self._may_wait and len(changes) > _MOST_CHANGES_AT_ONCE:
            raise WouldWait
        for change in changes:
            values: tuple[Any, ...] = change
            if type(change) is rows.PutRecord:
                values = (change.run, *change.record, record_checksum(change.record))
            elif type(change) is rows.PutReply:
                values = (change.key, change.value, keyed_checksum(change.key, "turn", change.value), change.time)
            elif type(change) is rows.PutText and not self._may_wait and len(change.text) > _LONGEST_TEXT_AT_ONCE:
                raise WouldWait
            connection.execute(_STATEMENTS[type(change)], values)

    @contextmanager
    def lease(self) -> Iterator[str]:
        with ExitStack() as stack:
            with reporting(self.path):
                name = stack.enter_context(file_leases.lease(self.path))
            yield name

    def is_live(self, lease: str | None) -> bool:
        if lease and not self._may_wait:
            raise WouldWait
        with reporting(self.path):
            return bool(lease and file_leases.is_live(self.path, lease))

    def claim(self, run_id: str, lease: str, if_new: Sequence[Change]) -> tuple[int, StoredRun | None]:
        with self._transaction() as connection:
            if (found := self.run(run_id)) is None:
                self._apply(connection, if_new)
            elif self.is_live(found.owner):
                raise RunIsLive(run_id)
            for (number,) in self._select("UPDATE runs SET owner = ? WHERE id = ? RETURNING number", lease, run_id):
                return number, found
            raise StoreError(f"There is no run '{run_id}' in {self.name}.")

    def claim_batch(self, batch_id: str, lease: str, if_new: Sequence[Change]) -> StoredBatch | None:
        with self._transaction() as connection:
            if (found := self.batch(batch_id)) is None:
                self._apply(connection, if_new)
            elif self.is_live(found.owner):
                raise RunIsLive(batch_id)
            connection.execute("UPDATE batches SET owner = ? WHERE id = ?", (lease, batch_id))
            return found

    def run(self, run_id: str) -> StoredRun | None:
        return next(map(_stored_run, self._select(f"SELECT {_RUN} FROM runs WHERE id = ?", run_id)), None)

    def batch(self, batch_id: str) -> StoredBatch | None:
        return next((StoredBatch(*row) for row in self._select("SELECT * FROM batches WHERE id = ?", batch_id)), None)

    def runs_of(self, batch: StoredBatch, but: Collection[str] = ()) -> Iterator[StoredRun]:
        query = f"""
            SELECT position, {_RUN} FROM runs WHERE batch = ? AND edition >= ? AND (position, number) > (?, ?)
            AND status NOT IN (SELECT value FROM json_each(?)) ORDER BY position, number LIMIT {_PAGE}"""
        after = (-1, -1)
        while page := self._select(query, batch.id, batch.settled, *after, json.dumps(list(but))):
            yield from (_stored_run(row[1:]) for row in page)
            after = page[-1][:2]

    def tally(self, batch: StoredBatch) -> tuple[Counter[tuple[str, str | None]], Usage]:
        sums = ", ".join(f"sum({column})" for column in _USAGE.split(", ")[:-1])
        query = f"""
            SELECT status, owner, sum(edition >= ?), {sums}, iif(count(cost) = count(*), sum(cost), NULL)
            FROM runs WHERE batch = ? GROUP BY status, owner"""
        groups = self._select(query, batch.settled, batch.id)
        counts = Counter({(status, owner): count for status, owner, count, *_ in groups if count})
        return counts, sum((Usage(*group[3:]) for group in groups), Usage())

    def newest(self, most: int) -> list[str]:
        single = "SELECT id, updated FROM runs WHERE batch IS NULL ORDER BY updated DESC LIMIT ?1"
        query = f"SELECT * FROM ({single}) UNION ALL SELECT id, updated FROM batches ORDER BY updated DESC LIMIT ?1"
        return [name for name, _ in self._select(query, most)]

    def records(self, run: StoredRun) -> list[Record]:
        found = self._select("SELECT * FROM records WHERE run = ?", run.number)
        if any(record_checksum(row[1:-1]) != row[-1] for row in found):
            raise self.damaged()
        return [Record._make(row[1:-1]) for row in found]

    def old_records(self, run: StoredRun) -> list[OldRecord]:
        found = self._select("SELECT key, step, kind, value, checksum FROM old_records WHERE run = ?", run.number)
        if any(keyed_checksum(key, kind, value) != checksum for key, _, kind, value, checksum in found):
            raise self.damaged()
        return [OldRecord._make(row[:-1]) for row in found]

    def record_counts(self, run: StoredRun) -> list[tuple[str, int]]:
        steps = (
            "SELECT step FROM records WHERE run = ?1 AND kind != 'answer' AND NOT instr(place, '!') "
            "UNION ALL SELECT step FROM old_records WHERE run = ?1"
        )
        return self._select(f"SELECT step, count(*) FROM ({steps}) GROUP BY step", run.number)

    def requests(self, of: StoredRun | StoredBatch) -> list[StoredRequest]:
        query = "SELECT run, runs.id, requests.id, request, record, pending, answer FROM requests CROSS JOIN runs"
        which = (
            ("run = ?", of.number) if isinstance(of, StoredRun) else ("batch = ? AND edition >= ?", of.id, of.settled)
        )
        found = self._select(f"{query} ON run = number WHERE {which[0]} ORDER BY position, requests.rowid", *which[1:])
        return list(map(StoredRequest._make, found))

    def last_events(self, run: StoredRun) -> EventChunk | None:
        found = self._select("SELECT * FROM events WHERE run = ? ORDER BY number DESC LIMIT 1", run.number)
        return EventChunk._make(found[0][1:]) if found else None

    def events(self, run: StoredRun, start: int) -> Iterator[EventChunk]:
        query = "SELECT * FROM events WHERE run = ? AND number >= ? ORDER BY number LIMIT 20"
        while page := self._select(query, run.number, start):
            yield from (EventChunk._make(row[1:]) for row in page)
            start = page[-1][1] + 1

    def text(self, digest: str) -> str | None:
        return next((text for (text,) in self._select("SELECT text FROM texts WHERE digest = ?", digest)), None)

    def reply(self, key: bytes, old: bool = False) -> str | None:
        table = "old_replies" if old else "replies"
        for text, checksum in self._select(f"SELECT value, checksum FROM {table} WHERE key = ?", key):
            if keyed_checksum(key, "turn", text) != checksum:
                raise self.damaged()
            return str(text)
        return None

    def prune(self, seconds: float) -> int:
        before = time.time() - seconds
        single = self._select("SELECT id FROM runs WHERE batch IS NULL AND updated < ?", before)
        batches = self._select("SELECT id FROM batches WHERE updated < ?", before)
        pruned = sum(self._prune("id", name, before) for (name,) in single)
        pruned += sum(self._prune("batch", name, before) for (name,) in batches)
        with self._transaction() as connection:
            connection.execute(_SWEEP_TEXTS)
            for table in ("replies", "old_replies"):
                connection.execute(f"DELETE FROM {table} WHERE created < ?", (before,))
        return pruned

    def _prune(self, column: str, name: str, before: float) -> int:
        """Delete all the runs that have `name` in that column, or none of them."""
        runs = f"FROM runs WHERE {column} = ?1"
        with self._transaction() as connection:
            owners = self._select(f"SELECT owner {runs} UNION SELECT owner FROM batches WHERE id = ?1", name)
            if self._select(f"SELECT 1 {runs} AND ({_STILL_WANTED}) LIMIT 1", name, before):
                return 0
            if any(self.is_live(owner) for (owner,) in owners):
                return 0
            for table in ("records", "old_records", "requests", "events", "uses"):
                connection.execute(f"DELETE FROM {table} WHERE run IN (SELECT number {runs})", (name,))
            if column == "batch":
                connection.execute("DELETE FROM batches WHERE id = ?", (name,))
            return connection.execute(f"DELETE {runs}", (name,)).rowcount


def _stored_run(row: Sequence[Any]) -> StoredRun:
    fields: list[Any] = [*row[:-6], Usage(*row[-6:])]
    return StoredRun(*fields)
