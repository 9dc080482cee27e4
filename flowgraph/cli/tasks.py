"""Task files: text, lines, CSV, JSON Lines and JSON."""

import io
import json
import math
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from enum import StrEnum
from itertools import chain, islice
from pathlib import Path
from typing import Any

from flowgraph import limits
from flowgraph.cli.rows import Row, Rows
from flowgraph.cli.spool import Spool
from flowgraph.cli.spreadsheet import read_csv
from flowgraph.workflow.inputs import InputError, decoded_lines, using

_ADVICE = "Save it as UTF-8 (in a spreadsheet, 'CSV UTF-8'), or name its encoding, as in --encoding cp1252 or utf-16."
_JSON_ADVICE = " JSON has double quotes, and no comments, code fences or trailing commas."
_MAY_HOLD_SURROGATE = re.compile(r"\\u[dD]|[\ud800-\udfff]")
_BLOCK_CHARACTERS = 1 << 16


class Format(StrEnum):
    text = "text"
    lines = "lines"
    csv = "csv"
    jsonl = "jsonl"
    json = "json"


_BY_ENDING = {".csv": "csv", ".tsv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json"}


@dataclass(frozen=True)
class TaskFile:
    path: str  # `-` is standard input
    format: str | None = None
    encoding: str | None = None
    header_line: int | None = None
    run_totals: bool = False

    def rows(self, wanted: Collection[str] = ()) -> Rows:
        """A task for each row. `wanted` are the fields that the flow reads. A fault of the whole file is raised now."""
        kind = self._format("lines")
        lines = self._copy() if kind == "csv" else self._lines  # only CSV is gone through more than once
        if not (rows := Rows(self._rows(lines, kind, wanted))):
            raise InputError(f"{self._name} holds no tasks.")
        return rows

    def as_one_row(self, argument: str | None, wanted: Collection[str] = ()) -> list[Row]:
        """The whole file as one task, or else the command's argument. A file of rows is their list."""
        if argument is not None and argument != "-":
            if Path(argument).suffix.lower() in _BY_ENDING and os.path.isfile(argument):
                raise InputError(
                    f"TASK is the name of a file. Use --tasks {argument} for a run a row, or --task-file {argument} "
                    "for one run. To give the name itself, pipe it in."
                )
            return [Row(1, self._whole(argument, wanted))]
        if self.path == "-" and argument is None and sys.stdin.isatty():
            raise InputError(
                "Give a task: as an argument ('' for none), with --task-file or --tasks, or through a pipe."
            )
        if not (text := "".join(self._lines()).rstrip("\n")).strip():
            raise InputError(f"There is no task: {self._name} is empty. To run without one, give '' as the task.")
        return [Row(1, self._whole(text, wanted))]

    def _whole(self, text: str, wanted: Collection[str]) -> Any:
        if (kind := self._format("text")) == "text":
            return text
        if kind == "json":
            return self._json(text)
        rows = list(self._rows(lambda: io.StringIO(text), kind, wanted))
        if faults := [f"{self._name}:{row.line}: {row.fault}" for row in rows if row.fault]:
            raise InputError("\n".join(faults[:10]))
        return [row.task for row in rows]

    @property
    def _name(self) -> str:
        return "the input" if self.path == "-" else self.path

    def _format(self, default: str) -> str:
        kind = self.format or _BY_ENDING.get(Path(self.path).suffix.lower(), default)
        if self.header_line and kind != "csv":
            raise InputError("--header-line is for CSV files.")
        if self.run_totals and kind != "csv":
            raise InputError("--run-totals is for CSV files.")
        return kind

    def _lines(self) -> Iterator[str]:
        with using(self._name, "read"):
            if self.path == "-":
                yield from decoded_lines(sys.stdin.buffer, self._name, self.encoding or "utf-8", _ADVICE)
                return
            with open(self.path, "rb") as file:
                yield from decoded_lines(file, self._name, self.encoding or "utf-8", _ADVICE)

    def _copy(self) -> Callable[[], Iterator[str]]:
        """The lines as they are now, to be read any number of times, even if they came through a pipe."""
        blocks: Spool[list[str]] = Spool()
        block: list[str] = []
        size = 0
        for line in self._lines():
            block.append(line)
            if (size := size + len(line)) > _BLOCK_CHARACTERS:
                blocks.append(block)
                block, size = [], 0
        blocks.append(block)
        return lambda: chain.from_iterable(blocks)

    def _rows(self, lines: Callable[[], Iterator[str]], kind: str, wanted: Collection[str]) -> Iterator[Row]:
        match kind:
            case "csv":
                return read_csv(lines, self._name, self.header_line, wanted, self.run_totals)
            case "lines":
                return (Row(number, line) for number, line in _filled(lines()))
            case "jsonl":
                rows = (_json_row(number, line) for number, line in _filled(lines()))
                first = list(islice(rows, 2))
                if len(first) > 1 and first[0].task in ("[", "{") and first[0].fault:
                    raise InputError(
                        f"{self._name} has JSON over several lines, not one value a line. Try --format json."
                    )
                return chain(first, rows)
            case "json":
                text = "".join(lines())
                if isinstance(tasks := self._json(text) if text.strip() else [], list):
                    return (Row(number, task) for number, task in enumerate(tasks, 1))
        raise InputError(f"--tasks needs rows or a JSON list. To run {self._name} as one task, use --task-file.")

    def _json(self, text: str) -> Any:
        try:
            return _loads(text)
        except json.JSONDecodeError as error:
            advice = " For one value a line, use --format jsonl." if error.msg == "Extra data" else _JSON_ADVICE
            place = f"{self._name}:{error.lineno}:{error.colno}"
            raise InputError(f"{place}: This is not JSON: {error.msg}.{advice}") from None
        except ValueError as error:
            raise InputError(f"{self._name}: {error}") from None


def _filled(lines: Iterator[str]) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(map(str.strip, lines), 1) if line)


def _json_row(number: int, line: str) -> Row:
    try:
        return Row(number, _loads(line))
    except json.JSONDecodeError as error:
        return Row(number, line, f"This is not JSON, at column {error.colno}: {error.msg}.{_JSON_ADVICE}")
    except ValueError as error:
        return Row(number, line, str(error))


def _loads(text: str) -> Any:
    """Refuses what a run could not store, or would silently lose."""
    try:
        value = _DECODER.decode(text)
        # Counting brackets spares most rows the walk.
        too_deep = text.count("[") + text.count("{") >= limits.nesting and _is_too_deep(value)
    except RecursionError:
        too_deep = True
    if too_deep:
        raise InputError(limits.past("nesting", "The JSON is nested too deeply"))
    if _MAY_HOLD_SURROGATE.search(text):
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeError:
            raise InputError("A text here has half of a surrogate pair, which is no character.") from None
    return value


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(limits.nesting + 1):
        level = [c for v in level if isinstance(v, dict | list) for c in (v.values() if isinstance(v, dict) else v)]
    return bool(level)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise InputError("NaN and infinite numbers are not JSON. Write null.")
    return number


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    for key, value in pairs if len(fields) < len(pairs) else ():
        if fields[key] != value:
            raise InputError(f"The key '{key}' is given twice.")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=_finite, parse_constant=_finite)
