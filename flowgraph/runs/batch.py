"""A run for each task, under one `concurrency` and one budget, in memory that does not grow with the tasks.

The caller hands tasks over as there is room, and takes results as they come. A stored batch that is called again is
first surveyed whole, since an edit that reaches one task's effect must stop the call before any other task spends.
"""

from __future__ import annotations

import asyncio
import contextvars
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar, cast

from flowgraph.common.errors import LimitError, StoreError
from flowgraph.durable.journal import Journal
from flowgraph.durable.refusals import EditError
from flowgraph.durable.run_rows import Seat
from flowgraph.durable.work import keeper_of
from flowgraph.runs.batch_record import BatchRecord
from flowgraph.runs.batch_tasks import Key, Task, TaskNames
from flowgraph.runs.interrupted import carrying_on
from flowgraph.runs.launch import InBatch, Program, joining, open_stores, pass_interrupt_on
from flowgraph.runs.result import RunError, RunResult, SetupError, how_to_resume
from flowgraph.runtime.bridge import sync_caller
from flowgraph.runtime.events import Listener
from flowgraph.runtime.options import Options
from flowgraph.runtime.outcome import Interrupt
from flowgraph.runtime.run import Allowance, new_run_id
from flowgraph.runtime.scheduler import Frame, Job

R = TypeVar("R", bound=RunResult)

_MOST_HELD_BACK = 1000  # results that wait for an earlier task, so that they can be given in order


@dataclass
class Batch(Generic[R]):
    """One call. With `whole`, the tasks are a list, which is stored before any starts, and no result waits for room."""

    program: Program[R]
    tasks: Iterable[Any] | AsyncIterable[Any]
    options: Options
    listeners: Sequence[Listener] = ()
    key: Key | None = None
    on_result: Callable[[int, R], None] | None = None
    images_by_task: Sequence[Any] | None = None
    whole: bool = False
    are_stored: bool = False  # the tasks were read from the store, for `resume`
    in_order: bool = True  # if not, results go to `on_result` alone

    def __post_init__(self) -> None:
        if not (self.key is None or isinstance(self.key, str) or callable(self.key)):
            raise TypeError(f"key is the name of a field or a function of a task, not {type(self.key).__name__}.")
        images = self.images_by_task
        if images is not None and not (isinstance(self.tasks, Collection) and len(images) == len(self.tasks)):
            count = f"{len(self.tasks)} tasks" if isinstance(self.tasks, Collection) else "tasks that are no list"
            raise ValueError(f"There are {len(images)} images for {count}. Give one for each task.")
        self._waiting: deque[tuple[int, Any]] = deque()
        self._ready: dict[int, R] = {}
        self._workers: set[asyncio.Task[None]] = set()
        self._taken = self._ended = self._given = 0
        self._has_all = False
        self._trouble: BaseException | None = None  # what starts no more tasks, and is raised once the rest have ended
        self._source_error: Exception | None = None  # what reading the tasks raised
        self._interrupt: Interrupt | None = None
        self._owner: Job | None = None
        self._record: BatchRecord | None = None

    def iterate(self) -> Generator[R]:
        """The tasks are read on the caller's thread, which a cursor or a generator of the caller's may need."""
        assert isinstance(self.tasks, Iterable)
        tasks, results = None, self._results()
        with sync_caller() as call:
            try:
                while (ready := call(joining(lambda job: self._next(results, job)))) is not None:
                    self._feed(tasks := tasks or iter(self.tasks), self._loop.call_soon_threadsafe)
                    yield from ready
            finally:
                call.close(results)

    async def aiterate(self) -> AsyncGenerator[R]:
        tasks: Any = None
        async with aclosing(self._results()) as results:
            while (ready := await joining(lambda job: self._next(results, job))) is not None:
                is_here = self._loop is asyncio.get_running_loop()
                hand_over = self._loop.call_soon if is_here else self._loop.call_soon_threadsafe
                if isinstance(self.tasks, Iterable):
                    self._feed(tasks := tasks or iter(self.tasks), hand_over)
                else:
                    await self._feed_async(tasks := tasks or aiter(self.tasks), hand_over)
                for result in ready:
                    yield result

    async def _next(self, results: AsyncGenerator[list[R]], job: Job | None) -> list[R] | None:
        self._owner = job
        return await anext(results, None)

    # The caller's side. It only adds to `_waiting`, and leaves all else to the loop.

    @property
    def _room(self) -> int:
        """How many more tasks to take. A run under way always has a step ready, so twice the slots keep all busy."""
        if self._has_all or self._trouble:
            return 0
        ahead = 2 * self._allowance.slots.size
        room = ahead - (self._taken - self._ended)
        return (
            room if self.whole or not self.in_order else min(room, ahead + _MOST_HELD_BACK - self._taken + self._given)
        )

    def _feed(self, tasks: Iterator[Any], hand_over: Callable[..., Any]) -> None:
        try:
            for _ in range(self._room):
                self._offer(next(tasks), hand_over)
        except Exception as ending:
            self._end_of_tasks(ending)

    async def _feed_async(self, tasks: Any, hand_over: Callable[..., Any]) -> None:
        try:
            for _ in range(self._room):
                self._offer(await anext(tasks), hand_over)
        except Exception as ending:
            self._end_of_tasks(ending)

    def _offer(self, task: Any, hand_over: Callable[..., Any]) -> None:
        self._waiting.append((self._taken, task))
        self._taken += 1
        if len(self._waiting) == 1:  # the next task may be long in coming, and this one must not wait for it
            hand_over(self._add_workers, context=self._context)

    def _end_of_tasks(self, ending: Exception) -> None:
        self._has_all = True
        self._source_error = None if isinstance(ending, StopIteration | StopAsyncIteration) else ending

    # The loop's side.

    async def _results(self) -> AsyncGenerator[list[R]]:
        """Gives the results that are ready in order, or none when it wants more tasks."""
        program, owner = self.program, self._owner
        listed = self.tasks if self.whole else object()  # tasks that are taken lazily cannot be compared
        with carrying_on(
            self.options, lambda: [program.source, program.body.definition, listed, self.images_by_task]
        ) as options:
            self._id, self.options = options.run_id or new_run_id(), options
            await program.warm_up(options)
            self._allowance = Allowance.of(options, owner.run if owner else None, for_batch=True)
            async with self._allowance.connections, AsyncExitStack() as exits:
                try:
                    await self._open(exits)
                    while not self._is_over:
                        self._changed.clear()
                        yield self._take_ready()
                        self._add_workers()
                        while not (self._is_over or self._given in self._ready or 2 * self._room >= self._ahead):
                            await self._changed.wait()
                            self._changed.clear()
                except (KeyboardInterrupt, asyncio.CancelledError) as interruption:
                    if self._record and self._record.has_begun:
                        interruption.add_note(self._how_to_resume)
                    raise
                finally:
                    await self._close()
        if ready := self._take_ready():
            yield ready
        if ending := self._trouble or self._source_error or self._interrupt:
            raise ending

    @property
    def _ahead(self) -> int:
        return self._allowance.slots.size

    @property
    def _is_over(self) -> bool:
        return not self._workers and bool(self._trouble or (self._has_all and not self._waiting))

    @property
    def _how_to_resume(self) -> str:
        again = None if self.whole else "call it again with"
        return how_to_resume(self._first_frame(None, self.options).run, self.program.resume_as, self._id, again)

    def _take_ready(self) -> list[R]:
        ready = []
        while self._given in self._ready:
            ready.append(self._ready.pop(self._given))
            self._given += 1
        return ready

    async def _open(self, exits: AsyncExitStack) -> None:
        self._loop, self._context, self._changed = (
            asyncio.get_running_loop(),
            contextvars.copy_context(),
            asyncio.Event(),
        )
        trial = self.program.first_frame(None, self.options, None, self._allowance)
        if self._owner is None:  # what is wrong for every task is raised here, and a task's own image fails it alone
            self.program.prepare(trial, trial.keep_to_targets())
        self._store, self._cache = await open_stores(self.options, exits)
        self._seat = Seat(self._id, 0)
        if self._store:
            self._record = BatchRecord(self._store, self._id, trial.run)
            self.key = await self._record.claim(self.key, are_stored=self.are_stored)
        if self._record or (self.key and self.whole):
            await self._look_ahead(trial)
        self._names = exits.enter_context(self._task_names())

    def _task_names(self) -> TaskNames:
        format_1 = bool(self._record and self._record.is_of_format_1)
        return TaskNames(self._id, self.key, self.images_by_task, format_1=format_1, in_memory=self.whole)

    def _named_tasks(self) -> Iterator[Task]:
        with self._task_names() as names:
            yield from (names.task(*numbered) for numbered in enumerate(cast(Iterable[Any], self.tasks)))

    async def _look_ahead(self, trial: Frame) -> None:
        """Refuse the whole call for what would stop any of its tasks, and store the list of them."""
        if self.key and self.whole:
            deque(self._named_tasks(), maxlen=0)  # a key that is missing or repeated raises
        if not (record := self._record):
            return

        def frame_for(task: Task) -> Frame:
            return self.program.first_frame(task.value, self._options_for(task), None, self._allowance)

        known = self._named_tasks() if isinstance(self.tasks, Collection) else None
        try:
            self._seat = await record.survey(known, frame_for, trial, self.options.answers)
        except (EditError, LimitError) as error:
            raise self.program.refusal(trial, error) from None
        size = len(self.tasks) if isinstance(self.tasks, Collection) else None
        await record.begin(size, map(frame_for, self._named_tasks()) if self.whole else None)

    def _options_for(self, task: Task) -> Options:
        options = self.options
        images = task.images if task.is_stored else [*(options.images or ()), *task.images]
        run_id = task.run_id if options.store or not self._owner else options.run_id
        return replace(options, run_id=run_id, images=images or options.images, answers=None)

    def _first_frame(self, task: Any, options: Options) -> Frame:
        return self.program.first_frame(task, options, self._owner, self._allowance)

    def _add_workers(self) -> None:
        for _ in range(0 if self._trouble else min(len(self._waiting), self._ahead - len(self._workers))):
            worker = self._loop.create_task(self._work(), context=self._context.copy())
            self._workers.add(worker)
            worker.add_done_callback(self._on_worker_end)

    def _on_worker_end(self, worker: asyncio.Task[None]) -> None:
        self._workers.discard(worker)
        if error := asyncio.CancelledError() if worker.cancelled() else worker.exception():
            self._trouble = self._trouble or error
        self._add_workers()
        self._changed.set()

    async def _work(self) -> None:
        while self._waiting and not self._trouble:
            index, value = self._waiting.popleft()
            if self._waiting and len(self._workers) < self._ahead:
                self._add_workers()
            try:
                result = await self._run(index, self._names.task(index, value))
            except KeyboardInterrupt as interruption:  # a step raised it, and as a task's error it would end the loop
                self._trouble = interruption
                return
            self._ended += 1
            if self.on_result:
                self.on_result(index, result)
            if self.in_order:
                self._ready[index] = result
            self._changed.set()
            if result.status == "failed":
                await asyncio.sleep(0)  # a task that is refused at once must not hold up the loop

    async def _run(self, index: int, task: Task) -> R:
        root = self._first_frame(task.value, self._options_for(task))
        in_batch = InBatch(self._seat._replace(position=index), self._store, self._cache)
        try:
            result = await self.program.see_through(root, self.listeners, in_batch)
        except SetupError as error:
            if not task.images or isinstance(error.cause, EditError):
                raise
            return cast(R, error.result)
        except StoreError as error:  # such as a task that cannot be stored, which costs the batch no other
            return self.program.failed_to_store(root, error)
        journal = keeper_of(root.run)
        if isinstance(journal, Journal) and journal.halt and self._store:
            message = f"{result.error}\nThe batch has stopped, since its other tasks would meet the same.\n"
            self._trouble = self._trouble or RunError(
                message + self._how_to_resume, result, result.failure.step if result.failure else None, journal.halt
            )
        try:
            pass_interrupt_on(root)
        except Interrupt as interrupt:
            self._interrupt = self._interrupt or interrupt
        return result

    async def _close(self) -> None:
        is_settled = self._is_over and not (self._trouble or self._source_error)
        self._waiting.clear()
        if workers := list(self._workers):
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)
        if self._record:
            with suppress(StoreError):  # its tasks have said so, and the lease lets go of it
                await self._record.end(self._taken if is_settled else None)
