"""CSV as spreadsheets and people save it. Cells stay text: no number or date is guessed at."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from flowgraph.cli.rows import Row
from flowgraph.syntax import did_you_mean, nearest
from flowgraph.syntax.names import canonical
from flowgraph.workflow.inputs import InputError

_DELIMITERS = "\t;,|"
_NO_DELIMITER = "\x1f"
_SAMPLE_ROWS = 100
_TOTALS = re.compile(r"(grand |sub-?)?(totals?|totale|totaal|sum|summe|somme|suma|gesamt|合计|合計|итого) ?:?", re.I)


class _Record(NamedTuple):
    line: int
    last_line: int
    cells: list[str]
    fault: str | None = None

    @property
    def extent(self) -> int:
        """As far as its last filled cell."""
        return max((number for number, cell in enumerate(self.cells, 1) if cell.strip()), default=0)


def read_csv(
    lines: Callable[[], Iterator[str]], source: str, header_line: int | None, wanted: Collection[str], run_totals: bool
) -> Iterator[Row]:
    """Each call of `lines` reads the file from its start."""
    csv.field_size_limit(2**31 - 1)
    declared = re.fullmatch(r'"?sep=(.)"?\W*', next(lines(), "").rstrip("\n"), re.IGNORECASE)  # as Excel writes it
    skipped = header_line - 1 if header_line else int(bool(declared))

    def records(delimiter: str) -> Iterator[_Record]:
        return _records(islice(lines(), skipped, None), skipped, delimiter)

    delimiter = declared[1] if declared else max(_DELIMITERS + _NO_DELIMITER, key=lambda d: _fit(records(d), d))
    table = _refusing_open_quotes(records(delimiter), source)
    if not (sample := list(islice(table, _SAMPLE_ROWS))):
        return
    header = sample[0]
    if header.fault:
        raise InputError(f"{source}:{header.line}: {header.fault}")
    if not header_line:
        _refuse_a_title(sample, source)
    columns = _columns(header, islice(records(delimiter), 1, None), f"{source}:{header.line}", wanted)
    for record in chain(sample[1:], table):
        yield _row(record, columns, len(header.cells))
    if len(sample) > 2 and not run_totals and _looks_like_totals(record):
        raise InputError(
            f"{source}:{record.line}: The last row looks like a row of totals, not a task. "
            "Delete it, or give `flowgraph run` the option --run-totals to run it."
        )


def _refusing_open_quotes(records: Iterable[_Record], source: str) -> Iterator[_Record]:
    for record in records:
        if record.fault and record.last_line > record.line:  # where the next row starts is anyone's guess
            raise InputError(f"{source}:{record.line}: {record.fault}")
        yield record


def _looks_like_totals(record: _Record) -> bool:
    label, *figures = [cell.strip() for cell in record.cells if cell.strip()] or [""]
    return bool(_TOTALS.fullmatch(label) and figures) and not re.search(r"[^\W\d]", "".join(figures))


def _records(lines: Iterable[str], skipped: int, delimiter: str) -> Iterator[_Record]:
    """Those that hold something."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        line = skipped + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            fault = 'A quote in this row is not closed, or has text after it. Inside quotes, write a quote as "".'
            yield _Record(line, skipped + reader.line_num, [], fault)
        else:
            if any(map(str.strip, cells)):
                yield _Record(line, skipped + reader.line_num, cells)


def _fit(records: Iterable[_Record], delimiter: str) -> tuple[bool, bool, int, bool]:
    """How well a delimiter makes a table of the first rows."""
    widths = [len(record.cells) for record in islice(records, _SAMPLE_ROWS)] or [0]
    usual, agreeing = _usual(widths)
    if delimiter == _NO_DELIMITER:
        return False, False, 1, False
    splits_first = widths[0] > 1
    return usual > 1 and usual == widths[0], usual > 1, agreeing if usual > 1 else 2 * splits_first, splits_first


def _usual(numbers: list[int]) -> tuple[int, int]:
    """The commonest, the larger of two as common, and how common."""
    return max(Counter(numbers).items(), key=lambda counted: (counted[1], counted[0]))


def _refuse_a_title(sample: list[_Record], source: str) -> None:
    """A title is narrower than the table under it, but so is a header with unnamed columns. Only the user knows."""
    first, usual = sample[0], _usual([record.extent for record in sample])[0]
    if first.extent < usual:
        wide = next(record for record in sample if record.extent >= usual)
        raise InputError(
            f"{source}:{first.line}: This line has {first.extent} filled column(s), and most rows have {usual}. If it "
            f"is a title, give --header-line {wide.line}. If it is the header, name every column, put quotes around "
            f"cells that hold the delimiter, or give --header-line {first.line}."
        )


def _columns(header: _Record, body: Iterable[_Record], place: str, wanted: Collection[str]) -> dict[int, str]:
    """The names by position, spelt as the flow spells them. A column with no name and no values is left out."""
    names = [canonical(cell) for cell in header.cells]
    spellings = {_folded(name): name for name in wanted if name not in names}
    unused = {index for index, name in enumerate(names) if not name}
    for record in body if unused else ():
        unused -= {index for index in unused if index < len(record.cells) and record.cells[index].strip()}
        if not unused:
            break
    columns: dict[int, str] = {}
    for index, name in enumerate(names):
        if index not in unused:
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
    if len(cells) > width and record.extent > width:
        fault = f"This row has {record.extent} cells, and the header {width}. Quote cells that hold the delimiter."
    return Row(
        record.line, {name: cells[i].rstrip(" ") if i < len(cells) else "" for i, name in columns.items()}, fault
    )
