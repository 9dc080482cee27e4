"""The scheduler: who runs next, and why.

A `Frame` is one run of one body, and has a `Job` for each node. A job is ready the moment its counter of unmet waits
reaches zero; there are no rounds. A ready agent or function queues for a slot, longest remaining path first. A ready
block starts at once and takes none: it opens more frames and waits for them. That is the only way the graph grows.
While a block opens or ends, no slot is granted, so that the steps it releases compete with those that were waiting.

A frame ends when it has no job queued or running. A job that did not complete releases nothing, so what follows it is
never started, while the rest of the frame goes on. If nothing will catch the failure, the whole run is stopped instead:
queued jobs are dropped, running ones finish, and the frames end from the inside out.

The state is plain lists and counters, because a networkx call for each step would cost more than the step.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from flowgraph.compiler.graph import Body, Node
from flowgraph.runtime.job import Job
from flowgraph.runtime.outcome import FailedInside, Failure, Interrupt
from flowgraph.runtime.slots import Clock

if TYPE_CHECKING:
    from flowgraph.runtime.items import Item
    from flowgraph.runtime.run import Run


class Frame:
    __slots__ = (
        "_active", "_counts", "_priorities", "_schedule", "_unfinished", "_waiter", "base", "body", "cancelled",
        "catches", "caught", "clocks", "depth", "failure", "input", "item", "jobs", "on_end", "outer", "owner", "path",
        "place", "previous", "run", "sinks", "status", "stopped", "tag", "task", "tip",
    )  # fmt: skip

    def __init__(self, body: Body, run: Run, owner: Job | None, input: Any) -> None:
        """Describe the frame. Whoever opens it may change what it inherits, and then calls `start`."""
        self.body = body
        self.run = run
        self.owner = owner
        self.input = input
        self.sinks: Sequence[Node] = body.sinks
        self.status = "running"
        self.failure: Failure | None = None
        self.previous: Frame | None = None  # the round or turn before
        self.catches = False  # its owner goes on if it fails
        self.tag: Callable[[Frame], str] | str = ""  # tells it from its owner's other frames in the store
        self.place: str | None = None
        self.on_end: Callable[[Frame], None] | None = None
        self.jobs: list[Job] = []
        self._waiter: asyncio.Future[None] | None = None
        # `outer` is the scope around it, which a nested flow does not have.
        self.outer = outer = owner.frame if owner and body.owner else None
        self.task: Any = outer.task if outer else input
        self.item: Item | None = outer.item if outer else None
        around = owner.frame if owner else None
        self.caught: bool = around.caught or body.caught if around else False
        self.stopped: bool = around.stopped if around else False
        self.cancelled: bool = owner.cancelled if owner else False
        self.path: tuple[int, ...] = around.path if around else ()
        self.depth: int = around.depth + 1 if around else 0
        self.clocks: tuple[Clock, ...] = owner.clocks if owner else ()
        self.base: float = owner.priority_after if owner else 0.0
        self.tip: Job | None = owner.cause if owner else None  # the last step to end, on the way to here

    def start(self, only: set[Node] | None = None) -> None:
        """Release the first jobs. The caller then calls `run.slots.grant()`, once for all frames opened together."""
        body = self.body
        self._schedule = body.optimized if self.run.optimize and not self.caught else body.written
        # Where a failure is caught the waits stay as written, but the order of ready steps can do no harm.
        self._priorities = (body.optimized if self.run.optimize else body.written).priorities
        self._counts = self._schedule.counts[:]
        self.jobs = [Job(node, self) for node in body.nodes]
        self._unfinished = len(self.jobs if only is None else only)
        if only is not None:
            for job in self.jobs:
                if job.node not in only:
                    job.status = "skipped"
        if self.owner:
            self.owner.adopt(self)
        self.run.count_nodes(self)
        self._active = 1
        if not (self.stopped or self.cancelled):
            for vertex in self._schedule.starts:
                self._release(vertex)
        self._leave()

    def _release(self, vertex: int) -> None:
        if vertex >= len(self.jobs):
            self._advance(vertex)
        elif (job := self.jobs[vertex]).status == "waiting":
            self._active += 1
            job.become_ready(self.base + self._priorities[vertex])

    def _advance(self, vertex: int) -> None:
        counts, nodes, finished = self._counts, len(self.jobs), [vertex]
        for vertex in finished:  # grows as joins finish; a long chain of them would overflow a recursion
            for follower in self._schedule.followers[vertex]:
                counts[follower] -= 1
                if not counts[follower]:
                    if follower < nodes:
                        self._release(follower)
                    else:
                        finished.append(follower)

    def job_ended(self, job: Job) -> None:
        self.tip = job.tip
        if job.status == "completed":
            self._unfinished -= 1
            if not (self.stopped or self.cancelled):
                self._advance(job.node.index)
        self._leave()

    def _leave(self) -> None:
        self._active -= 1
        if self._active:
            return
        if not self._unfinished:
            self.status = "completed"
        else:
            self.status, self.failure = worst(self.jobs, self.caught)
            if self.caught and (self.stopped or self.cancelled):
                self.status = "cancelled"  # some steps were dropped, so a resumed run must not take it for a failure
            if self.catches and self.status == "failed":
                self.run.note_caught(self)
        if self.owner:
            self.owner.tip = self.tip
            if self._waiter or self.owner.watchers or not self.outer:
                self.run.slots.let_block_react(self.run.loop)
        if self.on_end:
            self.on_end(self)
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def stop(self, *, cancel: bool) -> None:
        """Start nothing more here or below. With `cancel`, also cut what is in flight."""
        if self.status != "running":
            return
        self.stopped = True
        self.cancelled |= cancel
        for job in self.jobs:
            if job.status == "queued":
                job.status = "waiting"
                self._leave()
            elif job.status == "running":
                job.stop(cancel=cancel)

    async def ended(self) -> None:
        if self.status == "running":
            if self._waiter is None or self._waiter.done():
                self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter

    async def outcome(self) -> Any:
        """Wait for the frame and give its output, or raise what kept it from completing."""
        self.run.slots.grant()
        await self.ended()
        raise_unless_completed([self])
        return self.output

    @property
    def output(self) -> Any:
        if len(self.sinks) == 1:
            return self.jobs[self.sinks[0].index].value
        return [self.jobs[node.index].value for node in self.sinks]

    def walk(self) -> Iterator[Job]:
        """Every job at any depth, in written order."""
        for job in self.jobs:
            yield job
            for frame in job.frames:
                yield from frame.walk()


def worst(parts: Iterable[Job | Frame], caught: bool) -> tuple[str, Failure | None]:
    """What several outcomes come to. It does not depend on the order in which they ended."""
    first: dict[str, Job | Frame] = {}
    for part in parts:
        first.setdefault(part.status, part)
    # Where a failure will be caught, the rest must finish first, so a pause outranks it.
    order = ("cancelled", "stopped", "paused", "failed") if caught else ("failed", "cancelled", "stopped", "paused")
    return next(((status, first[status].failure) for status in order if status in first), ("cancelled", None))


def raise_unless_completed(frames: Sequence[Frame]) -> None:
    unfinished = [f for f in frames if f.status != "completed" and not (f.catches and f.status == "failed")]
    if unfinished:
        status, failure = worst(unfinished, unfinished[0].caught)
        raise FailedInside(failure) if status == "failed" and failure else Interrupt(status)
