"""Opens the store's SQLite file, refusing any that is not a sound store of this format. See docs/store.md."""

from __future__ import annotations

import os
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from flowgraph.common.errors import StoreError

FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"flgr")
_BUSY_SECONDS = 60
# SQLite's check reads the whole file. Past these sizes, damage is found as records are read, by their checksums.
_MOST_BYTES_CHECKED_ONCE = 64 * 1024 * 1024
_MOST_BYTES_CHECKED_ALWAYS = 1024 * 1024

_TABLES = f"""
BEGIN IMMEDIATE;
CREATE TABLE runs (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, batch TEXT, flow TEXT NOT NULL,
    task TEXT NOT NULL, settings TEXT NOT NULL, withheld TEXT NOT NULL, status TEXT NOT NULL, created REAL NOT NULL,
    updated REAL NOT NULL
);
CREATE TABLE records (
    run INTEGER NOT NULL, key BLOB NOT NULL, step TEXT NOT NULL, kind TEXT NOT NULL, value TEXT NOT NULL,
    checksum INTEGER NOT NULL, PRIMARY KEY (run, key)
) WITHOUT ROWID;
CREATE TABLE approvals (
    run INTEGER NOT NULL, id TEXT NOT NULL, request TEXT NOT NULL, pending INTEGER NOT NULL, answer TEXT,
    PRIMARY KEY (run, id)
);
CREATE TABLE endings (run INTEGER PRIMARY KEY, summary TEXT NOT NULL, trace BLOB NOT NULL, used TEXT NOT NULL);
CREATE TABLE texts (run INTEGER NOT NULL, digest TEXT NOT NULL, text TEXT NOT NULL, PRIMARY KEY (run, digest));
CREATE TABLE replies (key BLOB PRIMARY KEY, value TEXT NOT NULL, checksum INTEGER NOT NULL, created REAL NOT NULL);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""

_checked: set[Path] = set()


def checksum(key: bytes, kind: str, text: str) -> int:
    return zlib.crc32(f"{key!r} {kind} {text}".encode())


def locks_folder(path: Path) -> Path:
    return path.with_name(path.name + "-locks")


def store_error(path: Path, error: Exception) -> StoreError:
    name = getattr(error, "sqlite_errorname", "")
    if name == "SQLITE_NOTADB":
        return StoreError(f"{path} is not a flowgraph store.")
    if name.startswith("SQLITE_CORRUPT"):
        return StoreError(f"The store {path} is damaged: {error}.")
    if isinstance(error, UnicodeDecodeError) or str(error).startswith(("Could not decode", "no such")):
        return StoreError(f"The store {path} is damaged: a table or a record is not as it was written.")
    if name in ("SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE", "SQLITE_IOERR_SHMOPEN"):
        return StoreError(f"The store {path} cannot be written: {error}. Is the disk full?")
    return StoreError(f"The store {path} cannot be used: {error}.")


@contextmanager
def reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError, UnicodeDecodeError) as error:
        raise store_error(path, error) from error


def connect(path: Path) -> sqlite3.Connection:
    """The process must have no other connection to the file, since closing a file drops all its locks on it."""
    with reporting(path):
        _check_header(path)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        locks = locks_folder(path)
        locks.mkdir(mode=0o700, exist_ok=True)
        # SQLite does not wait its turn to switch a new file to WAL, so processes take turns here.
        with FileLock(locks / "open", timeout=_BUSY_SECONDS):
            return _connect(path)


def _check_header(path: Path) -> None:
    """Before SQLite sees the file, because it would roll back or merge another program's unfinished work."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        header = file.read(100)
        if header and (header[:16], int.from_bytes(header[68:72])) != (b"SQLite format 3\0", _APPLICATION_ID):
            raise StoreError(f"{path} is not a flowgraph store.")
        if not os.access(path, os.W_OK):
            raise StoreError(f"The store {path} cannot be used: it is read-only.")


def _connect(path: Path) -> sqlite3.Connection:
    def opened(mode: str) -> sqlite3.Connection:
        address = f"{path.as_uri()}?mode={mode}"
        return sqlite3.connect(address, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True)

    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    # A connection that may write merges the log into the file as it closes, even if the file was refused.
    if has_log := path.stat().st_size > 0 and path.with_name(path.name + "-wal").exists():
        with closing(opened("ro")) as reader:
            _check(reader, path)
    connection = opened("rw")
    try:
        if _pragma(connection, "page_count") == 0:
            connection.executescript(_TABLES)
        elif not has_log:
            _check(connection, path)
        connection.execute("PRAGMA journal_mode = WAL")
        # In WAL mode this survives a killed process. A power cut can lose the last commits, but never the file.
        connection.execute("PRAGMA synchronous = NORMAL")
    except BaseException:
        connection.close()
        raise
    return connection


def _pragma(connection: sqlite3.Connection, name: str) -> object:
    return connection.execute(f"PRAGMA {name}").fetchone()[0]


def _check(connection: sqlite3.Connection, path: Path) -> None:
    if (version := _pragma(connection, "user_version")) != FORMAT_VERSION:
        raise StoreError(
            f"The store {path} has format {version}, which is newer than this flowgraph's ({FORMAT_VERSION}). "
            "Upgrade flowgraph to open it."
        )
    most = _MOST_BYTES_CHECKED_ALWAYS if path in _checked else _MOST_BYTES_CHECKED_ONCE
    if path.stat().st_size < most and _pragma(connection, "quick_check(1)") != "ok":
        raise StoreError(f"The store {path} is damaged: SQLite's integrity check fails.")
    _checked.add(path)
