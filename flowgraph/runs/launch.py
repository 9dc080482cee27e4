"""Starts a run and sees it to its end: the one path under `run`, `stream`, `map`, `resume`, tools and nested flows."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar, cast

from flowgraph.common.errors import LimitError, StoreError, describe
from flowgraph.compiler.graph import Body, Node
from flowgraph.runs.result import RunResult, SetupError
from flowgraph.runtime.bridge import blocks_outer_loop, enclosing_job, on_loop
from flowgraph.runtime.events import Listener
from flowgraph.runtime.executors import in_worker, on_thread, start_ray
from flowgraph.runtime.frame import Frame, raise_unless_completed
from flowgraph.runtime.job import Job
from flowgraph.runtime.options import Options
from flowgraph.runtime.outcome import Failure, Interrupt
from flowgraph.runtime.run import Run, Shared, new_run_id
from flowgraph.runtime.slots import Clock
from flowgraph.syntax import did_you_mean, nearest
from flowgraph.syntax.names import canonical
from flowgraph.values.digests import digest

R = TypeVar("R", bound=RunResult)
T = TypeVar("T")
_CANCEL_SECONDS = 1.0

tool_call_key: ContextVar[tuple[Job, str] | None] = ContextVar("flowgraph_tool_call", default=None)
"""Set in a tool call. A replayed call starts no run, so runs are numbered within a call and not within the step."""


@dataclass
class Program(Generic[R]):
    """A compiled flow that can be run."""

    body: Body
    source: str
    result_type: type[R]
    _is_warm = False

    async def run(self, task: Any, options: Options, listeners: Sequence[Listener] = ()) -> R:
        """A failure is in the result and is not raised. Inside a step, the run joins the outer one."""
        await self._warm_up(options)
        return await _joining(lambda job: self._run(task, options, job, Shared.of(options, job), listeners))

    async def run_inline(self, job: Job, task: Any, options: Options, tag: str = "") -> R:
        """Run as a part of `job`, whose flow fails if this one does."""
        return await self._run(task, options, job, Shared.of(options, job), inline_tag=tag)

    async def map(
        self,
        tasks: Iterable[Any],
        options: Options,
        listeners: Sequence[Listener] = (),
        on_result: Callable[[int, R], None] | None = None,
        images_by_task: Sequence[Any] | None = None,
    ) -> list[R]:
        """A run for each task, under one `concurrency` and one budget."""
        tasks = list(tasks)
        if images_by_task is not None and len(images_by_task) != len(tasks):
            raise ValueError(f"There are {len(images_by_task)} images for {len(tasks)} tasks. Give one for each task.")
        batch = options.run_id or new_run_id()
        seen: Counter[str] = Counter()
        results: dict[int, R] = {}
        queue = enumerate(tasks)

        async def work(job: Job | None, shared: Shared) -> None:
            for index, task in queue:
                # Named by its value, so that a task keeps its run when others are added or moved.
                name = digest(task).hex()[:12]
                seen[name] += 1
                own = replace(options, run_id=f"{batch}/{name}-{seen[name]}") if options.store or not job else options
                if images_by_task and (image := images_by_task[index]):
                    own = replace(own, images=[*(own.images or ()), *(image if isinstance(image, list) else [image])])
                try:
                    results[index] = await self._run(task, own, job, shared, listeners, raise_interrupts=False)
                except SetupError as error:
                    if not images_by_task:
                        raise
                    results[index] = cast(R, error.result)
                if on_result:
                    on_result(index, results[index])
                await asyncio.sleep(0)  # a task that is refused at once must not hold up the loop

        async def work_all(job: Job | None) -> None:
            if images_by_task:  # what is wrong for every task is raised here, and a task's own image fails it alone
                trial = self._trial(options, job)
                self._prepare(trial, _needed(trial))
            shared = Shared.of(options, job, batch)
            async with shared.held, AsyncExitStack() as stack:
                if options.store:
                    from flowgraph.store.store import Store

                    stack.enter_context(stack.enter_context(Store.open(options.store)).claim(batch))
                # A run under way always has a step ready, so this many keep every slot busy.
                workers = [asyncio.create_task(work(job, shared)) for _ in range(min(len(tasks), shared.slots.size))]
                try:
                    await asyncio.gather(*workers)
                finally:
                    for worker in workers:
                        worker.cancel()
                    await asyncio.gather(*workers, return_exceptions=True)
            for result in results.values():
                _pass_interrupt_on(result.frame.run)

        await self._warm_up(options)
        await _joining(work_all)
        return [results[index] for index in range(len(tasks))]

    async def _run(
        self,
        task: Any,
        options: Options,
        parent: Job | None,
        shared: Shared,
        listeners: Sequence[Listener] = (),
        inline_tag: str | None = None,
        raise_interrupts: bool = True,
    ) -> R:
        run = Run(options, parent, shared, listeners, inline=inline_tag is not None)
        root = run.root = Frame(self.body, run, parent, task)
        if parent and inline_tag is not None:
            root.tag = inline_tag
            root.previous, root.tip = parent.frames[-1] if parent.frames else None, parent.tip
        elif parent:
            root.caught = True
            root.tag = self._tag(parent, task)
            if parent.run.loop is not run.loop:
                root.clocks = ()
        needed = _needed(run)
        if not run.inline:
            self._prepare(run, needed)
        if options.executor == "ray":
            run.executor = await on_thread(start_ray)
        async with run.held, run.exits:
            if run.spans and not run.inline:
                run.exits.enter_context(run.spans.of_run(run))
            if options.store or options.cache:
                from flowgraph.durable.attach import attach_store

                try:
                    attach_store(run, self.source, shared.batch)
                except StoreError as error:
                    if raise_interrupts:
                        raise
                    run.failure = Failure("store", None, str(error), exception=error)  # it costs a map no other task
                    return self.result_type(run, self.source)
            try:
                await _drive(run, needed, in_batch=shared.batch is not None)
            except BaseException as error:
                if run.how_to_resume:
                    error.add_note(run.how_to_resume.strip())
                raise
            finally:
                result = self._finish(run)
        if isinstance(run.interruption, KeyboardInterrupt | asyncio.CancelledError):
            raise run.interruption
        if run.inline:
            raise_unless_completed([root])
        elif raise_interrupts:
            _pass_interrupt_on(run)
        return result

    async def _warm_up(self, options: Options) -> None:
        """The first `prepare` loads libraries and tables, which on the loop would hold up every other run."""
        if self.body.checks and not self._is_warm and not enclosing_job():
            with suppress(SetupError):  # the run itself says so, if it needs that step
                await on_thread(self._prepare, self._trial(options, None), None)
            self._is_warm = True

    def _trial(self, options: Options, parent: Job | None) -> Run:
        """A run that is only prepared."""
        trial = Run(options, parent, Shared.of(options, parent), (), inline=False)
        trial.root = Frame(self.body, trial, None, None)
        return trial

    def _tag(self, parent: Job, task: Any) -> str:
        """Tells this run from the others that the same step starts."""
        call = tool_call_key.get()
        name = digest(call[1] if call and call[0] is parent else "", self.source, task).hex()
        if parent.started_runs is None:
            parent.started_runs = Counter()
        parent.started_runs[name] += 1
        return f"{name}.{parent.started_runs[name]}"

    def _prepare(self, run: Run, needed: set[Node] | None) -> None:
        checks = self.body.checks
        if needed is not None:
            checks = [*needed, *(check for node in needed for body in node.step.bodies for check in body.checks)]
        for node in checks:
            try:
                node.step.prepare(run)
            except Exception as error:
                run.failure = Failure(node.name, None, describe(error), exception=error)
                message = f"Step '{node.name}' cannot run: {error}"
                raise SetupError(message, self.result_type(run, self.source), node.name, error) from error

    def _finish(self, run: Run) -> R:
        result = self.result_type(run, self.source)
        if run.journal and run.options.store:
            pending = [request.id for request in result.pending]
            try:
                run.journal.finish(result.status, pending, lambda: (result.to_dict(outputs=False), result.trace))
            except StoreError as error:
                run.failure = run.failure or Failure("store", None, str(error), exception=error)
                return self.result_type(run, self.source)
        return result


async def _joining(start: Callable[[Job | None], Awaitable[T]]) -> T:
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
        return await on_loop(_joining(start), job.run.loop)
    try:
        with job.lending_slot():
            return await start(job)
    finally:
        await job.regain_slot()


async def _drive(run: Run, needed: set[Node] | None, in_batch: bool) -> None:
    timeout = run.options.timeout
    late = TimeoutError(f"no result within the timeout of {timeout:g} s") if timeout else None
    cut: asyncio.Future[None] = run.loop.create_future()
    root = run.root
    root.on_end = lambda _: None if cut.done() else cut.set_result(None)
    if timeout and late and in_batch:  # waiting behind the other tasks is not this one's time
        root.clocks += (Clock(timeout, partial(run.cancel, late)),)
        timeout = None
    root.start(needed)
    run.slots.grant()
    try:
        await asyncio.wait([cut], timeout=timeout)
        if late and not cut.done():
            run.cancel(late)
    except asyncio.CancelledError as cancellation:
        run.cancel(cancellation)
        raise
    finally:
        if not cut.done():  # a step that ignores its cancellation is left behind
            await asyncio.wait([cut], timeout=_CANCEL_SECONDS)


def _pass_interrupt_on(run: Run) -> None:
    """A joined run that is paused, refused or stopped from outside does the same to the step that started it."""
    if run.parent is None:
        return
    if run.root.status != "completed":
        run.parent.check_not_stopped()
    if run.root.status in ("paused", "stopped") and not run.options.store and not run.failure:
        raise Interrupt(run.root.status)


def _needed(run: Run) -> set[Node] | None:
    """The steps that the run's `targets` need, which become its last. `None` is all."""
    root, targets = run.root, run.options.targets
    if not targets:
        return None
    exports = root.body.exports
    for target in targets:
        if canonical(target) not in exports:
            near = nearest(target, exports)
            raise ValueError(f"The target '{target}' is not in the flow." + did_you_mean(near))
    root.sinks = list(dict.fromkeys(exports[canonical(target)] for target in targets))
    return {node for sink in root.sinks for node in (sink, *sink.ancestors())}
