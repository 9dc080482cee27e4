"""From the option `store` to an open `Store`."""

from __future__ import annotations

import asyncio
import os
import re
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from flowgraph.common.errors import StoreError
from flowgraph.common.forks import after_fork
from flowgraph.runtime.executors import on_thread
from flowgraph.runtime.options import StorePath
from flowgraph.store.interface import Store

if TYPE_CHECKING:
    from flowgraph.store.sqlite import SQLiteStore

# `Path` folds the two slashes into one. A scheme has two letters or more, so that `C:/runs.db` is a path.
_ADDRESS = re.compile(r"\s*([A-Za-z][A-Za-z0-9+.:_-]+):[/\\]")
_CONNECTION_STRING = re.compile(r"^:memory:$|(^|[\s;])(dbname|password|pwd)\s*=", re.IGNORECASE)
_lock = threading.RLock()
_open: dict[Path, SQLiteStore] = {}


def store_path(store: StorePath) -> Path:
    """`True` is the default store, under `FLOWGRAPH_HOME` or the user's state folder."""
    if store is None or isinstance(store, bool):
        import platformdirs

        store = Path(os.environ.get("FLOWGRAPH_HOME") or platformdirs.user_state_path("flowgraph")) / "runs.db"
    if not isinstance(store, str | os.PathLike):
        raise StoreError(f"A store is True or the path of a file, such as 'runs.db', not {type(store).__name__}.")
    if address := _ADDRESS.match(os.fspath(store)):
        # Only the scheme is quoted, since the rest may hold a password.
        raise StoreError(
            f"There is no kind of store called '{address[1]}'. A store is a SQLite file: give its path, such as "
            "'runs.db', and not an address."
        )
    if _CONNECTION_STRING.search(os.fspath(store)):
        raise StoreError("A store is a SQLite file: give its path, such as 'runs.db', and not a connection string.")
    return Path(store).expanduser().resolve()


@contextmanager
def open_store(store: StorePath, *, create: bool = True) -> Iterator[Store]:
    """This blocks. Code on an event loop uses `leased`."""
    from flowgraph.store.sqlite import SQLiteStore  # a run without a store does not wait for its libraries

    path = store_path(store)
    if not create and not path.exists():
        raise StoreError(f"There is no store at {path}.")
    with _lock:
        opened = _open.get(path) or _open.setdefault(path, SQLiteStore(path))
        opened.users += 1
    try:
        opened.connect()
        yield opened
    finally:
        with _lock:
            opened.users -= 1
        _close_if_unused(opened)


def _close_if_unused(store: SQLiteStore) -> None:
    if store.users:
        return
    with store.lock:  # closing waits for the disk, so it is not done under the lock that all stores share
        if not store.users:
            store.disconnect()
    with _lock:
        if not store.users and _open.get(store.path) is store:
            del _open[store.path]


@dataclass(eq=False)
class Lease:
    """An open store, and the name under which one call holds its runs there."""

    store: Store
    name: str
    _exits: ExitStack

    def __post_init__(self) -> None:
        self._holders = 1

    def hold(self) -> None:
        """Keep it beyond the end of its call, until `let_go`."""
        with _lock:
            self._holders += 1

    def let_go(self) -> None:
        """This blocks."""
        with _lock:
            self._holders -= 1
            is_last = not self._holders
        if is_last:
            self._exits.close()


@asynccontextmanager
async def leased(store: StorePath, *, create: bool = True) -> AsyncIterator[Lease]:
    path = store_path(store)  # now, in case the process changes its folder

    def take() -> Lease:
        with ExitStack() as exits:
            opened = exits.enter_context(open_store(path, create=create))
            return Lease(opened, exits.enter_context(opened.lease()), exits.pop_all())

    def give_back(taking: asyncio.Future[Lease]) -> None:
        if not (taking.cancelled() or taking.exception()):
            threading.Thread(target=taking.result().let_go).start()

    taking = asyncio.ensure_future(on_thread(take))
    try:
        lease: Lease = await asyncio.shield(taking)
    except asyncio.CancelledError:
        taking.add_done_callback(give_back)
        raise
    try:
        yield lease
    finally:
        await asyncio.shield(lease.store.call(lease.let_go))


def _before_fork() -> None:
    # SQLite in the child would believe that it holds the parent's locks, and lose commits when the parent leaves.
    _lock.acquire()
    for store in _open.values():
        store.lock.acquire()
        store.disconnect()


def _after_fork() -> None:
    for store in _open.values():
        store.lock.release()
    _lock.release()


def _after_fork_in_child() -> None:
    _after_fork()
    _open.clear()


after_fork(_after_fork_in_child, before=_before_fork, after_in_parent=_after_fork)
