"""A run's records in memory, and what it takes for one to count as edited."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from flowgraph.durable.places import place_of, places_around
from flowgraph.durable.work import Keeper, Work
from flowgraph.runtime.outcome import Failure
from flowgraph.runtime.run import Run
from flowgraph.runtime.scheduler import Frame, Job
from flowgraph.store.rows import Change, Effect, Record, Standing
from flowgraph.store.texts import Unpacker
from flowgraph.syntax.names import canonical
from flowgraph.values.digests import Digests, digest

# Records that go with the one at a place, and are no work of their own.
FAILED = "!failed"  # the job's failure, which a block caught
INSIDE = "!inside"  # what the runs that it started caught and cost
BEGUN = "!begun"  # the work as it was when an effect finished inside it
EARLIER = "!earlier:"  # what it gave before an edit, in case that is taken back

APPROVAL = "/approval"  # the place, under a tool call's, of the answer that it waits for

UNSTORABLE = "unstorable"  # the kind of an effect's record if its output could not be stored


class Stamp(NamedTuple):
    """Work as it is now, in the terms of its record."""

    definition: str
    given: str
    version: str
    constants: str
    nesting: str

    @classmethod
    def of(cls, work: Work[Any], digests: Digests) -> Stamp:
        job = work.job
        around = _texts_around(job.run) + job.node.nesting if job.run.outer else job.node.nesting
        return cls(work.definition(), work.given(digests), work.version, work.constants(), around)

    def record(self, work: Work[Any], place: str, kind: str, value: str, effect: int = Effect.NONE) -> Record:
        name = work.name if work.name.isascii() else work.name.encode(errors="replace").decode()
        return Record(
            place, name, kind, value, self.definition, self.given, self.nesting, effect, self.version, self.constants,
            work.serial, work.generation,
        )  # fmt: skip

    def differs_from(self, record: Record, *, as_effect: bool) -> bool:
        if (self.definition, self.given, self.version) != (record.definition, record.given, record.version):
            return True
        return self.nesting != record.nesting if as_effect else self.constants != record.constants


def _texts_around(run: Run) -> str:
    """The text of a flow that code runs is in no definition, so it counts as a part of what lies around a step."""
    inner = list(takewhile(lambda one: one.outer and not one.options.store, run.outward()))
    return "" if all(one.is_step for one in inner) else digest(*(one.flow for one in inner)).hex()


def is_effect(record: Record, work: Work[Any]) -> bool:
    """Marking a step pure also frees the records that it made before."""
    return record.effect == Effect.INSIDE or (record.effect == Effect.OWN and work.effect)


def emptied(record: Record) -> Record:
    """What stays where a record no longer counts, to tell that the place's `Context.key` has been used."""
    return record._replace(standing=Standing.LAPSED, effect=Effect.NONE, definition="", value="null")


def earlier_place(place: str, of: Record | Stamp) -> str:
    return place + EARLIER + digest(of.definition, of.given, of.version, of.constants).hex()


def redo_names(job: Job, name: str, redo: Collection[str]) -> bool:
    """Whether `redo` names the work, or its step, or a step that it runs inside."""
    owner: Job | None = job
    while redo and owner:
        if canonical(name) in redo or (
            owner.node.named and not {owner.node.name, owner.node.step_name}.isdisjoint(redo)
        ):
            return True
        owner = owner.frame.owner
    return False


def is_let_go(record: Record, stamp: Stamp, job: Job, redo: Collection[str]) -> bool:
    """Whether the user has allowed a finished effect to be done again."""
    has_new_version = bool(stamp.definition) and stamp.version != record.version  # a tool that is gone has neither
    return has_new_version or record.standing == Standing.RELEASED or redo_names(job, record.step, redo)


class Format1(ABC):
    """Finds the records that a run had when its store was migrated. `flowgraph.format_1` has the implementation."""

    @property
    @abstractmethod
    def names(self) -> set[str]:
        """Of the steps that have such records."""

    @abstractmethod
    def adopt(self, work: Work[Any], stamp: Stamp) -> None:
        """Move the work's old record into the run's records, if the release that wrote it would have replayed it."""

    @abstractmethod
    def adopt_failure(self, work: Work[Any], stamp: Stamp) -> None: ...

    @abstractmethod
    def adopt_edited(self, root: Frame, met: list[tuple[Work[Any], Stamp]]) -> tuple[bool, list[str]]:
        """For the work that a survey `met` and found no record of, look among the old records that nothing has claimed.

        Says whether any was adopted as edited, and names the effects whose records cannot be matched.
        """

    @abstractmethod
    def has_answer(self, about: Work[Any]) -> bool: ...

    @abstractmethod
    def context_key(self, work: Work[Any]) -> str: ...

    @abstractmethod
    def request_id(self, work: Work[Any]) -> str: ...

    @abstractmethod
    def text_for(self, job: Job, step: Any) -> str:
        """The prompt that the step had, for one that hands it on as a value, or what a swarm had found."""


@dataclass
class Records:
    """All of them are read when a call takes the run up, so that replaying waits for nothing."""

    texts: Unpacker
    run: int
    by_place: dict[str, Record] = field(default_factory=dict)
    format_1: Format1 | None = None
    unwritten: list[Change] = field(default_factory=list)  # changes made here that go with the next commit
    digests: Digests = field(default_factory=Digests)

    def find(self, work: Work[Any], stamp: Stamp) -> Record | None:
        if self.format_1 and work.place not in self.by_place:
            self.format_1.adopt(work, stamp)
        return self.by_place.get(work.place)

    def failure_of(self, work: Work[Any], stamp: Stamp) -> Record | None:
        if self.format_1:
            self.format_1.adopt_failure(work, stamp)
        return self.by_place.get(place_of(work.job) + FAILED)

    def anchors(self) -> Iterator[Record]:
        """The finished effects and the answers, which an edit may not sweep away."""
        for record in self.by_place.values():
            if (record.effect or record.kind == "answer") and record.standing in (Standing.HOLDS, Standing.ADRIFT):
                yield record

    @cached_property
    def around_effects(self) -> set[str]:
        """The places under which an effect has finished."""
        return {around for record in self.by_place.values() if record.effect for around in places_around(record.place)}

    def generation_for(self, work: Work[Any], found: Record | None) -> int:
        """How often the work has had its effect, or has been answered, before. `found` is the record at its place."""
        own = found.generation + bool(found.effect or found.standing == Standing.LAPSED) if found else 0
        return max(own, self._times_called.get((work.key_place, work.serial), 0)) if work.kind == "tool" else own

    @cached_property
    def _times_called(self) -> dict[tuple[str, int], int]:
        """A tool call that is redone may be worded anew, and then the earlier call's record is at another place."""
        times: dict[tuple[str, int], int] = {}
        for record in self.by_place.values():
            if record.kind in ("tool", UNSTORABLE) and (record.effect or record.standing == Standing.LAPSED):
                call = record.place.rpartition(":")[0], record.serial
                times[call] = max(times.get(call, 0), record.generation + 1)
        return times

    def json_of(self, record: Record) -> Any:
        return json.loads(self.texts.unpack(record.value))


class ReadsRecords(Keeper):
    """What a journal and a survey have in common."""

    records: Records

    def has_answer(self, about: Work[Any]) -> bool:
        format_1 = self.records.format_1
        return about.place + APPROVAL in self.records.by_place or bool(format_1 and format_1.has_answer(about))

    @property
    def began_in_format_1(self) -> bool:
        return self.records.format_1 is not None

    def old_key(self, work: Work[Any]) -> str | None:
        return self.records.format_1.context_key(work) if self.records.format_1 else None

    def old_text(self, job: Job, step: Any) -> str | None:
        return self.records.format_1.text_for(job, step) if self.records.format_1 else None


def failure_at(job: Job, described: dict[str, Any]) -> Failure:
    """Items move when their list is edited, so a stored failure has its path only from the job down."""
    item = described.get("item", job.item)
    return Failure(described["step"], item, described["error"], (*job.frame.path, *described["path"]))


def describe_failure(failure: Failure, job: Job) -> dict[str, Any]:
    item = {} if failure.item is job.item else {"item": failure.item}
    error = job.run.redaction.error(failure.error)
    return {"step": failure.step, "error": error, "path": failure.path[len(job.frame.path) :], **item}


def is_caught(frame: Frame) -> bool:
    """Whether a block would go on from a failure in the frame."""
    while not frame.owner_catches and frame.owner:
        frame = frame.owner.frame
    return frame.owner_catches
