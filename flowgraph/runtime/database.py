"""Opens the store's SQLite file, refusing any that is not a sound store of this format. See docs/store.md."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from flowgraph.runtime.outcome import StoreError

FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"flgr")
_BUSY_SECONDS = 60
_MOST_BYTES_CHECKED = 64 * 1024 * 1024  # past this, damage is found as records are read, by their checksums

_TABLES = f"""
BEGIN IMMEDIATE;
CREATE TABLE runs (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, batch TEXT, flow TEXT NOT NULL,
    task TEXT NOT NULL, settings TEXT NOT NULL, status TEXT NOT NULL, created REAL NOT NULL, updated REAL NOT NULL
);
CREATE TABLE records (
    run INTEGER NOT NULL, key BLOB NOT NULL, step TEXT NOT NULL, kind TEXT NOT NULL, value TEXT NOT NULL,
    checksum INTEGER NOT NULL, PRIMARY KEY (run, key)
) WITHOUT ROWID;
CREATE TABLE approvals (
    run INTEGER NOT NULL, id TEXT NOT NULL, request TEXT NOT NULL, pending INTEGER NOT NULL, answer TEXT,
    PRIMARY KEY (run, id)
);
CREATE TABLE endings (run INTEGER PRIMARY KEY, summary TEXT NOT NULL, trace BLOB NOT NULL);
CREATE TABLE replies (key BLOB PRIMARY KEY, value TEXT NOT NULL, created REAL NOT NULL);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""

_checked: set[Path] = set()


def locks_folder(path: Path) -> Path:
    return path.with_name(path.name + "-locks")


def store_error(path: Path, error: Exception) -> StoreError:
    name = getattr(error, "sqlite_errorname", "")
    if name == "SQLITE_NOTADB":
        return StoreError(f"{path} is not a flowgraph store.")
    if name.startswith("SQLITE_CORRUPT"):
        return StoreError(f"The store {path} is damaged: {error}.")
    return StoreError(f"The store {path} cannot be used: {error}.")


@contextmanager
def reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise store_error(path, error) from error


def connect(path: Path) -> sqlite3.Connection:
    with reporting(path):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        locks = locks_folder(path)
        locks.mkdir(mode=0o700, exist_ok=True)
        try:
            # SQLite does not wait its turn to switch a new file to WAL, so processes take turns here.
            with FileLock(locks / "open", timeout=_BUSY_SECONDS):
                return _connect(path)
        except (StoreError, sqlite3.Error):
            with suppress(OSError):  # leave nothing beside a file that is not ours
                (locks / "open").unlink(missing_ok=True)
                locks.rmdir()
            raise


def _connect(path: Path) -> sqlite3.Connection:
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    connection = sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False)
    try:
        _check_or_create(connection, path)
        connection.execute("PRAGMA journal_mode = WAL")
        # In WAL mode this survives a killed process. A power cut can lose the last commits, but never the file.
        connection.execute("PRAGMA synchronous = NORMAL")
    except BaseException:
        connection.close()
        raise
    return connection


def _check_or_create(connection: sqlite3.Connection, path: Path) -> None:
    def pragma(name: str) -> object:
        return connection.execute(f"PRAGMA {name}").fetchone()[0]

    # SQLite takes a file of one byte for an empty database.
    if pragma("page_count") == 0 and path.stat().st_size == 0:
        connection.executescript(_TABLES)
    elif pragma("application_id") != _APPLICATION_ID:
        raise StoreError(f"{path} is not a flowgraph store.")
    elif (version := pragma("user_version")) != FORMAT_VERSION:
        raise StoreError(
            f"The store {path} has format {version}, which is newer than this flowgraph's ({FORMAT_VERSION}). "
            "Upgrade flowgraph to open it."
        )
    elif path not in _checked and path.stat().st_size < _MOST_BYTES_CHECKED and pragma("quick_check(1)") != "ok":
        raise StoreError(f"The store {path} is damaged: SQLite's integrity check fails.")
    _checked.add(path)
