"""The tables of the present format, as docs/store.md describes them, and the checksums of their rows."""

import sqlite3
import zlib
from typing import Any

FORMAT_VERSION = 2
APPLICATION_ID = int.from_bytes(b"flgr")

_TABLES = f"""
CREATE TABLE runs (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, batch TEXT, position INTEGER, edition INTEGER,
    status TEXT NOT NULL, owner TEXT, answered INTEGER NOT NULL DEFAULT 0, format INTEGER NOT NULL,
    created REAL NOT NULL, updated REAL NOT NULL, calls INTEGER NOT NULL DEFAULT 0,
    input_tokens INTEGER NOT NULL DEFAULT 0, output_tokens INTEGER NOT NULL DEFAULT 0,
    cached_tokens INTEGER NOT NULL DEFAULT 0, reasoning_tokens INTEGER NOT NULL DEFAULT 0, cost REAL DEFAULT 0,
    flow TEXT NOT NULL, task TEXT NOT NULL, settings TEXT NOT NULL, summary TEXT
);
CREATE INDEX runs_of_batches ON runs (batch, position) WHERE batch IS NOT NULL;
CREATE INDEX single_runs ON runs (updated) WHERE batch IS NULL;
CREATE TABLE batches (
    id TEXT PRIMARY KEY, owner TEXT, format INTEGER NOT NULL, updated REAL NOT NULL, edition INTEGER NOT NULL,
    settled INTEGER NOT NULL, size INTEGER, settings TEXT NOT NULL
);
CREATE TABLE records (
    run INTEGER NOT NULL, place TEXT NOT NULL, step TEXT NOT NULL, kind TEXT NOT NULL, value TEXT NOT NULL,
    definition TEXT NOT NULL, given TEXT NOT NULL, nesting TEXT NOT NULL, effect INTEGER NOT NULL,
    version TEXT NOT NULL, constants TEXT NOT NULL, serial INTEGER NOT NULL, generation INTEGER NOT NULL,
    standing TEXT NOT NULL, checksum INTEGER NOT NULL, PRIMARY KEY (run, place)
) WITHOUT ROWID;
CREATE TABLE old_records (
    run INTEGER NOT NULL, key BLOB NOT NULL, step TEXT NOT NULL, kind TEXT NOT NULL, value TEXT NOT NULL,
    checksum INTEGER NOT NULL, PRIMARY KEY (run, key)
) WITHOUT ROWID;
CREATE TABLE requests (
    run INTEGER NOT NULL, id TEXT NOT NULL, request TEXT NOT NULL, record TEXT, pending INTEGER NOT NULL, answer TEXT,
    PRIMARY KEY (run, id)
);
CREATE TABLE events (
    run INTEGER NOT NULL, number INTEGER NOT NULL, first_of_call INTEGER NOT NULL, seq INTEGER NOT NULL,
    data BLOB NOT NULL, PRIMARY KEY (run, number)
);
CREATE TABLE texts (digest TEXT PRIMARY KEY, parts TEXT NOT NULL, text TEXT NOT NULL);
CREATE TABLE uses (run INTEGER NOT NULL, digest TEXT NOT NULL, PRIMARY KEY (run, digest)) WITHOUT ROWID;
CREATE TABLE old_replies (key BLOB PRIMARY KEY, value TEXT NOT NULL, checksum INTEGER NOT NULL, created REAL NOT NULL);
CREATE TABLE replies (key BLOB PRIMARY KEY, value TEXT NOT NULL, checksum INTEGER NOT NULL, created REAL NOT NULL);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION}
"""


def create_tables(connection: sqlite3.Connection) -> None:
    # One by one, since `executescript` would commit the caller's transaction first.
    for statement in _TABLES.split(";"):
        connection.execute(statement)


def record_checksum(record: tuple[Any, ...]) -> int:
    return zlib.crc32((("%s\0" * len(record)) % record).encode())


def keyed_checksum(key: bytes, kind: str, text: str) -> int:
    """For cached replies, and for the records of format 1."""
    return zlib.crc32(f"{key!r} {kind} {text}".encode())
