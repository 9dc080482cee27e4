"""What a box says about a run."""

import textwrap
from collections.abc import Collection
from statistics import median

from flowgraph.render.outline import Facts
from flowgraph.render.picture import Line
from flowgraph.render.text import MARKS, counted, duration, one_line, spending

_COLOURS = {"failed": "failed", "completed": "completed", "running": "running", "skipped": "muted", "waiting": "muted"}
_WORDS = {"completed": "done", "skipped": "not run", "paused": "awaits approval"}
_MOST_ERRORS = 4
_MOST_PLACES = 8


def status_of(facts: Facts) -> str:
    """A part with many runs is not called failed while others of them did well: its failures are listed beside it."""
    statuses = facts.statuses
    order = ("running", "paused", "stopped", "completed", "failed", "cancelled", "waiting", "skipped")
    return next(status for status in order if statuses[status])


def status_line(status: str, text: str) -> Line:
    return Line(f"{MARKS[status]} {text}", _COLOURS.get(status, "halted"))


def fact_lines(facts: Facts) -> list[Line]:
    runs = facts.statuses.total()
    lines = []
    for status in sorted(facts.statuses, key=lambda status: (status != "completed", status)):
        count = f"{facts.statuses[status]:,} " if runs > 1 else ""
        time = f" · {duration(facts.seconds[0])}" if runs == 1 and facts.seconds and status != "paused" else ""
        lines.append(status_line(status, count + _WORDS.get(status, status) + time))
    if runs > 1 and (seconds := facts.seconds):
        typical, longest = duration(median(seconds)), duration(max(seconds))
        lines.append(Line(f"{typical} each" if typical == longest else f"median {typical} · max {longest}"))
    events = [_event(name, count, runs) for name, count in facts.events.items()]
    return lines + [Line(" · ".join(words)) for words in (spending(facts.usage), events) if words]


def _event(name: str, count: int, runs: int) -> str:
    if name in ("replayed", "truncated"):
        return name if runs == 1 else f"{count:,} {name}"
    return counted(count, name).replace("retrys", "retries")


def error_lines(error: str) -> list[Line]:
    return [Line(line, "failed") for line in textwrap.wrap(one_line(error, 130), 36)]


def failure_lines(failures: Collection[tuple[str, str]]) -> list[Line]:
    """The first few errors, each once, over the places at which it came."""
    places: dict[str, list[str]] = {}
    for place, error in failures:
        places.setdefault(error, []).append(place)
    errors = list(places)[:_MOST_ERRORS]
    listed = {error: places[error][: _MOST_PLACES // len(errors)] for error in errors}
    lines = []
    for error, some in listed.items():
        lines += [*error_lines(error), *(Line(f"• {one_line(place, 38)}", "text") for place in some)]
    more = len(failures) - sum(map(len, listed.values()))
    return lines + [Line(f"and {more:,} more")] * bool(more)
