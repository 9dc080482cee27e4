"""Keeps a batch's rows and results on disk, so that memory does not grow with the batch."""

import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from flowgraph.workflow.inputs import InputError, using

T = TypeVar("T")
_LENGTH_BYTES = 8


class Spool(Generic[T]):
    """Values in a temporary file that has no name: no other program can change it, and a kill leaves nothing behind."""

    def __init__(self) -> None:
        with using("a temporary file", "write"):
            self._file = tempfile.TemporaryFile(buffering=1 << 16)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._size = 0
        self._at_end = True  # seeking flushes the buffer, so a series of appends goes without it

    def append(self, value: T) -> int:
        """Returns the place from which `read` gives the value back."""
        data = pickle.dumps(value)
        with self._lock:
            place, at_end, self._at_end = self._size, self._at_end, False
            try:
                if not at_end:
                    self._file.seek(place)
                self._file.write(len(data).to_bytes(_LENGTH_BYTES) + data)
            except OSError as error:
                raise InputError(f"Cannot write a temporary file in {tempfile.gettempdir()}: {error}.") from error
            self._size, self._at_end = place + _LENGTH_BYTES + len(data), True
        return place

    def read(self, place: int) -> T:
        value: T = self._read(place)[0]
        return value

    def __iter__(self) -> Iterator[T]:
        """Each iterator has its own position, so several may be under way at once."""
        place = 0
        while place < self._size:
            value, place = self._read(place)
            yield value

    def _read(self, place: int) -> tuple[Any, int]:
        with self._lock:
            self._at_end = False
            self._file.seek(place)
            data = self._file.read(int.from_bytes(self._file.read(_LENGTH_BYTES)))
        return pickle.loads(data), place + _LENGTH_BYTES + len(data)
