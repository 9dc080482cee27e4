"""Counts what a run, or the runs of a `map`, has done so far. It grows with the flow, never with the items."""

import threading
import time
from collections import Counter
from dataclasses import dataclass, field

from flowgraph.common.usage import Usage
from flowgraph.compiler.graph import Body, Node
from flowgraph.render.text import counted, duration, totals
from flowgraph.runtime.events import Event
from flowgraph.runtime.job import Job
from flowgraph.runtime.run import Run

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
        tasks = [] if self.tasks is None else [f"{self.tasks_ended:,} of {counted(self.tasks, 'task')}"]
        others = [f"{count:,} {status}" for status, count in self.statuses.items() if count and status != "completed"]
        done = f"{counted(self.statuses['completed'], 'step')} done"
        return " · ".join([*tasks, done, *others, *totals(self.usage), duration(self.seconds)])


def does_work(job: Job) -> bool:
    """Whether it is an agent, a function or an approval, as against a block around those."""
    step = job.node.step
    return step.takes_slot or step.kind == "approval"


class Tally:
    """A listener. `snapshot` may be called from another thread."""

    def __init__(self, body: Body, tasks: int | None) -> None:
        self._body = body
        self._tasks = tasks
        self._started = time.monotonic()
        self._lock = threading.Lock()
        self._written = _nodes_of(body)
        self._rows: dict[Node | str, Row] = {}
        self._statuses: Counter[str] = Counter()
        self._running: dict[Job, Row] = {}
        self._fan_outs: set[Job] = set()
        self._runs: set[Run] = set()
        self._sweep_at = 0
        self._runs_ended = 0
        self._usage_of_ended = Usage()

    async def __call__(self, event: Event) -> None:
        if event.job and event.type in ("step_start", "step_end"):
            with self._lock:
                if event.status is None:
                    self._start(event.job)
                else:
                    self._end(event.job, event.status)

    def _start(self, job: Job) -> None:
        run = job.run
        if run not in self._runs and not (run.outer and self in run.outer.listeners):
            self._runs.add(run)
            if len(self._runs) > self._sweep_at:
                self._sweep()
        if job.node.step.fans_out:
            self._fan_outs.add(job)
        elif does_work(job):
            row = self._running[job] = self._row(job.node)
            row.statuses["running"] += 1
            self._statuses["running"] += 1

    def _end(self, job: Job, status: str) -> None:
        if row := self._running.pop(job, None):
            for statuses in (row.statuses, self._statuses):
                statuses["running"] -= 1
                statuses[status] += 1
        elif job in self._fan_outs:
            self._fan_outs.remove(job)
            for key in self._keys_inside(job):
                if key in self._rows:
                    self._rows[key].expected += len(job.frames)

    def _key(self, node: Node) -> Node | str:
        # A plan's steps and the runs that code starts are compiled anew each time, so those go by name.
        return node if node in self._written else node.name

    def _keys_inside(self, fan_out: Job) -> list[Node | str]:
        return [self._key(node) for node in fan_out.node.step.arms[0].nodes]

    def _row(self, node: Node) -> Row:
        key = self._key(node)
        if key not in self._rows:
            if isinstance(key, str) and len(self._rows) >= len(self._written) + _MOST_UNWRITTEN_ROWS:
                key = "other steps"
            once_a_task = (self._tasks or 0) if node.body is self._body else 0
            self._rows.setdefault(key, Row(key if isinstance(key, str) else key.name, expected=once_a_task))
        return self._rows[key]

    def _sweep(self) -> None:
        """Let go of what has ended. Neither a run nor a cancelled step says so in an event."""
        for run in [run for run in self._runs if run.root.status != "running"]:
            self._runs.remove(run)
            self._runs_ended += 1
            self._usage_of_ended += run.usage
        for job in [job for job in (*self._running, *self._fan_outs) if job.status != "running"]:
            self._end(job, job.status)
        self._sweep_at = 2 * len(self._runs) + 64

    def snapshot(self) -> Snapshot:
        with self._lock:
            self._sweep()
            rows = {key: Row(row.name, +row.statuses, row.expected) for key, row in self._rows.items()}
            for job in self._fan_outs:
                for key in self._keys_inside(job):
                    if key in rows:
                        rows[key].expected += len(job.frames)
            usage = sum((run.usage for run in self._runs), self._usage_of_ended)
            seconds = time.monotonic() - self._started
            return Snapshot(rows, +self._statuses, usage, seconds, self._runs_ended, self._tasks)


def _nodes_of(body: Body) -> set[Node]:
    nodes: set[Node] = set()
    bodies = [body]
    for inner in bodies:
        fresh = [node for node in inner.nodes if node not in nodes]
        nodes.update(fresh)
        bodies += [deeper for node in fresh for deeper in node.step.bodies]
    return nodes
