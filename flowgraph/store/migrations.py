"""Brings a SQLite store of an earlier format up to the present one.

A migration is one transaction, so a process that is killed in the middle leaves the store as it was.
"""

import json
import sqlite3
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from flowgraph.common.errors import StoreError
from flowgraph.runtime.usage import Usage
from flowgraph.store import file_leases
from flowgraph.store.schema import FORMAT_VERSION, create_tables
from flowgraph.store.texts import references_in, sealed

# A row that is damaged is copied as it is. Its checksum refuses it when its run is read, and the other runs still open.
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, zlib.error)


def migrate(connection: sqlite3.Connection, path: Path) -> None:
    if connection.execute("PRAGMA user_version").fetchone()[0] == FORMAT_VERSION:
        return
    locks = (file.name for file in file_leases.locks_folder(path).iterdir() if file.name != "open")
    if any(file_leases.is_live(path, name) for name in locks):
        raise StoreError(
            f"The store {path} must be upgraded to format {FORMAT_VERSION}, but an earlier flowgraph is still running "
            "a run in it. Try again when that has ended."
        )
    connection.execute("PRAGMA synchronous = FULL")
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        _from_format_1(connection)


def _from_format_1(connection: sqlite3.Connection) -> None:
    """A record's key is a digest, from which its place cannot be read. So records wait in `old_records` until a call
    with the run's flow finds them, which `flowgraph.format_1` does.
    """
    tables = ("runs", "records", "approvals", "endings", "texts", "replies")
    for table in tables:
        connection.execute(f"ALTER TABLE {table} RENAME TO {table}_1")
    create_tables(connection)
    connection.create_function("parts_of", 1, lambda text: json.dumps(references_in(str(text))))
    connection.execute("INSERT OR IGNORE INTO texts SELECT digest, parts_of(text), text FROM texts_1")
    connection.execute("INSERT INTO uses SELECT run, digest FROM texts_1")
    connection.execute("INSERT INTO old_records SELECT * FROM records_1")
    connection.execute("INSERT INTO old_replies SELECT * FROM replies_1")
    connection.execute(
        "INSERT INTO requests SELECT run, id, request, NULL, pending, answer FROM approvals_1 ORDER BY rowid"
    )
    batches: dict[str, tuple[float, dict[str, Any], str]] = {}
    runs = connection.execute(
        """SELECT number, id, batch, status, created, updated, flow, task, settings, withheld, summary, trace
        FROM runs_1 LEFT JOIN endings_1 ON run = number ORDER BY updated DESC"""
    )
    for row in runs:
        _copy_run(connection, batches, *row)
    for name, (updated, origin, _) in batches.items():
        size = (origin.get("batch") or {}).get("size")
        settings = sealed(json.dumps({"origin": origin or None, "key": None, "listed": False}))
        connection.execute("INSERT INTO batches VALUES (?, NULL, 1, ?, 1, 1, ?, ?)", (name, updated, size, settings))
    for table in tables:
        connection.execute(f"DROP TABLE {table}_1")


def _copy_run(connection: sqlite3.Connection, batches: dict[str, Any], *row: Any) -> None:
    number, run_id, batch, status, created, updated, flow, task, settings, withheld, summary, trace = row

    @cache
    def text_of(digest: str) -> str:
        return unpacked(connection.execute("SELECT text FROM texts WHERE digest = ?", (digest,)).fetchone()[0])

    def unpacked(packed: str) -> str:
        first, *rest = packed.split("§")
        return first + "".join(text_of(piece[:32]) + piece[32:] for piece in rest)

    origin: dict[str, Any] = {}
    usage = Usage()
    with suppress(*_DAMAGE):
        if not (isinstance(withheld, str) and sealed(withheld[:-9]) == withheld):
            settings = withheld  # the two columns become one, which is damaged if either is
        elif sealed(settings[:-9]) == settings:
            fields = json.loads(settings[:-9]) | {"withheld": json.loads(withheld[:-9])}
            settings, origin = sealed(json.dumps(fields)), fields["origin"] or {}
    with suppress(*_DAMAGE):
        usage = Usage.from_dict(json.loads(unpacked(summary[:-9]))["total_usage"]) if summary else usage
        if status == "running":  # it was killed, and its turns tell what it spent since its last ending
            packed = connection.execute("SELECT value FROM records_1 WHERE run = ? AND kind = 'turn'", (number,))
            turns = [json.loads(unpacked(value)) for (value,) in packed.fetchall()]
            usage = sum((Usage.from_dict(t["usage"]) for t in turns if t["calls_before"] >= usage.calls), usage)
    edition = None
    if batch is not None:
        # The runs come newest first, and the newest says which rows the batch's task file had last.
        own = (origin.get("batch") or {}).get("edition")
        edition = int(batches.setdefault(batch, (updated, origin, own))[2] == own)
    still_asks = connection.execute("SELECT max(pending) FROM requests WHERE run = ?", (number,)).fetchone()[0]
    has_new_answers = status == "paused" and still_asks == 0
    counts = [getattr(usage, name) for name in Usage.__slots__]
    connection.execute(
        "INSERT INTO runs VALUES (?, ?, ?, ?, ?, ?, NULL, ?, 1, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        (
            *(number, run_id, batch, None if batch is None else number, edition, status, has_new_answers),
            *(created, updated, *counts, flow, task, settings, summary),
        ),
    )
    if trace is not None:
        with suppress(*_DAMAGE):
            entry = {"type": "format_1_trace", "packed": {"parts": zlib.decompress(trace).decode()}}
            trace = zlib.compress(json.dumps([entry]).encode(), 1)
        connection.execute("INSERT INTO events VALUES (?, 0, 0, 0, ?)", (number, trace))
