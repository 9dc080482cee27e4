"""How a batch's results are written as JSON Lines or CSV, and read back from an earlier file."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TextIO

from flowgraph.cli.terminal import as_json_text
from flowgraph.values.text import to_text

Record = dict[str, Any]

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_SPREAD = ("task", "output")
_LAST_COLUMNS = ("status", "error", "failures", "cost", "line", "run_id")


class Entry(NamedTuple):
    """One task's result, ready to be written."""

    line: int
    run_id: str | None  # an invalid row has none
    content: Any  # a line of JSON, or the cells by column


class JsonLines:
    encoding = "utf-8"

    def entry(self, record: Record) -> Entry:
        return Entry(record["line"], record["run_id"], as_json_text(record, indent=None))

    def task(self, entry: Entry) -> Any:
        return json.loads(entry.content).get("task")

    def read(self, lines: Iterable[str]) -> Iterator[Entry]:
        """What is no result, such as half a line that a power cut left, is passed over."""
        for line in lines:
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                continue
            match record:
                case {"line": int(number), "run_id": str() | None as run_id}:
                    yield Entry(number, run_id, line.rstrip("\r\n"))

    def write(self, stream: TextIO, entries: Callable[[], Iterable[Entry]]) -> None:
        stream.writelines(f"{entry.content}\n" for entry in entries())


class Table:
    encoding = "utf-8-sig"  # without the mark, Excel misreads accents

    def __init__(self, delimiter: str) -> None:
        self._delimiter = delimiter

    def entry(self, record: Record) -> Entry:
        values = _spread(record, "task") | _spread(record, "output") | {name: record[name] for name in _LAST_COLUMNS}
        values["failures"] = values["failures"] or None
        return Entry(record["line"], record["run_id"], {name: _cell(value) for name, value in values.items()})

    def task(self, entry: Entry) -> Any:
        return {name: cell for name, cell in entry.content.items() if cell and name.partition(".")[0] == "task"}

    def read(self, lines: Iterable[str]) -> Iterator[Entry]:
        """A table that holds no results gives none."""
        csv.field_size_limit(2**31 - 1)
        with suppress(csv.Error):
            for cells in csv.DictReader(lines, delimiter=self._delimiter, restkey="", restval=""):
                if "run_id" in cells and cells.get("line", "").isdecimal():
                    yield Entry(int(cells["line"]), cells["run_id"].removeprefix("'") or None, cells)

    def write(self, stream: TextIO, entries: Callable[[], Iterable[Entry]]) -> None:
        """The entries are gone through twice, since any of them may bring a new column."""
        names: dict[str, str] = {}
        for entry in entries():
            names |= entry.content
        columns = [*(name for part in _SPREAD for name in names if name.partition(".")[0] == part), *_LAST_COLUMNS]
        # Every cell is quoted, or a spreadsheet that splits at semicolons would find a formula in the middle of one.
        writer = csv.writer(stream, delimiter=self._delimiter, quoting=csv.QUOTE_ALL)
        writer.writerow(columns)
        writer.writerows(map(entry.content.get, columns) for entry in entries())


def _spread(record: Record, part: str) -> Record:
    """An object's fields each get a column."""
    value = record[part]
    if isinstance(value, dict) and value:
        return {f"{part}.{name}": field for name, field in value.items()}
    return {} if value is None else {part: value}


def _cell(value: Any) -> str:
    text = "" if value is None else to_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
