"""CSV as spreadsheets and people save it. Cells stay text: no number or date is guessed at."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from flowgraph.cli.terminal import say
from flowgraph.syntax import did_you_mean, nearest
from flowgraph.syntax.names import canonical
from flowgraph.workflow.inputs import InputError

_DELIMITERS = "\t;,|"
_NO_DELIMITER = "\x1f"
_SAMPLE_ROWS = 100
_TOTALS = re.compile(r"(grand |sub-?)?(totals?|totale|totaal|sum|summe|somme|suma|gesamt|合计|合計|итого) ?:?", re.I)


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    task: Any
    fault: str | None = None  # why it cannot be run


@dataclass(frozen=True, slots=True)
class _Record:
    line: int
    last_line: int
    cells: list[str]
    fault: str | None = None

    @property
    def extent(self) -> int:
        """As far as its last filled cell."""
        return max((number for number, cell in enumerate(self.cells, 1) if cell.strip()), default=0)


def read_csv(text: str, source: str, header_line: int | None, wanted: Collection[str]) -> list[Row]:
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    lines = text.split("\n")
    declared = re.fullmatch(r'"?sep=(.)"?\W*', lines[0], re.IGNORECASE)  # Excel's own way to name the delimiter
    skipped = header_line - 1 if header_line else int(bool(declared))
    text = "\n" * min(skipped, len(lines)) + "\n".join(lines[skipped:])
    delimiter = declared[1] if declared else max(_DELIMITERS + _NO_DELIMITER, key=lambda d: _fit(text, d))
    records = list(_records(text, delimiter))
    for record in records:
        if record.fault and record.last_line > record.line:  # where the next row starts is anyone's guess
            raise InputError(f"{source}:{record.line}: {record.fault}")
    if not records:
        return []
    header, *body = records[0 if header_line else _header_index(records, source) :]
    if header.fault:
        raise InputError(f"{source}:{header.line}: {header.fault}")
    columns = _columns(header, body, f"{source}:{header.line}", wanted)
    if len(body) > 1 and _looks_like_totals(body[-1]):
        body[-1] = replace(body[-1], fault="This looks like a row of totals. Delete it, or move it up to run it.")
    return [_row(record, columns, len(header.cells)) for record in body]


def _looks_like_totals(record: _Record) -> bool:
    label, *figures = [cell.strip() for cell in record.cells if cell.strip()] or [""]
    return bool(_TOTALS.fullmatch(label) and figures) and not re.search(r"[^\W\d]", "".join(figures))


def _records(text: str, delimiter: str) -> Iterator[_Record]:
    """Those that hold something."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        line = reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            fault = 'A quote in this row is not closed, or has text after it. Inside quotes, write a quote as "".'
            yield _Record(line, reader.line_num, [], fault)
        else:
            if any(cell.strip() for cell in cells):
                yield _Record(line, reader.line_num, cells)


def _fit(text: str, delimiter: str) -> tuple[bool, bool, int, bool]:
    """How well a delimiter makes a table of the first rows."""
    widths = [len(record.cells) for record in islice(_records(text, delimiter), _SAMPLE_ROWS)] or [0]
    usual, agreeing = _usual(widths)
    if delimiter == _NO_DELIMITER:
        return False, False, 1, False
    splits_first = widths[0] > 1
    return usual > 1 and usual == widths[0], usual > 1, agreeing if usual > 1 else 2 * splits_first, splits_first


def _usual(numbers: list[int]) -> tuple[int, int]:
    """The commonest, the larger of two as common, and how common."""
    return max(Counter(numbers).items(), key=lambda counted: (counted[1], counted[0]))


def _header_index(records: list[_Record], source: str) -> int:
    """A title is narrower than the table under it. So is a header with unnamed columns, hence the further signs."""
    first, sample = records[0], records[:_SAMPLE_ROWS]
    usual = _usual([record.extent for record in sample])[0]
    if first.extent >= usual or first.fault:
        return 0
    index = next(number for number, record in enumerate(sample) if record.extent >= usual)
    header, above = records[index], records[:index]
    set_apart = header.line > above[-1].last_line + 1
    padded = usual > 2 and all(record.extent == 1 and len(record.cells) >= usual for record in above)
    if (set_apart or padded) and all(re.search(r"[^\W\d]", cell) for cell in header.cells if cell.strip()):
        say(f"{source}: The header is on line {header.line}, and what is above it is left out.")
        return index
    raise InputError(
        f"{source}:{first.line}: This line has {first.extent} filled column(s), and most rows have {usual}. If it is "
        f"a title, give --header-line {header.line}. If it is the header, name every column, put quotes around "
        f"cells that hold the delimiter, or give --header-line {first.line}."
    )


def _columns(header: _Record, body: list[_Record], place: str, wanted: Collection[str]) -> dict[int, str]:
    """The names by position, spelt as the flow spells them. A column with no name and no values is left out."""
    names = [canonical(cell) for cell in header.cells]
    spellings = {_folded(name): name for name in wanted if name not in names}
    columns: dict[int, str] = {}
    for index, name in enumerate(names):
        if name or any(index < len(record.cells) and record.cells[index].strip() for record in body):
            columns[index] = name if name in wanted else spellings.get(_folded(name), name or f"column {index + 1}")
    for name, count in Counter(columns.values()).items():
        if count > 1:
            raise InputError(f"{place}: Two columns are called '{name}'. Rename one.")
    for name in sorted(set(wanted) - set(columns.values())):
        near = nearest(name, columns.values())
        raise InputError(
            f"{place}: The flow reads task.{name}, but the header has no such column: {', '.join(columns.values())}."
            + did_you_mean(near, "If the header is on another line, give --header-line.")
        )
    return columns


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def _row(record: _Record, columns: dict[int, str], width: int) -> Row:
    cells, fault = record.cells, record.fault
    if record.extent > width:
        fault = f"This row has {record.extent} cells, and the header {width}. Quote cells that hold the delimiter."
    return Row(
        record.line, {name: cells[i].rstrip(" ") if i < len(cells) else "" for i, name in columns.items()}, fault
    )
