"""The state that a run's steps share. A run started inside a step joins the outer one through `parent`."""

from __future__ import annotations

import asyncio
import contextvars
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

from flowgraph import limits
from flowgraph.common.errors import LimitError, StoreError
from flowgraph.common.secrets import ambient_secrets
from flowgraph.common.usage import Usage
from flowgraph.runtime.budget import Budget
from flowgraph.runtime.events import Listener
from flowgraph.runtime.executors import Executor
from flowgraph.runtime.frame import Frame
from flowgraph.runtime.held import Held
from flowgraph.runtime.job import Job
from flowgraph.runtime.options import DEFAULT_CONCURRENCY, Options
from flowgraph.runtime.outcome import Failure, Interrupt
from flowgraph.runtime.redaction import Redaction
from flowgraph.runtime.slots import Slots
from flowgraph.values.copies import Copies

if TYPE_CHECKING:
    from flowgraph.durable.approvals import Pending
    from flowgraph.durable.cache import Cache
    from flowgraph.durable.journal import Journal
    from flowgraph.integrations.otel.spans import Spans


def new_run_id() -> str:
    return f"{time.strftime('%m%d-%H%M')}-{secrets.token_hex(5)}"


@dataclass(frozen=True, slots=True)
class Shared:
    """The limits and connections that the runs of one `map` have in common."""

    slots: Slots
    budget: Budget | None
    held: Held
    batch: str | None
    ambient_secrets: Callable[[], list[str]]  # read once for all the tasks

    @classmethod
    def of(cls, options: Options, parent: Job | None, batch: str | None = None) -> Shared:
        if parent is None:
            slots = Slots(options.concurrency or DEFAULT_CONCURRENCY)
        elif parent.run.loop is not asyncio.get_running_loop():
            # The step blocks the outer loop, which can grant nothing. It has its own slot, and those that are free.
            slots = Slots(min(options.concurrency or parent.slots.size, parent.slots.free + 1))
        else:
            slots = Slots(options.concurrency, parent.slots) if options.concurrency else parent.slots
        limited = options.max_calls is not None or options.max_cost is not None
        held = parent.run.held if parent and parent.run.loop is asyncio.get_running_loop() else Held()
        budget = Budget(options.max_calls, options.max_cost) if limited else None
        return cls(slots, budget, held, batch, cache(ambient_secrets) if batch else ambient_secrets)


class Run:
    root: Frame
    journal: Journal | None = None
    cache: Cache | None = None
    failure: Failure | None = None  # what ended it
    interruption: BaseException | None = None  # what cancelled it
    stop_reason: str | None = None
    usage = Usage()

    def __init__(
        self, options: Options, parent: Job | None, shared: Shared, listeners: Sequence[Listener], inline: bool
    ) -> None:
        """An `inline` run is a step of its parent's flow. Any other is started by code, which may catch its failure."""
        self.options = options
        self.parent = parent
        self.inline = inline
        self.outer: Run | None = parent.run if parent else None
        outer = self.outer
        self.top: Run = outer.top if outer else self
        self.loop = asyncio.get_running_loop()
        self.context = contextvars.copy_context()
        self.started = self.loop.time()
        self.slots = shared.slots
        self.budget = shared.budget
        self.held = shared.held
        self.listeners: tuple[Listener, ...] = (*(outer.listeners if outer else ()), *listeners)
        self.spans: Spans | None = outer.spans if outer else None
        if options.otel and not self.spans:
            from flowgraph.integrations.otel import spans

            self.spans = spans.Spans(content=options.otel == "content")
            self.listeners = (self.spans, *self.listeners)
        self.streams = any(getattr(listener, "wants_tokens", False) for listener in self.listeners)
        self.id: str = options.run_id or (outer.id if outer and not options.store else new_run_id())
        self.caught: list[Failure] = []
        self.pending: dict[str, Pending] = {}
        self.nodes = 0
        self.exits = AsyncExitStack()  # what the run holds open, such as its store
        self.loaded_images: dict[Any, Any] = {}
        self.redaction: Redaction = outer.redaction if outer else Redaction(shared.ambient_secrets)
        self.texts: dict[str, str] = outer.texts if outer else {}  # so that prompts share the parts they repeat
        self.copies: Copies = outer.copies if outer else Copies()
        self.step_timeout: float | None = self._setting("step_timeout")
        self.model: Any = self._setting("model")
        self.deps: Any = self._setting("deps")
        self.optimize: bool = self._setting("optimize") is not False
        # `None` is this process. Ray is filled in by the launch, which can wait for it to start.
        chosen = options.executor or (outer.executor if outer else None)
        self.executor: Executor | None = None if isinstance(chosen, str) else chosen
        # An agent that is called as a tool, or by a function, sees only the request put to it.
        self.images: Sequence[Any] = options.images or (outer.images if outer and inline else ())
        self.history: Sequence[dict[str, Any]] = options.history or (outer.history if outer and inline else ())
        if outer:
            self.journal, self.cache = outer.journal, outer.cache

    def _setting(self, name: str) -> Any:
        value = getattr(self.options, name)
        return getattr(self.outer, name) if value is None and self.outer else value

    def outward(self) -> Iterator[Run]:
        run: Run | None = self
        while run:
            yield run
            run = run.outer

    def sharing_journal(self) -> list[Run]:
        """This run and those around it, out to the one that opened the journal."""
        return [run for run in self.outward() if run.journal is self.journal]

    @property
    def dry(self) -> bool:
        """Whether its executor only pretends. Then nothing may go round it to a real model or server."""
        return bool(getattr(self.executor, "dry", False))

    @property
    def max_cost(self) -> float | None:
        return next((r.budget.max_cost for r in self.outward() if r.budget and r.budget.max_cost is not None), None)

    @property
    def how_to_resume(self) -> str:
        if self.journal is None or not self.options.store:
            return ""
        store = "True" if self.options.store is True else repr(str(self.options.store))
        return f"\nThe work so far is stored. To carry on: resume({self.id!r}, store={store})"

    def fail(self, failure: Failure) -> None:
        """End the run: nothing new starts, and what is in flight finishes."""
        self.failure = self.failure or failure
        if self.outer and self.inline and not self.root.caught:
            self.outer.fail(failure)
        self.root.stop(cancel=False)

    def cancel(self, cause: BaseException) -> None:
        self.interruption = self.interruption or cause
        self.root.stop(cancel=True)

    def count_nodes(self, frame: Frame) -> None:
        top = self.top
        top.nodes += len(frame.jobs)
        if top.nodes > limits.nodes or frame.depth > limits.nesting:
            name, what = (
                ("nodes", "has too many nodes") if top.nodes > limits.nodes else ("nesting", "nests too deeply")
            )
            frame.stopped = True
            top.fail((frame.owner or frame.jobs[0]).blame(LimitError(limits.past(name, f"The run {what}"))))

    def admit_call(self, job: Job) -> None:
        """Count a model call that is about to be sent, or end the run whose budget forbids it."""
        budgets = [(run, run.budget) for run in self.outward() if run.budget]
        for run, budget in reversed(budgets):
            if refusal := budget.refusal():
                run.fail(job.blame(refusal))
                raise Interrupt("cancelled")
        for _, budget in budgets:
            budget.calls += 1

    def spend(self, job: Job, usage: Usage, estimate: float | None = None) -> None:
        """Budgets are charged the `estimate` where the cost is unknown."""
        job.usage += usage
        for run in self.outward():
            run.usage += usage
            if run.budget:
                run.budget.spend(estimate if usage.cost is None else usage.cost)

    def note_caught(self, frame: Frame) -> None:
        """List a failure that a block goes on from, and store it, so that a resume does not repeat what follows."""
        assert frame.failure
        for run in self.outward():
            run.caught.append(frame.failure)
        try:
            for job in frame.walk():
                if job.status == "failed" and job.failure and job.key and job.run.journal:
                    job.run.journal.keep_failure(job.key, job.failure, job)
        except StoreError as error:
            self.top.fail(frame.jobs[0].blame(error))
