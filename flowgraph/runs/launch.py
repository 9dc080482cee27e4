"""Starts a run and sees it to its end: the one path under `run`, `stream`, `map`, `resume`, tools and nested flows."""

from __future__ import annotations

import asyncio
import contextvars
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from flowgraph.common import plugins
from flowgraph.common.errors import LimitError, StoreError, describe
from flowgraph.compiler.graph import Body, Node
from flowgraph.durable.cache import Cache
from flowgraph.durable.places import frame_place
from flowgraph.durable.refusals import EditError
from flowgraph.durable.run_rows import Seat
from flowgraph.durable.stored_call import StoredCall
from flowgraph.durable.work import current_work
from flowgraph.runs.interrupted import carrying_on
from flowgraph.runs.result import RunResult, SetupError, how_to_resume
from flowgraph.runs.tracer import Tracer
from flowgraph.runtime.bridge import blocks_outer_loop, enclosing_job, on_loop
from flowgraph.runtime.events import Feed, Listener
from flowgraph.runtime.executors import in_worker, on_thread
from flowgraph.runtime.options import Options
from flowgraph.runtime.outcome import Failure, Interrupt
from flowgraph.runtime.run import Allowance, Run
from flowgraph.runtime.scheduler import Frame, Job, prepare_steps, raise_unless_completed
from flowgraph.runtime.slots import Clock
from flowgraph.store.opening import Lease, leased
from flowgraph.values.digests import digest

R = TypeVar("R", bound=RunResult)
T = TypeVar("T")

_CANCEL_SECONDS = 1.0


class _RunsStarted(Counter[str]):
    """Attached to a job, to number the equal runs that it starts."""


@dataclass(frozen=True, slots=True)
class InBatch:
    """What a task gets from its batch, in place of opening its own."""

    seat: Seat
    store: Lease | None
    cache: Lease | None


@dataclass
class Program(Generic[R]):
    """A compiled flow that can be run. `resume_as` is how a hint spells the method that carries a stored run on."""

    body: Body
    source: str
    result_type: type[R]
    resume_as: str = "resume"
    _is_warm = False

    async def run(self, task: Any, options: Options, listeners: Sequence[Listener] = ()) -> R:
        """A failure is in the result and is not raised. Inside a step, the run joins the outer one."""

        async def start(job: Job | None) -> R:
            root = self.first_frame(task, named, job, Allowance.of(named, job.run if job else None))
            result = await self.see_through(root, listeners)
            pass_interrupt_on(root)
            return result

        with carrying_on(options, lambda: [self.source, self.body.definition, task]) as named:
            await self.warm_up(named)
            return await joining(start)

    async def run_as_step(self, job: Job, task: Any, options: Options, tag: str = "") -> R:
        """Run as a part of `job`, whose flow fails if this one does."""
        run = Run(self.source, options, job.run, Allowance.of(options, job.run), is_step=True)
        root = Frame(self.body, run, job, task)
        root.tag = tag
        job.follow_on(root)
        root.start()
        try:
            await root.ended()
        except asyncio.CancelledError as cancellation:
            run.cancel(cancellation)
            raise
        raise_unless_completed([root])
        return self.result_type(root)

    def first_frame(self, task: Any, options: Options, owner: Job | None, allowance: Allowance) -> Frame:
        """A new run, which has not started. `owner` is the step whose code starts it."""
        run = Run(self.source, options, owner.run if owner else None, allowance, is_step=False)
        root = Frame(self.body, run, owner, task)
        if owner:
            root.under_catch = True
            root.tag = self._tag(owner, task)
            if owner.run.loop is not run.loop:
                root.clocks = ()
        return root

    def _tag(self, owner: Job, task: Any) -> str:
        """Tells this run from the others that the same step starts.

        A tool call that is replayed starts no run, so runs are numbered within a call and not within the step.
        """
        work = current_work.get()
        under = work.suffix.removeprefix("/") if work and work.job is owner else ""
        name = f"{under}/run:{digest(self.source, task).hex()}".removeprefix("/")
        started = owner.find(_RunsStarted) or owner.attach(_RunsStarted())
        started[name] += 1
        return f"{name}.{started[name]}"

    async def see_through(self, root: Frame, listeners: Sequence[Listener], in_batch: InBatch | None = None) -> R:
        """Raises `SetupError` or `StoreError` if the run cannot begin."""
        run, options = root.run, root.run.options
        needed = root.keep_to_targets()
        self.prepare(root, needed)
        if options.executor == "ray":
            run.executor = await on_thread(plugins.ray_executor)
        async with run.connections, AsyncExitStack() as exits:
            own = [*listeners, *_traced(run, exits)]
            stored = await self._open_stores(root, exits, in_batch) if options.store or options.cache else None
            own += [stored.events] if stored else []
            feed = run.listen(own, after=stored.last_seq if stored else 0) if own else None
            if feed:
                feed.send(
                    {"type": "run_start", "at": run.clock(), "began": feed.began, "flow": run.flow, "task": root.task}
                )
            try:
                await _drive(root, needed, in_batch=bool(in_batch))
            except BaseException as error:
                if stored and not in_batch:
                    error.add_note(how_to_resume(run, self.resume_as))
                raise
            finally:
                result = await self._finish(root, feed, stored)
        if isinstance(run.interruption, KeyboardInterrupt | asyncio.CancelledError):
            raise run.interruption
        return result

    async def _open_stores(self, root: Frame, exits: AsyncExitStack, in_batch: InBatch | None) -> StoredCall | None:
        run, options = root.run, root.run.options
        store, cache = (in_batch.store, in_batch.cache) if in_batch else await open_stores(options, exits)
        outer_cache = run.find(Cache)
        sample = outer_cache.sample if outer_cache else ""
        stored = None
        if store:
            sample += frame_place(root)  # its records start afresh, but five such steps still draw five samples
            stored = StoredCall(store, root, in_batch.seat if in_batch else None)
            try:
                await stored.take_up()
            except (EditError, LimitError) as error:
                raise self.refusal(root, error) from None
        if (in_batch or (stored and stored.batch)) and not root.owner and not run.id.endswith("-1"):
            sample += run.id.rpartition("-")[2]  # its number among the equal tasks of its batch
        if cache_store := (cache and cache.store) or (outer_cache and outer_cache.store):
            run.attached[Cache] = Cache(cache_store, sample)
        return stored

    async def _finish(self, root: Frame, feed: Feed | None, stored: StoredCall | None) -> R:
        result = self.result_type(root, self.resume_as)
        if feed:
            feed.send(result.closing())
        if stored:
            try:
                await stored.put_down(result.status, partial(result.to_dict, outputs=False))
            except StoreError as error:
                return self.failed_to_store(root, error)
        return result

    def failed_to_store(self, root: Frame, error: StoreError) -> R:
        root.run.failure = root.run.failure or Failure("store", None, str(error), exception=error)
        return self.result_type(root, self.resume_as)

    async def warm_up(self, options: Options) -> None:
        """The first `prepare` loads libraries and tables, which on the loop would hold up every other run."""
        if self.body.checks and not self._is_warm and not enclosing_job():
            with suppress(SetupError):  # the run itself says so, if it needs that step
                await on_thread(self.prepare, self.first_frame(None, options, None, Allowance.of(options, None)), None)
            self._is_warm = True

    def prepare(self, root: Frame, needed: set[Node] | None) -> None:
        checks = self.body.checks
        if needed is not None:
            checks = [*needed, *(check for node in needed for body in node.step.bodies for check in body.checks)]
        for node in checks:
            try:
                prepare_steps([node.step], root.run)
            except Exception as error:
                raise self.refusal(root, error, node.name) from error

    def refusal(self, root: Frame, cause: Exception, unfit_step: str | None = None) -> SetupError:
        message = f"Step '{unfit_step}' cannot run: {cause}" if unfit_step else str(cause)
        step = unfit_step or (cause.effects[0] if isinstance(cause, EditError) else None)
        root.run.failure = Failure(step or "store", None, describe(cause), exception=cause)
        return SetupError(message, self.result_type(root, self.resume_as), step, cause)


async def open_stores(options: Options, exits: AsyncExitStack) -> tuple[Lease | None, Lease | None]:
    """The store and the cache that the options name."""
    store = await exits.enter_async_context(leased(options.store)) if options.store else None
    if not options.cache:
        return store, None
    return store, store if store and options.cache is True else await exits.enter_async_context(leased(options.cache))


def _traced(run: Run, exits: AsyncExitStack) -> list[Listener]:
    """Inside a traced run, every run is traced in the same way."""
    tracer = run.attached.get(Tracer)
    if tracer is None and not run.options.otel:
        return []
    if tracer is None:
        tracer = run.attached[Tracer] = plugins.spans(run.options.otel == "content")
        run.listen([tracer])
    listener = exits.enter_context(tracer.around_run(run.id))
    run.context = contextvars.copy_context()
    return [listener]


async def joining(start: Callable[[Job | None], Awaitable[T]]) -> T:
    """Call `start` with the enclosing step, on that step's loop, and with its slot lent out."""
    if in_worker.is_set():
        raise LimitError(
            "A function on a Ray worker called an agent or a flow, out of reach of the run's limits and store. "
            "Mark the function with step(driver=True) or tool(driver=True), or make the agent a step of the flow."
        )
    job = enclosing_job()
    if job is None or blocks_outer_loop.get() is job:
        return await start(job)
    if job.run.loop is not asyncio.get_running_loop():
        return await on_loop(joining(start), job.run.loop)
    try:
        with job.lending_slot():
            return await start(job)
    finally:
        await job.regain_slot()


async def _drive(root: Frame, needed: set[Node] | None, in_batch: bool) -> None:
    run, timers = root.run, []

    def cut(cause: BaseException) -> None:
        run.cancel(cause)
        timers.append(run.loop.call_later(_CANCEL_SECONDS, root.wake))  # a step that ignores this is left behind

    if seconds := run.options.timeout:
        late = partial(cut, TimeoutError(f"no result within the timeout of {seconds:g} s"))
        if in_batch:  # waiting behind the other tasks is not this one's time
            root.clocks += (Clock(seconds, late),)
        else:
            timers.append(run.loop.call_later(seconds, late))
    root.start(needed)
    try:
        await root.ended()
    except asyncio.CancelledError as cancellation:
        cut(cancellation)
        await root.ended()
        raise
    finally:
        for timer in timers:
            timer.cancel()


def pass_interrupt_on(root: Frame) -> None:
    """A joined run that is paused, refused or stopped from outside does the same to the step that started it."""
    if root.owner is None:
        return
    if root.status != "completed":
        root.owner.check_not_stopped()
    if (root.status == "paused" or root.status == "stopped") and not root.run.options.store and not root.run.failure:
        raise Interrupt(root.status)
