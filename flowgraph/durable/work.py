"""The one primitive under every kind of step: do this once, and keep what it gave."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextvars import ContextVar
from functools import cached_property
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from flowgraph.durable.places import place_of
from flowgraph.runtime.run import Run
from flowgraph.runtime.scheduler import Job
from flowgraph.values.codec import decode, encode
from flowgraph.values.digests import Digests, digest

T = TypeVar("T")

current_work: ContextVar[Work[Any] | None] = ContextVar("flowgraph_work", default=None)
"""The function or tool call that is running. The runs that it starts are stored under its place."""


class NotStored(Exception):
    """A survey met work that has no record, and cannot know what it would give."""


class Work(ABC, Generic[T]):
    """One piece of a job's work, such as a function call, a model's turn or a tool call.

    Its record is found by `place`. Then `definition` and `given` tell whether it has been edited since. flowgraph's
    own wording must be no part of either, or a new release would look like an edit.
    """

    kind: Literal["function", "turn", "tool", "answer", "output", "agent", "swarm", "memory"]
    suffix = ""  # its place under the job's
    effect = False  # it changes something outside the run
    is_free = False  # it spends nothing of its own, so a survey just does it
    version = ""
    serial = 0  # for a tool call, how many calls of that tool its job has made before
    generation = 0  # how often it has been redone, which the journal fills in
    # Set by the journal, to be called with the outcome of a sync function that outlives its step.
    on_left_behind: Callable[[Future[Any]], None] | None = None

    def __init__(self, job: Job) -> None:
        self.job = job

    @property
    def name(self) -> str:
        """What `redo` and `kept` call it."""
        return self.job.node.name

    @cached_property
    def place(self) -> str:
        return place_of(self.job) + self.suffix

    @abstractmethod
    def definition(self) -> str:
        """A digest of what the user wrote."""

    @abstractmethod
    def given(self, digests: Digests) -> str:
        """A digest of the values that it works on."""

    def constants(self) -> str:
        """A digest of the values that its code reads. A change edits pure work, and is reported for an effect."""
        return ""

    @abstractmethod
    def perform(self) -> Awaitable[T]: ...

    def encode(self, value: T) -> str | None:
        """The record's value as JSON, or `None` to keep no record."""
        return encode(value)

    def decode(self, text: str) -> T:
        """Raises `Unreadable` if the record no longer fits."""
        value: T = decode(text)
        return value

    def replayed(self, value: T) -> None:
        """Called when a record has stood in for the work."""
        self.job.replayed = True

    def from_function(self, returned: Any) -> T:
        """What it would have given, had it not been cancelled while its function ran."""
        value: T = returned
        return value

    async def assume(self) -> T:
        """What a survey takes it to give if it has no record."""
        if self.is_free:
            return await self.perform()
        raise NotStored

    @property
    def key_place(self) -> str:
        """With `serial` and `generation`, what tells it from all other work for `Context.key`."""
        return self.place


class Keeper(ABC):
    """What `once` needs of a journal. A stored run has one attached."""

    @abstractmethod
    def once(self, work: Work[T]) -> Awaitable[T]: ...

    @abstractmethod
    def enter(self, work: Work[Any]) -> None:
        """Let `work` stand for its job if that fails. Raises the job's failure again if one was caught and kept."""

    @abstractmethod
    def has_answer(self, about: Work[Any]) -> bool:
        """Whether a person has answered a question about that work."""

    @property
    @abstractmethod
    def began_in_format_1(self) -> bool: ...

    @abstractmethod
    def old_key(self, work: Work[Any]) -> str | None:
        """The `Context.key` that the work has if the run began in format 1."""

    @abstractmethod
    def old_text(self, job: Job, step: Any) -> str | None:
        """The prompt that the step has if the run began in format 1."""

    def require_deps(self) -> None:  # noqa: B027
        """Raise if the run had `deps` and now lacks them."""


def keeper_of(run: Run) -> Keeper | None:
    keeper: Keeper | None = run.attached.get(Keeper)
    return keeper


def once(work: Work[T]) -> Awaitable[T]:
    """What the work gives. In a stored run it is committed first, or comes from its record."""
    keeper: Keeper | None = work.job.run.attached.get(Keeper)
    return keeper.once(work) if keeper else work.perform()


class PutOff(NamedTuple):
    """Attached to a job that may be replayed, and must fail with `error` if it has anything to do."""

    error: Exception


def refuse_unless_replayed(job: Job, error: Exception) -> None:
    """For a rule on prompts that flowgraph 0.1 did not have, and that must not stop its runs from being replayed."""
    if not ((keeper := keeper_of(job.run)) and keeper.began_in_format_1):
        raise error
    job.attach(PutOff(error))


def idempotency_key(work: Work[Any]) -> str:
    """The same after a resume or an edit, and new after a `redo`."""
    keeper = keeper_of(work.job.run)
    if keeper and not work.generation and (old := keeper.old_key(work)):
        return old
    return digest(work.job.run.id, work.key_place, work.serial, work.generation, work.version).hex()
