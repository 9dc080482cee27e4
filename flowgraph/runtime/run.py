"""The state that a run's steps share. A run that is started inside a step joins the outer one."""

from __future__ import annotations

import asyncio
import contextvars
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from flowgraph.common.redaction import Redaction
from flowgraph.common.secrets import ambient_secrets
from flowgraph.runtime.budget import Budget
from flowgraph.runtime.connections import Connections
from flowgraph.runtime.events import Entry, Feed, Listener, Reader
from flowgraph.runtime.executors import Executor
from flowgraph.runtime.options import DEFAULT_CONCURRENCY, Options
from flowgraph.runtime.outcome import Failure
from flowgraph.runtime.slots import Slots
from flowgraph.runtime.usage import Usage
from flowgraph.values.copies import Copies

T = TypeVar("T")


def new_run_id() -> str:
    return f"{time.strftime('%m%d-%H%M')}-{secrets.token_hex(5)}"


@dataclass(frozen=True, slots=True)
class Allowance:
    """The slots, the budget and the connections of one call. All the tasks of a batch draw on the same."""

    slots: Slots
    budget: Budget | None
    connections: Connections
    ambient_secrets: Callable[[], list[str]]

    @classmethod
    def of(cls, options: Options, outer: Run | None, *, for_batch: bool = False) -> Allowance:
        connections = Connections()
        if outer is None:
            slots = Slots(options.concurrency or DEFAULT_CONCURRENCY)
        elif outer.loop is not asyncio.get_running_loop():
            # The step blocks the outer loop, which can grant nothing. It has its own slot, and those that are free.
            slots = Slots(min(options.concurrency or outer.slots.size, outer.slots.free + 1))
        else:
            slots = Slots(options.concurrency, outer.slots) if options.concurrency else outer.slots
            connections = outer.connections
        limited = options.max_calls is not None or options.max_cost is not None
        budget = Budget(options.max_calls, options.max_cost) if limited else None
        return cls(slots, budget, connections, cache(ambient_secrets) if for_batch else ambient_secrets)


class Run:
    failure: Failure | None = None  # what ended it
    interruption: BaseException | None = None  # what cancelled it
    stop_reason: str | None = None
    fails_outer = False  # it is a step of the outer flow, and no block there catches its failure
    usage = Usage()
    steps_opened = 0  # in the outermost run, through all nesting
    steps_promised = 0  # by fan-outs that are about to open them

    def __init__(self, flow: str, options: Options, outer: Run | None, allowance: Allowance, is_step: bool) -> None:
        """A run `is_step` if it is part of the outer flow. Code starts any other, and may catch its failure."""
        self.flow = flow
        # Starts nothing more, and with `True` cancels what is in flight. The first frame sets it when it starts.
        self.stop: Callable[[bool], None] = lambda cancel: None
        self.options: Options = options.inside(outer.options, as_step=is_step) if outer else options
        self.outer = outer
        self.outermost: Run = outer.outermost if outer else self
        self.is_step = is_step
        self.id: str = options.run_id or (outer.id if outer and not options.store else new_run_id())
        self.loop = asyncio.get_running_loop()
        self.context = contextvars.copy_context()
        self.started = self.loop.time()
        self.slots = allowance.slots
        self.budget = allowance.budget
        self.connections = allowance.connections
        self.caught_failures: list[Failure] = []
        self.feeds: tuple[Feed, ...] = outer.feeds if outer else ()
        self.readers: tuple[Reader, ...] = outer.readers if outer else ()
        self.redaction: Redaction = outer.redaction if outer else Redaction(allowance.ambient_secrets)
        self.copies: Copies = outer.copies if outer else Copies()
        # `None` is this process. An executor that is given by name is filled in by the launch, which can wait for it.
        chosen = options.executor or (outer.executor if outer else None)
        self.executor: Executor | None = None if isinstance(chosen, str) else chosen
        # What the packages above this one keep with a run, such as its journal, by type. Inner runs inherit it.
        self.attached: dict[type, Any] = dict(outer.attached) if outer else {}

    def find(self, kind: type[T]) -> T | None:
        found: T | None = self.attached.get(kind)
        return found

    def shared(self, kind: type[T]) -> T:
        """The one object of that type for the outermost run and all inside it, made when it is first asked for."""
        attached = self.outermost.attached
        found: T = attached[kind] if kind in attached else attached.setdefault(kind, kind())
        return found

    def outward(self) -> Iterator[Run]:
        run: Run | None = self
        while run:
            yield run
            run = run.outer

    @property
    def max_cost(self) -> float | None:
        return next((r.budget.max_cost for r in self.outward() if r.budget and r.budget.max_cost is not None), None)

    def listen(self, listeners: Sequence[Listener], after: int = 0) -> Feed:
        """Send its entries to `listeners` too, with `seq` counting on from `after`."""
        feed = Feed(self.id, time.time() - self.clock(), listeners, after)
        self.feeds += (feed,)
        self.readers += tuple(listener for listener in listeners if isinstance(listener, Reader))
        return feed

    def clock(self) -> float:
        """The seconds since the outermost run began."""
        return self.loop.time() - self.outermost.started

    def send(self, entry: Entry) -> None:
        *others, last = self.feeds
        for feed in others:
            feed.send(entry.copy())
        last.send(entry)

    def fail(self, failure: Failure) -> None:
        """End the run: nothing new starts, and what is in flight finishes."""
        self.failure = self.failure or failure
        if self.outer and self.fails_outer:
            self.outer.fail(failure)
        self.stop(False)

    def cancel(self, cause: BaseException) -> None:
        self.interruption = self.interruption or cause
        self.stop(True)
