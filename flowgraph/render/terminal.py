"""The live display on a terminal.

It steps aside for whatever else is written, and comes back once that has ended its line. rich's own `Live` reprints
what others write: standard output would go to standard error, and a download's bar would take a line an update.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

from rich.console import Console, Group, RenderableType
from rich.live_render import LiveRender
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from flowgraph.render.tally import Row, Snapshot
from flowgraph.render.text import MARKS, one_line

_MOST_ROWS = 12
_QUIET_SECONDS = 0.3
_STYLES = {"completed": "green", "failed": "red", "running": "cyan"}


@contextmanager
def live_display() -> Iterator[Callable[[Snapshot, bool], None] | None]:
    """The function that draws a snapshot, or `None` on a terminal that cannot move its cursor."""
    console = Console(file=sys.stderr)
    if not console.is_interactive:
        yield None
        return
    display = _Display(console)
    with ExitStack() as stack:
        stack.enter_context(redirect_stderr(_Shared(sys.stderr, display)))
        if sys.stdout and sys.stdout.isatty():
            stack.enter_context(redirect_stdout(_Shared(sys.stdout, display)))
        yield display.show


class _Display:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._lock = threading.RLock()
        self._drawn: LiveRender | None = None
        self._spinner = Spinner("dots", style="cyan")
        self._mid_line = False
        self._last_write = 0.0

    def show(self, snapshot: Snapshot, last: bool) -> None:
        with self._lock, suppress(OSError):  # the terminal may be gone
            if not last and (self._mid_line or time.monotonic() - self._last_write < _QUIET_SECONDS):
                return
            with self._console:
                self._erase()
                if last and self._mid_line:
                    self._console.line()
                if last and snapshot.statuses:
                    self._console.print(self._table(snapshot))
                elif not last:
                    self._drawn = LiveRender(self._table(snapshot))
                    self._console.print(self._drawn, end="")

    def write_past(self, stream: TextIO, text: str) -> int:
        with self._lock:
            self._erase()
            written = stream.write(text)
            if text:
                self._mid_line, self._last_write = not text.endswith(("\n", "\r")), time.monotonic()
            return written

    def _erase(self) -> None:
        if self._drawn:
            self._console.control(self._drawn.position_cursor())
            self._drawn = None

    def _table(self, snapshot: Snapshot) -> RenderableType:
        rows = list(snapshot.rows.values())
        # What is running or has failed stays; the latest of the rest fill the remaining room.
        ranked = sorted(range(len(rows)), key=lambda n: (rows[n].statuses.keys() != {"completed"}, n), reverse=True)
        table = Table.grid(padding=(0, 1))
        for _ in range(4):
            table.add_column(no_wrap=True)
        for number in sorted(ranked[: min(_MOST_ROWS, max(0, self._console.height - 4))]):
            table.add_row(*self._cells(rows[number]))
        if tasks := snapshot.tasks:
            done = Text(f"{snapshot.tasks_ended:,}/{tasks:,}")
            table.add_row("", Text("tasks", "bold"), _bar(snapshot.tasks_ended, tasks), done)
        return Group(table, Text(str(snapshot), style="bold"))

    def _cells(self, row: Row) -> list[RenderableType]:
        status = next(status for status in MARKS if row.statuses[status])
        mark = self._spinner if row.statuses["running"] else Text(MARKS[status], _STYLES.get(status, "yellow"))
        name = Text(one_line(row.name, 32))
        if row.total == 1:
            return [mark, name, Text(status, "dim")]
        counts = Text(f"{row.ended:,}/{row.total:,}")
        for other, count in row.statuses.items():
            if other != "completed":
                counts.append(f"  {count:,} {other}", _STYLES.get(other, "yellow"))
        return [mark, name, _bar(row.ended, row.total), counts]


def _bar(done: int, total: int) -> ProgressBar:
    return ProgressBar(total, done, width=20, complete_style="cyan", finished_style="green")


class _Shared:
    """A stream whose writes move the display out of their way."""

    def __init__(self, stream: TextIO, display: _Display) -> None:
        self._stream = stream
        self._display = display

    def write(self, text: str) -> int:
        return self._display.write_past(self._stream, text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
