"""The scheduler: who runs next, and why.

A `Frame` is one run of one body, and has a `Job` for each node. A job is ready the moment its counter of unmet waits
reaches zero; there are no rounds. A ready agent or function queues for a slot, longest remaining path first. A ready
block starts at once and takes none: it opens more frames with `Job.open` and waits for them. That is the only way the
graph grows. While a block opens or ends, no slot is granted, so that the steps it releases compete with those waiting.

A frame ends when it has no job queued or running. A job that did not complete releases nothing, so what follows it is
never started, while the rest of the frame goes on. If nothing will catch the failure, the whole run is stopped instead:
queued jobs are dropped, running ones finish, and the frames end from the inside out.

Frames hold jobs and jobs hold frames, so the two share this file. Their state is plain lists and counters, because a
networkx call for each step would cost more than the step.
"""

from __future__ import annotations

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from flowgraph import limits
from flowgraph.common.errors import LimitError, StoreError
from flowgraph.compiler.graph import Body, Node, Step
from flowgraph.compiler.scope import ScopedStep
from flowgraph.runtime.events import Entry
from flowgraph.runtime.items import Rows
from flowgraph.runtime.outcome import Ending, FailedInside, Failure, Interrupt, Status
from flowgraph.runtime.run import Run
from flowgraph.runtime.slots import Clock
from flowgraph.runtime.usage import Usage
from flowgraph.syntax import did_you_mean, nearest
from flowgraph.syntax.names import canonical

T = TypeVar("T")

current_job: ContextVar[Job | None] = ContextVar("flowgraph_job", default=None)


class Runnable(ScopedStep):
    """The run-time half of a step. A step without one, such as `pass`, hands its input on."""

    @property
    def needs_preparing(self) -> bool:
        return type(self).prepare is not Runnable.prepare

    def prepare(self, run: Run) -> None:
        """Raise if the step is bound to fail in this run. Called before any step starts."""

    def run(self, job: Job) -> Awaitable[Any]:
        raise NotImplementedError


def prepare_steps(steps: Iterable[Step], run: Run) -> None:
    for step in steps:
        if isinstance(step, Runnable):
            step.prepare(run)


class FailureKeeper(ABC):
    """Attached to a run whose caught failures must outlast it."""

    @abstractmethod
    def keep_failure(self, job: Job, failure: Failure) -> None: ...


@dataclass(slots=True)
class Item:
    """One item of a fan-out, and where it came from."""

    value: Any
    origins: Mapping[Job, Frame]  # for each `each` that it came through, the frame that it came from
    position: tuple[int, ...]  # in the list, or in each of the lists that were joined
    rows: tuple[tuple[Rows, int], ...] = ()  # the lists that it was taken from, and where
    giver: Job | None = None  # the step whose whole output it is
    sources: tuple[Frame, ...] = ()  # the frames of the fan-outs that it has just come through
    absent: bool = False  # it stands for a step that failed or did not run, and reads as that step does


class Frame:
    __slots__ = (
        "_active", "_counts", "_priorities", "_schedule", "_unfinished", "_waiter", "base", "body", "cancelled",
        "clocks", "depth", "failure", "input", "item", "jobs", "last_finished", "number", "outer", "owner",
        "owner_catches", "path", "place", "previous", "run", "sinks", "status", "stopped", "tag", "task", "under_catch",
    )  # fmt: skip

    def __init__(self, body: Body, run: Run, owner: Job | None, input: Any) -> None:
        """Blocks use `Job.open`. Only a run's first frame is made directly, and then started with `start`."""
        self.body = body
        self.run = run
        self.owner = owner
        self.input = input
        self.sinks: Sequence[Node] = body.sinks
        self.status: Status = "running"
        self.failure: Failure | None = None
        self.previous: Frame | None = None  # the round or turn before
        self.owner_catches = False  # its owner goes on if it fails
        self.tag = ""  # tells it from its owner's other frames in the store, unless it is an item
        self.place: str | None = None  # `durable/places.py` keeps its answer here
        self.jobs: list[Job] = []  # none until it starts, and so none in a run that was refused
        self.number = 0
        self._waiter: asyncio.Future[None] | None = None
        # `outer` is the scope around it, which a nested flow does not have.
        self.outer = outer = owner.frame if owner and body.owner else None
        self.task: Any = outer.task if outer else input
        self.item: Item | None = outer.item if outer else None
        around = owner.frame if owner else None
        # A failure here does not end the run, because a block or a function around it may go on from that.
        self.under_catch: bool = around.under_catch or body.caught if around else False
        self.stopped: bool = around.stopped if around else False
        self.cancelled: bool = owner.cancelled if owner else False
        self.path: tuple[int, ...] = around.path if around else ()
        self.depth: int = around.depth + 1 if around else 0
        self.clocks: tuple[Clock, ...] = owner.clocks if owner else ()
        self.base: float = owner.priority_after if owner else 0.0
        # The last step to finish on the way to here, which is what a diagram's critical path is drawn from.
        self.last_finished: Job | None = owner.cause if owner else None

    def keep_to_targets(self) -> set[Node] | None:
        """Make the run's `targets` the frame's last steps, and give the steps that they need. `None` is all."""
        targets, exports = self.run.options.targets, self.body.exports
        if not targets:
            return None
        for target in targets:
            if canonical(target) not in exports:
                raise ValueError(f"The target '{target}' is not in the flow." + did_you_mean(nearest(target, exports)))
        self.sinks = list(dict.fromkeys(exports[canonical(target)] for target in targets))
        return {node for sink in self.sinks for node in (sink, *sink.ancestors())}

    def start(self, only: set[Node] | None = None) -> None:
        body, run = self.body, self.run
        optimize = run.options.optimize is not False
        self._schedule = body.optimized if optimize and not self.under_catch else body.written
        # Where a failure is caught the waits stay as written, but the order of ready steps can do no harm.
        self._priorities = (body.optimized if optimize else body.written).priorities
        self._counts = self._schedule.counts[:]
        self.jobs = [Job(node, self) for node in body.nodes]
        self._unfinished = len(self.jobs if only is None else only)
        if only is not None:
            for job in self.jobs:
                if job.node not in only:
                    job.status = "skipped"
        if self.owner:
            self.owner.adopt(self)
        if not self.outer:
            run.stop, run.fails_outer = self.stop, run.is_step and not self.under_catch
        self._count_steps()
        if run.feeds:
            run.send(self.opening())
        self._active = 1
        if not (self.stopped or self.cancelled):
            for vertex in self._schedule.starts:
                self._release(vertex)
        self._leave()
        run.slots.grant_soon(run.loop)

    def _count_steps(self) -> None:
        outermost = self.run.outermost
        self.number = outermost.steps_opened
        outermost.steps_opened += len(self.jobs)
        if (too_many := outermost.steps_opened > limits.nodes) or self.depth > limits.nesting:
            name, what = ("nodes", "has too many nodes") if too_many else ("nesting", "nests too deeply")
            self.stopped = True
            outermost.fail((self.owner or self.jobs[0]).blame(LimitError(limits.past(name, f"The run {what}"))))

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
        self.last_finished = job.last_finished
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
            self.status, self.failure = worst(self.jobs, self.under_catch)
            if self.under_catch and (self.stopped or self.cancelled):
                self.status = "cancelled"  # some steps were dropped, so a resumed run must not take it for a failure
            if self.owner_catches and self.status == "failed":
                self._note_caught()
        run, owner = self.run, self.owner
        if run.feeds:
            run.send(self.closing())
        wakes_block = self.wake()
        if owner:
            owner.last_finished = self.last_finished
            for watcher in owner.watchers:
                watcher(self)
            if wakes_block or owner.watchers:
                run.slots.let_block_react(run.loop)

    def _note_caught(self) -> None:
        """List a failure that a block goes on from, and keep it, so that a resume does not repeat what follows."""
        assert self.failure
        for run in self.run.outward():
            run.caught_failures.append(self.failure)
        for job in self.walk():
            if job.status == "failed" and job.failure and (keeper := job.run.attached.get(FailureKeeper)):
                keeper.keep_failure(job, job.failure)

    def stop(self, cancel: bool) -> None:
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
                job.stop(cancel)

    async def ended(self) -> None:
        """Wait until the frame ends, or until `wake` is called."""
        if self.status == "running":
            if self._waiter is None or self._waiter.done():
                self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter

    def wake(self) -> bool:
        """End the wait in `ended`, and say whether there was one."""
        if self._waiter is None or self._waiter.done():
            return False
        self._waiter.set_result(None)
        return True

    async def outcome(self) -> Any:
        """Wait for the frame and give its output, or raise what kept it from completing."""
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

    def opening(self) -> Entry:
        """Its entry `frame_start`."""
        body, owner = self.body, self.owner
        entry: Entry = {"type": "frame_start", "frame": self.number, "path": self.path, "steps": body.layout}
        if owner:
            entry["owner"] = owner.number
            if body in (written := owner.node.step.bodies):
                entry["arm"] = written.index(body)
        if body.title:
            entry["title"] = body.title
        if body.item_name and self.item:
            entry["item"] = self.item.value
            if self.item.sources:
                entry["sources"] = [source.number for source in self.item.sources]
        if self.previous:
            entry["previous"] = self.previous.number
        return entry

    def closing(self) -> Entry:
        """Its entry `frame_end`."""
        return {"type": "frame_end", "frame": self.number, "status": self.status}


class Job:
    """One run of one node: its task, its slot and its outcome."""

    # Defaults live on the class, so that a plain step pays only for what it sets.
    status: Status = "waiting"
    value: Any = None
    failure: Failure | None = None
    priority = 0.0
    started: float | None = None
    ended: float | None = None
    usage = Usage()
    truncated = False  # its output was cut at the user's own limit on tokens
    replayed = False  # its work came from the store
    frames: Sequence[Frame] = ()
    log: Sequence[Entry] = ()  # prompts, replies, tool calls, retries and handoffs
    cause: Job | None = None  # the step whose end made it ready
    last_finished: Job | None = None  # the job itself once it has ended, or for a block the last step to end inside it
    clocks: tuple[Clock, ...] = ()
    cancelled = False
    watchers: Sequence[Callable[[Frame | None], None]] = ()  # told of each of its frames that ends, and then of its end

    _attached: Mapping[type, Any] = {}
    _task: asyncio.Task[None] | None = None
    _holding = False
    _lent = 0
    _excused = 0
    _ticking = False
    _timed_out = False
    _waits: Sequence[asyncio.Future[Any]] = ()

    def __init__(self, node: Node, frame: Frame) -> None:
        self.node = node
        self.frame = frame
        self.run = frame.run
        self.slots = frame.run.slots

    @property
    def number(self) -> int:
        return self.frame.number + self.node.index

    @property
    def input(self) -> Any:
        parents, jobs = self.node.parents, self.frame.jobs
        if len(parents) == 1:
            return jobs[parents[0].index].value
        return [jobs[parent.index].value for parent in parents] if parents else self.frame.input

    @property
    def item(self) -> Any:
        """The innermost item that it runs for, through nested flows too."""
        frame: Frame | None = self.frame
        while frame and not frame.item:
            frame = frame.owner.frame if frame.owner else None
        return frame.item.value if frame and frame.item else None

    @property
    def priority_after(self) -> float:
        return max(0.0, self.priority - self.node.step.weight) if self.priority else 0.0

    def attach(self, thing: T) -> T:
        """Keep something for later readers, who `find` it by its type."""
        self._attached = {**self._attached, type(thing): thing}
        return thing

    def find(self, kind: type[T]) -> T | None:
        found: T | None = self._attached.get(kind)
        return found

    # Growing the graph.

    def open(self, body: Body, input: Any, item: Item | None = None, *, clocks: Iterable[Clock] = ()) -> Frame:
        """Start a frame of one of the block's bodies: for an item, or else after the job's last frame.

        If the block `repeats` or `takes_turns`, the frame is a round, whose number joins its path.
        """
        frame, step = Frame(body, self.run, self, input), self.node.step
        frame.owner_catches = body.caught and not step.takes_turns
        if item:
            frame.item = item
            frame.path += item.position
            # An item that was handed on from a fan-out still running was made ready by its own last step there.
            before = item.sources[-1].last_finished if item.sources else None
            if before and (before.ended or 0) > (self.started or 0):
                frame.last_finished = before
        else:
            self.follow_on(frame)
            frame.clocks += tuple(clocks)
            if step.repeats or step.takes_turns:
                frame.path += (len(self.frames),)
                frame.tag = f"round:{len(self.frames)}"
        frame.start()
        return frame

    def follow_on(self, frame: Frame) -> None:
        """Make a frame that has not started the successor of the job's last one."""
        frame.previous, frame.last_finished = self.frames[-1] if self.frames else None, self.last_finished

    def adopt(self, frame: Frame) -> None:
        if not isinstance(self.frames, list):
            self.frames = []
        self.frames.append(frame)

    # Saying what happens.

    def entry(self, kind: str, at: float, facts: Mapping[str, Any]) -> Entry:
        node, frame = self.node, self.frame
        return {
            "type": kind, "at": at, "number": frame.number + node.index, "frame": frame.number, "step": node.name,
            "kind": node.step.kind, "path": frame.path, **facts,
        }  # fmt: skip

    def tell(self, kind: str, **facts: Any) -> None:
        """Send an entry to whoever listens now."""
        if self.run.feeds:
            self.run.send(self.entry(kind, self.run.clock(), facts))

    def note(self, kind: str, **facts: Any) -> None:
        """As `tell`, and also keep the entry for the result's trace."""
        if not isinstance(self.log, list):
            self.log = []
        self.log.append(entry := self.entry(kind, self.run.clock(), facts))
        if self.run.feeds:
            self.run.send(entry.copy())

    def opening(self) -> Entry:
        """Its entry `step_start`."""
        facts = self._traits()
        if self.cause:
            facts["cause"] = self.cause.number
        return self.entry("step_start", (self.started or 0) - self.run.outermost.started, facts)

    def closing(self, status: Status) -> Entry:
        """Its entry `step_end`, or `step_cut` if it was cancelled."""
        facts = self._traits()
        facts["status"] = status
        if status == "completed":
            facts["output"] = self.value
        if failure := self.failure:
            facts["error"] = failure.error
            facts["error_type"] = failure.exception and type(failure.exception).__name__
        if self.usage.calls:
            facts["usage"] = self.usage.to_dict()
        if self.truncated:
            facts["truncated"] = True
        if self.replayed:
            facts["replayed"] = True
        at = (self.ended or self.started or 0) - self.run.outermost.started
        return self.entry("step_cut" if status == "cancelled" else "step_end", at, facts)

    def _traits(self) -> Entry:
        step = self.node.step
        return {"block": True, "is_shown": False} if step.exports else {} if step.shown else {"is_shown": False}

    async def keep_pace(self, *, starting: bool = True) -> None:
        """Wait while a stream's reader is behind, so that no work is done that nobody may want."""
        for reader in self.run.readers:
            while reader.is_behind(starting=starting):
                if starting:
                    await self.wait(reader.has_read(), queued=True)
                else:  # a reply that is under way goes on when the run is stopped
                    with self.off_the_clock():
                        await reader.has_read()

    # Running.

    def become_ready(self, priority: float) -> None:
        frame = self.frame
        self.priority = priority
        self.cause = self.last_finished = frame.last_finished
        self.clocks = frame.clocks
        if self.node.step.takes_slot:
            self.status = "queued"
            self.slots.ask(self, priority)
        else:
            self._launch()
            self.slots.let_block_react(self.run.loop)

    def take(self) -> bool:
        if self.status != "queued":
            return False
        if seconds := self.run.options.step_timeout:
            self.clocks = (*self.clocks, Clock(seconds, self._time_out))
        self._hold()
        self._launch()
        return True

    def _launch(self) -> None:
        self.status = "running"
        # Each step starts from the caller's context, so that none sees the context variables of the one before.
        self._task = self.run.loop.create_task(self._execute(), context=self.run.context.copy())

    async def _execute(self) -> None:
        run, step = self.run, self.node.step
        current_job.set(self)
        status: Ending = "completed"
        try:
            if run.readers and step.takes_slot:
                await self.keep_pace()
            if self.cancelled:
                raise Interrupt("cancelled")
            self.started = run.loop.time()
            if run.feeds:
                run.send(self.opening())
            self.value = await step.run(self) if isinstance(step, Runnable) else self.input
        except BaseException as error:
            status = self._classify(error)
        self.ended = run.loop.time()
        if self.frames:
            await self._outlive_frames()
        if run.feeds and self.started is not None:
            run.send(self.closing(status))
        self.status = status
        self._task = None
        if step.takes_slot:
            self.last_finished = self
        freed = self._let_go()
        if self.watchers:
            for watcher in self.watchers:
                watcher(None)
            self.slots.let_block_react(run.loop)
        self.frame.job_ended(self)
        self.slots.grant(freed)

    def _classify(self, error: BaseException) -> Ending:
        if self._timed_out:
            error = TimeoutError(f"no result within the step_timeout of {self.run.options.step_timeout:g} s")
        elif isinstance(error, Interrupt):
            return error.status
        elif self.cancelled and isinstance(error, asyncio.CancelledError):
            return "cancelled"
        elif isinstance(error, KeyboardInterrupt | asyncio.CancelledError) and self._is_shutdown(error):
            self.run.outermost.cancel(error)
            return "cancelled"
        self.failure = error.failure if isinstance(error, FailedInside) else self.blame(error)
        if isinstance(error, StoreError | LimitError):
            self.run.outermost.fail(self.failure)
        elif not self.frame.under_catch:
            self.run.fail(self.failure)
        return "failed"

    def _is_shutdown(self, error: BaseException) -> bool:
        """Ctrl-C, or the loop cancelling all its tasks, as against a step that let a `CancelledError` escape."""
        return isinstance(error, KeyboardInterrupt) or bool(self._task and self._task.cancelling())

    def blame(self, error: BaseException) -> Failure:
        return Failure(self.node.name, self.item, self.run.redaction.describe(error), self.frame.path, error)

    async def _outlive_frames(self) -> None:
        try:
            for frame in self.frames:
                if frame.status == "running":
                    self.slots.grant(self._let_go())
                    await frame.ended()
        except asyncio.CancelledError:
            pass  # it has its outcome, and its own frame must still hear of it

    # Stopping.

    def _time_out(self) -> None:
        self._timed_out = True
        self.stop(cancel=True)

    def stop(self, cancel: bool) -> None:
        for frame in self.frames:
            frame.stop(cancel)
        for waiting in self._waits:
            waiting.cancel()
        if cancel and not self.cancelled:
            self.cancelled = True
            # A task cancelled before its first line would never report back, so that one reads the flag instead.
            if self._task and self.started is not None:
                self._task.cancel()

    def check_not_stopped(self) -> None:
        """Called before a step starts a further call of its own."""
        if self.frame.stopped or self.cancelled:
            raise Interrupt("cancelled")

    async def wait(self, waiting: Awaitable[T], *, queued: bool = False) -> T:
        """Wait, but no longer than the run lasts. Time spent `queued` does not count against timeouts."""
        future = asyncio.ensure_future(waiting)
        self._waits = (*self._waits, future)
        if self.frame.stopped:
            future.cancel()
        try:
            with self.off_the_clock() if queued else nullcontext():
                return await future
        except asyncio.CancelledError:
            if not self.cancelled:
                self.check_not_stopped()
            raise
        finally:
            self._waits = tuple(other for other in self._waits if other is not future)

    # Budgets.

    def admit_call(self) -> None:
        """Count a model call that is about to be sent, or end the run whose budget forbids it."""
        budgets = [(run, run.budget) for run in self.run.outward() if run.budget]
        for run, budget in reversed(budgets):
            if refusal := budget.refusal():
                run.fail(self.blame(refusal))
                raise Interrupt("cancelled")
        for _, budget in budgets:
            budget.calls += 1

    def spend(self, usage: Usage, estimate: float | None = None) -> None:
        """Budgets are charged the `estimate` where the cost is unknown."""
        self.usage += usage
        for run in self.run.outward():
            run.usage += usage
            if run.budget:
                run.budget.spend(estimate if usage.cost is None else usage.cost)
        if self.run.feeds:
            self.tell("usage", usage=usage.to_dict())

    # Its slot, and the clocks that run while it holds one.

    def _hold(self) -> None:
        self._holding = True
        if self.clocks:
            self._sync_clocks()

    def _let_go(self) -> int:
        if not self._holding:
            return 0
        self._holding = False
        if self.clocks:
            self._sync_clocks()
        return 1

    def _sync_clocks(self) -> None:
        ticking = self._holding and not self._excused
        if ticking != self._ticking:
            self._ticking = ticking
            for clock in self.clocks:
                (clock.start if ticking else clock.pause)(self.run.loop)

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """For a wait that is not the step's doing, and does not count against timeouts."""
        self._excused += 1
        self._sync_clocks()
        try:
            yield
        finally:
            self._excused -= 1
            self._sync_clocks()

    @contextmanager
    def lending_slot(self) -> Iterator[None]:
        """Give the slot up while a nested run goes on. `regain_slot` follows."""
        self._lent += 1
        self.slots.grant(self._let_go())
        try:
            yield
        finally:
            self._lent -= 1

    async def regain_slot(self) -> None:
        if self._wants_slot_back and not self.cancelled:
            ticket = _Return(self)
            self.slots.ask(ticket, math.inf)
            self.slots.grant()
            await ticket.granted

    @property
    def _wants_slot_back(self) -> bool:
        return self.node.step.takes_slot and self.ended is None and not (self._lent or self._holding)


class _Return:
    """The ticket of a step that comes back from a nested run."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.slots = job.slots
        self.granted: asyncio.Future[None] = job.run.loop.create_future()

    def take(self) -> bool:
        if self.granted.done():
            return False
        self.granted.set_result(None)
        # Meanwhile another of its tool calls may have started a nested run, or come back first.
        wanted = self.job._wants_slot_back
        if wanted:
            self.job._hold()
        return wanted


def worst(parts: Iterable[Job | Frame], under_catch: bool) -> tuple[Ending, Failure | None]:
    """What several outcomes come to. It does not depend on the order in which they ended."""
    first: dict[str, Job | Frame] = {}
    for part in parts:
        first.setdefault(part.status, part)
    # Where a failure will be caught, the rest must finish first, so a pause outranks it.
    order: tuple[Ending, ...] = ("cancelled", "stopped", "paused")
    order = (*order, "failed") if under_catch else ("failed", *order)
    return next(((status, first[status].failure) for status in order if status in first), ("cancelled", None))


def raise_unless_completed(frames: Sequence[Frame]) -> None:
    unfinished = [f for f in frames if f.status != "completed" and not (f.owner_catches and f.status == "failed")]
    if unfinished:
        status, failure = worst(unfinished, unfinished[0].under_catch)
        raise FailedInside(failure) if status == "failed" and failure else Interrupt(status)
