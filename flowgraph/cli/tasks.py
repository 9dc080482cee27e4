"""Task files: text, lines, CSV, JSON Lines and JSON."""

import json
import os
import sys
from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from flowgraph import limits
from flowgraph.cli.spreadsheet import Row, read_csv
from flowgraph.workflow.inputs import InputError, decode, using

_ADVICE = "Save it as UTF-8 (in a spreadsheet, 'CSV UTF-8'), or name its encoding, as in --encoding cp1252 or utf-16."
_JSON_ADVICE = " JSON has double quotes, and no comments, code fences or trailing commas."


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

    def rows(self, wanted: Collection[str] = ()) -> list[Row]:
        """A task for each row. `wanted` are the fields that the flow reads."""
        text = self._text()
        if not (text.strip() and (rows := self._rows(text, self._format("lines"), wanted))):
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
        if not (text := self._text().rstrip("\n")).strip():
            raise InputError(f"There is no task: {self._name} is empty. To run without one, give '' as the task.")
        return [Row(1, self._whole(text, wanted))]

    def _whole(self, text: str, wanted: Collection[str]) -> Any:
        if (kind := self._format("text")) == "text":
            return text
        if kind == "json":
            return self._json(text)
        rows = self._rows(text, kind, wanted)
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
        return kind

    def _text(self) -> str:
        with using(self._name, "read"):
            data = sys.stdin.buffer.read() if self.path == "-" else Path(self.path).read_bytes()
        return decode(data, self._name, self.encoding or "utf-8", _ADVICE)

    def _rows(self, text: str, kind: str, wanted: Collection[str]) -> list[Row]:
        lines = ((number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip())
        match kind:
            case "csv":
                return read_csv(text, self._name, self.header_line, wanted)
            case "lines":
                return [Row(number, line) for number, line in lines]
            case "jsonl":
                rows = [_json_row(number, line) for number, line in lines]
                if len(rows) > 1 and rows[0].task in ("[", "{") and rows[0].fault:
                    raise InputError(
                        f"{self._name} has JSON over several lines, not one value a line. Try --format json."
                    )
                return rows
            case "json" if isinstance(tasks := self._json(text), list):
                return [Row(number, task) for number, task in enumerate(tasks, 1)]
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


def _json_row(number: int, line: str) -> Row:
    try:
        return Row(number, _loads(line))
    except json.JSONDecodeError as error:
        return Row(number, line, f"This is not JSON, at column {error.colno}: {error.msg}.{_JSON_ADVICE}")
    except ValueError as error:
        return Row(number, line, str(error))


def _loads(text: str) -> Any:
    """Refuses what a run could not store, or would silently lose."""
    too_deep = InputError(limits.past("nesting", "The JSON is nested too deeply"))
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise too_deep from None
    level = [value]
    for _ in range(limits.nesting + 1):
        level = [c for v in level if isinstance(v, dict | list) for c in (v.values() if isinstance(v, dict) else v)]
        if not level:
            break
    else:
        raise too_deep
    try:
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except UnicodeError:
        raise InputError("A text here has half of a surrogate pair, which is no character.") from None
    except ValueError:
        raise InputError("NaN and infinite numbers are not JSON. Write null.") from None
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) != value:
            raise InputError(f"The key '{key}' is given twice.")
    return fields
