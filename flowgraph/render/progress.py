"""The run option `progress`."""

import contextvars
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from flowgraph.compiler.graph import Body
from flowgraph.render.tally import WORKING_KINDS, Snapshot, Tally
from flowgraph.render.text import duration, one_line, spending
from flowgraph.runtime.events import Entry, Feed, Listener, with_path
from flowgraph.runtime.usage import Usage

_LINES_A_STEP = 5
_MOST_LINES = 200
_SUMMARY_SECONDS = 10.0
_terminal = threading.Lock()  # one live display at a time; other runs write plain lines above it


@contextmanager
def showing_progress(choice: Any, body: Body, tasks: int | None = None) -> Iterator[Sequence[Listener]]:
    """The listeners that show the progress of a run, or of a batch of so many `tasks`, 0 if that is not known."""
    if choice is None or choice is False:
        yield []
    elif choice == "log":
        yield [_Log()]
    elif choice is not True:
        raise ValueError(f"progress must be True, False or 'log', not {choice!r}.")
    else:
        tally = Tally(body, tasks)
        with _display(body, tally) as listeners:
            yield [tally, *listeners]


@contextmanager
def _display(body: Body, tally: Tally) -> Iterator[Sequence[Listener]]:
    if _in_notebook():
        from flowgraph.render.notebook import LiveDiagram

        with _refreshing(LiveDiagram(body).show, tally, 0.5):
            yield []
    elif sys.stderr and sys.stderr.isatty() and _terminal.acquire(blocking=False):
        try:
            from flowgraph.render.terminal import live_display

            with live_display() as show, _refreshing(show or _summarize, tally, 0.1 if show else _SUMMARY_SECONDS):
                yield [] if show else [_FirstLines()]
        finally:
            _terminal.release()
    else:
        with _refreshing(_summarize, tally, _SUMMARY_SECONDS):
            yield [_FirstLines()]


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


@contextmanager
def _refreshing(show: Callable[[Snapshot, bool], None], tally: Tally, seconds: float) -> Iterator[None]:
    """Drawing has a thread of its own, so that its cost does not grow with the events, and a busy loop shows too."""
    ended = threading.Event()

    def refresh() -> None:
        while not ended.wait(seconds):
            show(tally.snapshot(), False)

    # A kernel tells by the context which cell the output belongs to.
    context = contextvars.copy_context()
    thread = threading.Thread(target=context.run, args=[refresh], name="flowgraph-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        show(tally.snapshot(), True)


def _write(line: str) -> None:
    if sys.stderr:
        with suppress(OSError):  # a closed pipe must not fail the step that reports
            sys.stderr.write(line + "\n")


def _summarize(snapshot: Snapshot, last: bool) -> None:
    if snapshot.statuses:
        _write(str(snapshot) if last else f"so far: {snapshot}")


class _Log(Listener):
    """A line for each step that ends."""

    def __init__(self) -> None:
        self._started: dict[tuple[int, int], float] = {}

    def hear(self, entry: Entry, feed: Feed) -> None:
        kind = entry["type"]
        if kind not in ("step_start", "step_end", "step_cut") or entry["kind"] not in WORKING_KINDS:
            return
        step = (id(feed), entry["number"])
        if kind == "step_start":
            self._started[step] = entry["at"]
            return
        seconds = entry["at"] - self._started.pop(step)
        if kind == "step_end" and self._is_wanted(entry):
            usage = Usage.from_dict(entry["usage"]) if "usage" in entry else Usage()
            facts = ["replayed"] if "replayed" in entry else [duration(seconds), *spending(usage)]
            error = f": {one_line(entry['error'])}" if "error" in entry else ""
            _write(f"{with_path(one_line(entry['step']), entry['path'])} {entry['status']} ({', '.join(facts)}){error}")

    def _is_wanted(self, entry: Entry) -> bool:
        return True


class _FirstLines(_Log):
    """Logs the first few times that a step ends in each way. The summaries count the rest."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: Counter[tuple[str, str]] = Counter()
        self._lines: Counter[str] = Counter()

    def _is_wanted(self, entry: Entry) -> bool:
        kind = (entry["step"], entry["status"])
        if self._seen[kind] >= _LINES_A_STEP or self._lines[entry["status"]] >= _MOST_LINES:
            return False
        self._seen[kind] += 1
        self._lines[entry["status"]] += 1
        return True
