"""Opens a store's SQLite file, refusing any that is not a sound store, and brings it up to the present format."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from flowgraph.common.errors import StoreError
from flowgraph.store.file_leases import locks_folder
from flowgraph.store.migrations import migrate
from flowgraph.store.schema import APPLICATION_ID, FORMAT_VERSION, create_tables

BUSY_SECONDS = 60
# SQLite's check reads the whole file. Past these sizes, damage is found as records are read, by their checksums.
_MOST_BYTES_CHECKED_ONCE = 64 * 1024 * 1024
_MOST_BYTES_CHECKED_ALWAYS = 1024 * 1024

_checked: set[Path] = set()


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
        with FileLock(locks / "open", timeout=BUSY_SECONDS):
            return _connect(path)


def _check_header(path: Path) -> None:
    """Before SQLite sees the file, because it would roll back or merge another program's unfinished work."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        header = file.read(100)
        if header and (header[:16], int.from_bytes(header[68:72])) != (b"SQLite format 3\0", APPLICATION_ID):
            raise StoreError(f"{path} is not a flowgraph store.")
        if not os.access(path, os.W_OK):
            raise StoreError(f"The store {path} cannot be used: it is read-only.")


def _connect(path: Path) -> sqlite3.Connection:
    def opened(mode: str) -> sqlite3.Connection:
        address = f"{path.as_uri()}?mode={mode}"
        return sqlite3.connect(address, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True)

    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    # A connection that may write merges the log into the file as it closes, even if the file was refused.
    if has_log := path.stat().st_size > 0 and path.with_name(path.name + "-wal").exists():
        with closing(opened("ro")) as reader:
            _check(reader, path)
    connection = opened("rw")
    try:
        if _pragma(connection, "page_count") == 0:
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                create_tables(connection)
        elif not has_log:
            _check(connection, path)
        connection.execute("PRAGMA journal_mode = WAL")
        migrate(connection, path)
    except BaseException:
        connection.close()
        raise
    return connection


def _pragma(connection: sqlite3.Connection, name: str) -> object:
    return connection.execute(f"PRAGMA {name}").fetchone()[0]


def _check(connection: sqlite3.Connection, path: Path) -> None:
    if (version := _pragma(connection, "user_version")) not in range(1, FORMAT_VERSION + 1):
        raise StoreError(
            f"The store {path} has format {version}, which is newer than this flowgraph's ({FORMAT_VERSION}). "
            "Upgrade flowgraph to open it."
        )
    most = _MOST_BYTES_CHECKED_ALWAYS if path in _checked else _MOST_BYTES_CHECKED_ONCE
    if path.stat().st_size < most and _pragma(connection, "quick_check(1)") != "ok":
        raise StoreError(f"The store {path} is damaged: SQLite's integrity check fails.")
    _checked.add(path)
