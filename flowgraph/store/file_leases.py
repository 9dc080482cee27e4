"""Leases as locked files beside a SQLite store. The system unlocks a file when its process dies."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

_GLANCE_SECONDS = 0.01
_TAKING_SECONDS = 0.25


def locks_folder(store: Path) -> Path:
    return store.with_name(store.name + "-locks")


@contextmanager
def _holding(file: Path, patience: float) -> Iterator[None]:
    lock = FileLock(file, thread_local=False)
    lock.acquire(timeout=patience, poll_interval=0.01)
    try:
        yield
    finally:
        if os.name == "posix":  # while it is held: filelock sees that a file it has locked is gone, and tries anew
            with suppress(OSError):
                file.unlink()
        lock.release()


@contextmanager
def lease(store: Path) -> Iterator[str]:
    name = secrets.token_hex(8)
    with _holding(locks_folder(store) / name, _TAKING_SECONDS):
        yield name


def is_live(store: Path, name: str) -> bool:
    """Two who ask at once about a dead lease could take each other for its holder, so each waits a little."""
    file = locks_folder(store) / name
    if name.isalnum() and file.exists():
        try:
            with _holding(file, _GLANCE_SECONDS):
                pass
        except Timeout:
            return True
    return False
