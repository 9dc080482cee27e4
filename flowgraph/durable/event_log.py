"""A stored run's events: written as it goes, so that another process can follow it and a kill leaves a trace."""

import asyncio
import json
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from flowgraph.runtime.events import Entry, Feed, Listener
from flowgraph.runtime.run import Run
from flowgraph.store.interface import Store
from flowgraph.store.rows import Change, EventChunk, PutEvents, StoredRun
from flowgraph.store.texts import LONG, Packer, Unpacker

# Entries are written before each piece of work, but no more often than this on average, and at least this often.
_SECONDS_A_CHUNK = 0.1
_CHUNKS_IN_A_BURST = 20
_DATA_FIELDS = frozenset({"output", "item", "task", "flow", "steps", "arguments", "text", "context", "system", "user"})
_DATA_FIELDS |= {"message", "tool_calls"}
_AS_THEY_ARE = (bool, type(None))
_write = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class EventLog(Listener):
    """Nothing is written until the call does some work, so a call that only replays can leave the log as it was."""

    def __init__(self, run: Run, number: int, last: EventChunk | None) -> None:
        self._run = run
        self._number = number
        self._first = self._next = last.number + 1 if last else 0
        self._seq = last.seq if last else 0
        self._entries: list[Entry] = []
        self._packer = Packer()
        self._layouts: dict[int, tuple[Any, str]] = {}
        self._commit: Callable[[Sequence[Change]], None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._due = 0.0
        self._closed = False

    def hear(self, entry: Entry, feed: Feed) -> None:
        kind = entry["type"]
        if kind == "usage":
            return
        if kind != "step_start":
            entry = self._packed(entry)
        self._seq = feed.seq
        self._entries.append(entry)
        if self._commit and not self._timer:
            self._write_soon()

    def _packed(self, entry: Entry) -> Entry:
        """The entry with the run's data set apart as packed JSON, and its errors fit to be stored."""
        stored, packed = dict(entry), {}
        if "flow" in entry:
            stored["flow"] = self._run.redaction.text(entry["flow"])
        if "block" in entry:
            stored.pop("output", None)  # it is made of its steps' outputs
        for name in _DATA_FIELDS.intersection(stored):
            value = stored[name]
            kind = type(value)
            if kind in _AS_THEY_ARE or (kind is int and value.bit_length() < 64) or (kind is str and len(value) < LONG):
                continue
            del stored[name]
            packed[name] = self._pack(name, value)
        if stored.get("error"):
            stored["error"] = self._run.redaction.error(stored["error"])
        if packed:
            stored["packed"] = packed
        return stored

    def _pack(self, name: str, value: Any) -> str:
        if name == "user":
            return self._packer.growing_list(value)
        if name != "steps":
            return self._packer.value(value)
        if id(value) not in self._layouts:  # every item of a fan-out has the same
            self._layouts[id(value)] = value, self._packer.value(self._run.redaction.report({"steps": value})["steps"])
        return self._layouts[id(value)][1]

    def before_work(self, commit: Callable[[Sequence[Change]], None]) -> None:
        self._commit = commit
        now = time.monotonic()
        if self._entries and now >= self._due:
            self._due = max(self._due, now - _CHUNKS_IN_A_BURST * _SECONDS_A_CHUNK) + _SECONDS_A_CHUNK
            commit(self.take())
        elif self._entries and not self._timer:
            self._write_soon()

    def _write_soon(self) -> None:
        # A step that blocks the run's loop with a sync call reports from another loop, and no timer could fire then.
        if not self._closed and asyncio.get_running_loop() is self._run.loop:
            self._timer = self._run.loop.call_later(_SECONDS_A_CHUNK, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        if self._entries and self._commit:
            self._commit(self.take())

    def take(self) -> list[Change]:
        """The changes that write the entries heard since the last time."""
        data = zlib.compress(_write(self._entries).encode(), 1)
        changes = [
            *self._packer.changes(self._run.id),
            PutEvents(self._number, self._next, self._first, self._seq, data),
        ]
        self._entries, self._packer = [], Packer()
        self._next += 1
        return changes

    def close(self) -> None:
        self._closed = True
        if self._timer:
            self._timer.cancel()


def read_events(store: Store, run: StoredRun, start: int = 0) -> Iterator[tuple[int, list[Entry]]]:
    """The entries of each chunk from number `start` on, with the chunk's number. This blocks."""
    texts = Unpacker(store)
    for chunk in store.events(run, start):
        try:
            entries = json.loads(zlib.decompress(chunk.data))
        except (zlib.error, TypeError, ValueError) as error:
            raise store.damaged() from error
        for entry in entries:
            entry.update({name: texts.loads(packed) for name, packed in entry.pop("packed", {}).items()})
        yield chunk.number, entries
