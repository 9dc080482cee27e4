"""A batch's results in task order, as JSON Lines or CSV."""

import csv
import re
import sys
from pathlib import Path
from typing import Any, TextIO

from flowgraph.cli import terminal
from flowgraph.values.text import to_text
from flowgraph.workflow.inputs import InputError, using

Record = dict[str, Any]

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?")


class ResultsFile:
    """JSON Lines are written as soon as all before them are. CSV waits, since any row may bring a new column."""

    def __init__(self, path: str | None) -> None:
        self._path = path
        self._stream: TextIO | None = None if path else sys.stdout
        self._shares_terminal = not path and sys.stdout.isatty() and sys.stderr.isatty()
        self._delimiter = _DELIMITERS.get(Path(path or "").suffix.lower())
        self._waiting: dict[int, Record] = {}
        self._next = 0
        if path:
            if not (self._delimiter or path.lower().endswith((".jsonl", ".ndjson"))):
                raise InputError(f"The results' file must end in .jsonl, .csv or .tsv, and {path} does not.")
            with using(path, "write"):  # before any call is paid for; earlier results stay until there are new ones
                Path(path).touch()
                Path(path).open("a").close()

    def add(self, index: int, record: Record) -> None:
        if index >= self._next:
            self._waiting[index] = record
        while not self._delimiter and self._next in self._waiting:
            self._write_line(self._waiting.pop(self._next))
            self._next += 1

    def close(self) -> None:
        """Write what there is, though tasks before it have not ended."""
        records = [self._waiting.pop(index) for index in sorted(self._waiting)]
        with using(self._path or "the results", "write"):
            if self._delimiter and records:
                _write_csv(self._opened(), records, self._delimiter)
            elif not self._delimiter:
                for record in records:
                    self._write_line(record)
            if self._path and self._stream:
                self._stream.close()

    def _write_line(self, record: Record) -> None:
        # The progress display steps aside only for what passes through its own stream.
        stream = sys.stderr if self._shares_terminal else self._opened()
        terminal.answer(terminal.as_json_text(record, indent=None), stream)

    def _opened(self) -> TextIO:
        if self._stream is None:
            encoding = "utf-8-sig" if self._delimiter else "utf-8"  # without the mark, Excel misreads accents
            self._stream = Path(self._path or "").open("w", encoding=encoding, errors="backslashreplace", newline="")  # noqa: SIM115
        return self._stream


def _write_csv(stream: TextIO, records: list[Record], delimiter: str) -> None:
    parts = [[_spread(record, part) for record in records] for part in ("task", "output")]
    rest = ["status", "error", "failures", "cost", "line", "run_id"]
    columns = [*(name for rows in parts for name in dict.fromkeys(name for row in rows for name in row)), *rest]
    # Every cell is quoted, or a spreadsheet that splits at semicolons would find a formula in the middle of one.
    writer = csv.writer(stream, delimiter=delimiter, quoting=csv.QUOTE_ALL)
    writer.writerow(map(_cell, columns))
    for record, task, output in zip(records, *parts, strict=True):
        cells = record | task | output | {"failures": record["failures"] or None}
        spread = task | output
        writer.writerow(_cell(cells[name] if name in rest else spread.get(name)) for name in columns)


def _spread(record: Record, part: str) -> Record:
    """An object's fields each get a column."""
    value = record[part]
    if isinstance(value, dict) and value:
        return {f"{part}.{name}": field for name, field in value.items()}
    return {} if value is None else {part: value}


def _cell(value: Any) -> str:
    text = "" if value is None else to_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
