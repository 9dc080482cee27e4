"""Counts what a run, or the runs of a `map`, has done so far. It grows with the flow, never with the items."""

import threading
import time
from collections import Counter
from dataclasses import dataclass, field

from flowgraph.compiler.graph import Body, Node
from flowgraph.render.text import counted, duration, totals
from flowgraph.runtime.events import Entry, Feed, Listener
from flowgraph.runtime.usage import Usage

WORKING_KINDS = ("agent", "function", "approval", "memory")  # as against the blocks around those

_MOST_UNWRITTEN_ROWS = 200


@dataclass(slots=True)
class Row:
    """One step, over all its items, rounds and tasks."""

    name: str
    statuses: Counter[str] = field(default_factory=Counter)
    expected: int = 0  # the tasks of a map, or the items that its fan-outs have opened

    @property
    def ended(self) -> int:
        return self.statuses.total() - self.statuses["running"]

    @property
    def total(self) -> int:
        return max(self.expected, self.statuses.total())


@dataclass(frozen=True, slots=True)
class Snapshot:
    rows: dict[Node | str, Row]
    statuses: Counter[str]  # of all steps
    usage: Usage
    seconds: float
    tasks_ended: int
    tasks: int | None

    def __str__(self) -> str:
        ended = (
            f"{self.tasks_ended:,} of {counted(self.tasks, 'task')}"
            if self.tasks
            else counted(self.tasks_ended, "task")
        )
        tasks = [] if self.tasks is None else [ended]
        others = [f"{count:,} {status}" for status, count in self.statuses.items() if count and status != "completed"]
        done = f"{counted(self.statuses['completed'], 'step')} done"
        return " · ".join([*tasks, done, *others, *totals(self.usage), duration(self.seconds)])


@dataclass(slots=True)
class _Running:
    """What is under way in one run, by number. A body or a node is `None` where it is not in the flow as written."""

    bodies: dict[int, Body | None] = field(default_factory=dict)
    steps: dict[int, tuple[Node | None, Row | None]] = field(default_factory=dict)


class Tally(Listener):
    """`tasks` is the size of a batch, or 0 where that is not known. `snapshot` may be called from another thread."""

    def __init__(self, body: Body, tasks: int | None) -> None:
        self._body = body
        self._tasks = tasks
        self._started = time.monotonic()
        self._lock = threading.Lock()
        self._most_rows = len(_nodes_of(body)) + _MOST_UNWRITTEN_ROWS
        self._rows: dict[Node | str, Row] = {}
        self._statuses: Counter[str] = Counter()
        self._expected: Counter[Node | str] = Counter()
        self._runs: dict[int, _Running] = {}  # by the id of its feed
        self._runs_ended = 0
        self._usage = Usage()

    def hear(self, entry: Entry, feed: Feed) -> None:
        kind = entry["type"]
        if kind == "token":
            return
        with self._lock:
            if kind == "run_start":
                self._runs[id(feed)] = _Running()
            elif (run := self._runs.get(id(feed))) is None:
                return  # from a step that outlived its run
            elif kind == "step_start":
                self._start(run, entry)
            elif kind in ("step_end", "step_cut"):
                self._end(run, entry["number"], entry["status"])
            elif kind == "frame_start":
                self._open(run, entry)
            elif kind == "frame_end":
                del run.bodies[entry["frame"]]
            elif kind == "usage":
                self._usage += Usage.from_dict(entry["usage"])
            elif kind == "run_end":
                for number in list(run.steps):
                    self._end(run, number, "cancelled")
                del self._runs[id(feed)]
                self._runs_ended += entry["status"] != "cancelled"

    def _open(self, run: _Running, entry: Entry) -> None:
        # A plan's steps and the runs that code starts are compiled anew each time, so those go by name.
        body: Body | None = self._body
        if entry.get("owner") in run.steps:
            owner = run.steps[entry["owner"]][0]
            body = owner.step.bodies[entry["arm"]] if owner and "arm" in entry else None
        run.bodies[entry["frame"]] = body
        if "item" in entry:
            self._expected.update(body.nodes if body else (self._fitting(step["name"]) for step in entry["steps"]))

    def _start(self, run: _Running, entry: Entry) -> None:
        body = run.bodies[entry["frame"]]
        node = body.nodes[entry["number"] - entry["frame"]] if body else None
        row = None
        if entry["kind"] in WORKING_KINDS:
            key = node or self._fitting(entry["step"])
            if (row := self._rows.get(key)) is None:
                once_a_task = (self._tasks or 0) if body is self._body else 0
                row = self._rows[key] = Row(key if isinstance(key, str) else key.name, expected=once_a_task)
            row.statuses["running"] += 1
            self._statuses["running"] += 1
        run.steps[entry["number"]] = node, row

    def _end(self, run: _Running, number: int, status: str) -> None:
        if row := run.steps.pop(number)[1]:
            for statuses in (row.statuses, self._statuses):
                statuses["running"] -= 1
                statuses[status] += 1

    def _fitting(self, name: str) -> str:
        is_known = name in self._rows or name in self._expected
        return name if is_known or max(len(self._rows), len(self._expected)) < self._most_rows else "other steps"

    def snapshot(self) -> Snapshot:
        with self._lock:
            rows = {key: Row(r.name, +r.statuses, r.expected + self._expected[key]) for key, r in self._rows.items()}
            seconds = time.monotonic() - self._started
            return Snapshot(rows, +self._statuses, self._usage, seconds, self._runs_ended, self._tasks)


def _nodes_of(body: Body) -> set[Node]:
    nodes: set[Node] = set()
    bodies = [body]
    for inner in bodies:
        fresh = [node for node in inner.nodes if node not in nodes]
        nodes.update(fresh)
        bodies += [deeper for node in fresh for deeper in node.step.bodies]
    return nodes
