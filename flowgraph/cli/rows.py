"""The rows of a task file, in any format."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from flowgraph.cli.spool import Spool


class Row(NamedTuple):
    line: int
    task: Any
    fault: str | None = None  # why it cannot be run


class Rows:
    """A copy of the rows on disk. Every pass gives the same rows, whatever has become of their file."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._spool: Spool[tuple[Any, ...]] = Spool()
        self._count = self.invalid = 0
        for row in rows:
            self._spool.append(tuple(row))  # a plain tuple is several times quicker to write and read
            self._count += 1
            self.invalid += row.fault is not None

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Row]:
        return map(Row._make, self._spool)
