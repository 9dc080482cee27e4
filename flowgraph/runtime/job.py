"""One run of one node: its task, its slot and its outcome."""

from __future__ import annotations

import asyncio
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

from flowgraph.common.errors import LimitError, StoreError
from flowgraph.common.usage import Usage
from flowgraph.compiler.graph import Node
from flowgraph.runtime.events import Event
from flowgraph.runtime.outcome import FailedInside, Failure, Interrupt
from flowgraph.runtime.slots import Clock

if TYPE_CHECKING:
    from flowgraph.runtime.frame import Frame

T = TypeVar("T")
current_job: ContextVar[Job | None] = ContextVar("flowgraph_job", default=None)


class Job:
    """`status` goes from `waiting` through `queued` and `running` to how it ended. `skipped` is outside `targets`."""

    # Defaults live on the class, so that a plain step pays only for what it sets.
    status = "waiting"
    value: Any = None
    failure: Failure | None = None
    priority = 0.0
    started: float | None = None
    ended: float | None = None
    usage = Usage()
    truncated = False  # its output was cut at the user's own limit on tokens
    replayed = False  # its work came from the store
    frames: Sequence[Frame] = ()
    log: Sequence[dict[str, Any]] = ()  # prompts, replies, tool calls, retries and handoffs
    detail: Any = None  # whatever its step keeps for later readers
    key: bytes | None = None  # under which its failure is stored if that is caught
    cause: Job | None = None  # the step whose end made it ready
    tip: Job | None = None  # itself once it ends, or for a block the last step to end inside it
    clocks: tuple[Clock, ...] = ()
    cancelled = False
    started_runs: Counter[str] | None = None
    watchers: Sequence[Callable[[Frame | None], None]] = ()  # told of each item that ends, and then of the job's end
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
    def input(self) -> Any:
        parents, jobs = self.node.parents, self.frame.jobs
        if len(parents) == 1:
            return jobs[parents[0].index].value
        return [jobs[parent.index].value for parent in parents] if parents else self.frame.input

    @property
    def priority_after(self) -> float:
        return max(0.0, self.priority - self.node.step.weight) if self.priority else 0.0

    def note(self, kind: str, **facts: Any) -> None:
        """Add to the step's log, which results and the viewer show."""
        if not isinstance(self.log, list):
            self.log = []
        self.log.append({"type": kind, "time": self.run.loop.time() - self.run.top.started, **facts})

    async def emit(self, kind: str, **facts: Any) -> None:
        event = Event(kind, self.node.name, self.frame.path, self.node.step.kind, job=self, **facts)
        for listener in self.run.listeners:
            await listener(event)

    async def report(self, kind: str, **facts: Any) -> None:
        """Both log and emit."""
        self.note(kind, **facts)
        if self.run.listeners:
            await self.emit(kind, **facts)

    def adopt(self, frame: Frame) -> None:
        if not isinstance(self.frames, list):
            self.frames = []
        self.frames.append(frame)

    def become_ready(self, priority: float) -> None:
        frame = self.frame
        self.priority = priority
        self.cause = self.tip = frame.tip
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
        if self.run.step_timeout:
            self.clocks = (*self.clocks, Clock(self.run.step_timeout, self._time_out))
        self._hold()
        self._launch()
        return True

    def _hold(self) -> None:
        self._holding = True
        if self.clocks:
            self._sync_clocks()

    def _sync_clocks(self) -> None:
        ticking = self._holding and not self._excused
        if ticking != self._ticking:
            self._ticking = ticking
            for clock in self.clocks:
                (clock.start if ticking else clock.pause)(self.run.loop)

    def _let_go(self) -> int:
        if not self._holding:
            return 0
        self._holding = False
        if self.clocks:
            self._sync_clocks()
        return 1

    def _launch(self) -> None:
        self.status = "running"
        # Each step starts from the caller's context, so that none sees the context variables of the one before.
        self._task = self.run.loop.create_task(self._execute(), context=self.run.context.copy())

    async def _execute(self) -> None:
        run = self.run
        current_job.set(self)
        self.started = run.loop.time()
        try:
            if self.cancelled:
                raise Interrupt("cancelled")
            if run.listeners:
                await self.emit("step_start")
            self.value = await self.node.step.run(self)
            status = "completed"
        except BaseException as error:
            status = self._classify(error)
        self.ended = run.loop.time()
        if self.frames or run.listeners:
            await self._wind_up(status)
        self.status = status
        self._task = None
        if self.node.step.takes_slot:
            self.tip = self
        freed = self._let_go()
        for watcher in self.watchers:
            watcher(None)
        self.frame.job_ended(self)
        self.slots.grant(freed)

    def _classify(self, error: BaseException) -> str:
        if self._timed_out:
            error = TimeoutError(f"no result within the step_timeout of {self.run.step_timeout:g} s")
        elif isinstance(error, Interrupt):
            return error.status
        elif self.cancelled and isinstance(error, asyncio.CancelledError):
            return "cancelled"
        elif isinstance(error, KeyboardInterrupt | asyncio.CancelledError) and self._is_shutdown(error):
            self.run.top.cancel(error)
            return "cancelled"
        self.failure = error.failure if isinstance(error, FailedInside) else self.blame(error)
        if isinstance(error, StoreError | LimitError):
            self.run.top.fail(self.failure)
        elif not self.frame.caught:
            self.run.fail(self.failure)
        return "failed"

    def _is_shutdown(self, error: BaseException) -> bool:
        """Ctrl-C, or the loop cancelling all its tasks, as against a step that let a `CancelledError` escape."""
        return isinstance(error, KeyboardInterrupt) or bool(self._task and self._task.cancelling())

    @property
    def item(self) -> Any:
        """The innermost item that it runs for, through nested flows too."""
        frame: Frame | None = self.frame
        while frame and not frame.item:
            frame = frame.owner.frame if frame.owner else None
        return frame.item.value if frame and frame.item else None

    def blame(self, error: BaseException) -> Failure:
        return Failure(self.node.name, self.item, self.run.redaction.describe(error), self.frame.path, error)

    async def _wind_up(self, status: str) -> None:
        """Outlive what it opened, and say that it ended."""
        try:
            for frame in self.frames:
                if frame.status == "running":
                    self.slots.grant(self._let_go())
                    await frame.ended()
            if self.run.listeners and status != "cancelled":
                error = self.failure.error if self.failure else None
                await self.emit("step_end", status=status, output=self.value, error=error, truncated=self.truncated)
        except asyncio.CancelledError:
            pass  # it has its outcome, and the frame must still hear of it

    def _time_out(self) -> None:
        self._timed_out = True
        self.stop(cancel=True)

    def stop(self, *, cancel: bool) -> None:
        for frame in self.frames:
            frame.stop(cancel=cancel)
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
