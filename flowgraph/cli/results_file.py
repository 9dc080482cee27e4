"""A batch's results in task order. The file never holds less than what has finished.

Results wait in a temporary file, and the closing write replaces the results file in one step. Until then that file is
only ever appended to, so a kill cannot cost it a row.
"""

import hashlib
import os
import shutil
import sys
import tempfile
import threading
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, Literal, Self, TextIO

from flowgraph.cli import terminal
from flowgraph.cli.result_formats import Entry, JsonLines, Record, Table
from flowgraph.cli.signals import before_stopping, signals_held
from flowgraph.cli.spool import Spool
from flowgraph.workflow.inputs import InputError, using

__all__ = ["Record", "ResultsFile"]

_FORMATS: dict[str, JsonLines | Table] = {
    ".jsonl": JsonLines(),
    ".ndjson": JsonLines(),
    ".csv": Table(","),
    ".tsv": Table("\t"),
}
_NOT_ADDED = -1


class ResultsFile:
    """Without a path, JSON Lines go to standard output. Any thread may call `add`."""

    def __init__(self, path: str | None) -> None:
        self._destination = _destination(path)
        self._spool: Spool[tuple[Any, ...]] = Spool()
        self._places = array("q")  # by task, where its latest result is in the spool
        self._shown = 0  # how many results, from the first on, the destination has been given
        self._finished = self._closed = False
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        before_stopping(self._close)
        return self

    def __exit__(self, *exception: object) -> None:
        self._close()

    def add(self, index: int, record: Record) -> None:
        """Replaces an earlier record with that index, except in a stream that has already been given it."""
        entry = self._destination.format.entry(record)
        with self._lock:
            if self._closed:  # a task outlived the interruption, and the store has its result
                return
            places = self._places
            places.extend([_NOT_ADDED] * (index + 1 - len(places)))
            places[index] = self._spool.append(tuple(entry))
            while self._destination.grows and self._shown < len(places) and places[self._shown] != _NOT_ADDED:
                self._shown += 1
                self._destination.append(entry if self._shown == index + 1 else self._entry(places[self._shown - 1]))

    def finish(self) -> None:
        """Say that the batch has reached its end, so that the file is to hold the added records and no others."""
        self._finished = True

    def _entry(self, place: int) -> Entry:
        return Entry._make(self._spool.read(place))

    def _entries(self, start: int = 0) -> Iterator[Entry]:
        return (self._entry(place) for place in islice(self._places, start, None) if place != _NOT_ADDED)

    def _close(self) -> None:
        if isinstance(destination := self._destination, _Stream):
            # Signals are not held off here, since a reader that has stalled would make the command unstoppable.
            with self._lock:
                if not self._closed:
                    self._closed = True
                    destination.close(lambda: self._entries(self._shown))
            return
        with signals_held(), self._lock:
            if not self._closed:
                self._closed = True
                destination.close(self._entries, self._finished)


class _Stream:
    """Standard output or a named pipe, where what has been written cannot be changed."""

    def __init__(self, stream: TextIO, format: JsonLines | Table) -> None:
        self.format, self.grows = format, isinstance(format, JsonLines)
        self._stream, self._is_own = stream, stream is not sys.stdout
        self._shares_terminal = not self._is_own and stream.isatty() and sys.stderr.isatty()

    def append(self, entry: Entry) -> None:
        # The progress display steps aside only for what passes through its own stream.
        terminal.answer(entry.content, sys.stderr if self._shares_terminal else self._stream)

    def close(self, rest: Callable[[], Iterable[Entry]]) -> None:
        with using("the results", "write"):
            self.format.write(self._stream, rest)
            (self._stream.close if self._is_own else self._stream.flush)()


class _File:
    """JSON Lines grow as tasks end, by the runs that the file does not have yet. A table waits for all its columns."""

    def __init__(self, path: str, format: JsonLines | Table) -> None:
        self.format, self.grows = format, isinstance(format, JsonLines)
        self._name, self._path = path, Path(os.path.realpath(path))
        self._earlier: Spool[tuple[Any, ...]] = Spool()
        self._earlier_runs = _LinesByRun()
        self._had_results = False
        self._kept = 0
        # Both the file and its folder must be writable, and that is found out before any call is paid for.
        self._appending = _opened(self._path, "a", format)
        tempfile.TemporaryFile(dir=self._path.parent).close()
        with self._path.open(encoding="utf-8-sig", errors="replace", newline="") as lines:
            for entry in format.read(lines):
                self._earlier.append(tuple(entry))
                self._had_results = True
                if self.grows:
                    self._earlier_runs.add(entry)
        self._missing_line_end = "" if _ends_a_line(self._path) else "\n"

    def append(self, entry: Entry) -> None:
        if not self._had_results or (entry.run_id and self._earlier_runs.line_of(entry) is None):
            terminal.answer(self._missing_line_end + entry.content, self._appending)
            self._missing_line_end = ""

    def close(self, added: Callable[[], Iterator[Entry]], finished: bool) -> None:
        with using(self._name, "write"):
            self._appending.close()
            if not (finished or next(added(), None)):
                return
            entries = added
            if self._had_results and not finished:
                reached = _LinesByRun()
                for entry in added():
                    reached.add(entry)
                entries = lambda: self._with_unreached(added(), reached)  # noqa: E731
            with _replacing(self._path, self.format) as stream:
                self.format.write(stream, entries)
        if self._kept:
            terminal.say(f"\n{self._name} keeps {self._kept:,} earlier row(s) that this command did not reach.")

    def _with_unreached(self, added: Iterator[Entry], reached: "_LinesByRun") -> Iterator[Entry]:
        """Merges by line. Where the task file has changed, an earlier row moves as far as the one before it did."""
        self._kept = moved_by = 0
        upcoming = next(added, None)
        for earlier in map(Entry._make, self._earlier):
            if (line := reached.line_of(earlier)) is not None:
                moved_by = line - earlier.line
                continue
            superseded = False
            while upcoming and upcoming.line <= earlier.line + moved_by:
                # An invalid row has no run id, and another batch over the same tasks has other ids.
                if upcoming.line == earlier.line + moved_by:
                    superseded = not earlier.run_id or self.format.task(earlier) == self.format.task(upcoming)
                yield upcoming
                upcoming = next(added, None)
            if not superseded:
                self._kept += 1
                yield earlier
        if upcoming:
            yield upcoming
            yield from added


class _LinesByRun:
    """Packs a run's digest and line into 20 bytes. A dict of a million run ids would take 150 MB."""

    def __init__(self) -> None:
        self._buckets: defaultdict[bytes, bytearray] = defaultdict(bytearray)

    def add(self, entry: Entry) -> None:
        if entry.run_id:
            bucket, mark = self._locate(entry.run_id)
            bucket += mark + (entry.line % 2**64).to_bytes(8)

    def line_of(self, entry: Entry) -> int | None:
        if not entry.run_id:
            return None
        bucket, mark = self._locate(entry.run_id)
        _, found, after = bucket.partition(mark)
        return int.from_bytes(after[:8]) if found else None

    def _locate(self, run_id: str) -> tuple[bytearray, bytes]:
        digest = hashlib.blake2b(run_id.encode(errors="backslashreplace"), digest_size=14).digest()
        return self._buckets[digest[:2]], digest[2:]


def _destination(path: str | None) -> _Stream | _File:
    if not path:
        return _Stream(sys.stdout, JsonLines())
    if not (format := _FORMATS.get(Path(path).suffix.lower())):
        raise InputError(f"The results' file must end in .jsonl, .csv or .tsv, and {path} does not.")
    with using(path, "write"):
        if os.path.exists(path) and not os.path.isfile(path):
            return _Stream(_opened(path, "w", format), format)
        return _File(path, format)


def _opened(file: Path | str | int, mode: Literal["a", "w"], format: JsonLines | Table) -> TextIO:
    return open(file, mode, encoding=format.encoding, errors="backslashreplace", newline="")


def _ends_a_line(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 1, 0))
        return file.read(1) in (b"", b"\n")


@contextmanager
def _replacing(path: Path, format: JsonLines | Table) -> Iterator[TextIO]:
    """Readers see the old file until the new one is whole and on disk."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".results-", suffix=".partial")
    try:
        with _opened(descriptor, "w", format) as stream:
            yield stream
            stream.flush()
            os.fsync(descriptor)
        path.touch()  # it may have been deleted meanwhile
        shutil.copymode(path, draft)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
