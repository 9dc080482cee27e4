"""One call's use of a stored run's records. Each is committed before anything builds on it, and replayed later."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from flowgraph.common.errors import StepError, StoreError
from flowgraph.durable import left_behind
from flowgraph.durable.edits import Verdict
from flowgraph.durable.event_log import EventLog
from flowgraph.durable.exposures import Exposures
from flowgraph.durable.kept import Kept
from flowgraph.durable.places import place_of, places_around, rounds_in
from flowgraph.durable.records import (
    APPROVAL,
    BEGUN,
    FAILED,
    INSIDE,
    UNSTORABLE,
    ReadsRecords,
    Records,
    Stamp,
    describe_failure,
    earlier_place,
    emptied,
    failure_at,
    is_caught,
    is_effect,
    is_let_go,
    redo_names,
)
from flowgraph.durable.refusals import EditError
from flowgraph.durable.work import PutOff, Work, current_work, keeper_of
from flowgraph.runtime.outcome import FailedInside, Failure, Interrupt
from flowgraph.runtime.run import Run
from flowgraph.runtime.scheduler import FailureKeeper, Job
from flowgraph.runtime.usage import Usage
from flowgraph.store.opening import Lease
from flowgraph.store.rows import Change, DropRecord, Effect, PutRecord, Record, SetUsage, Standing
from flowgraph.store.texts import LONG, Packer, stored_json
from flowgraph.syntax.names import canonical
from flowgraph.values.errors import Unreadable

T = TypeVar("T")


class Journal(ReadsRecords, FailureKeeper):
    """`verdict` says what the edits mean. With `keeps`, edited work that must stand is replayed, and else refused."""

    def __init__(
        self, run: Run, lease: Lease, records: Records, events: EventLog, verdict: Verdict, *, keeps: bool, spent: Usage
    ) -> None:
        self.run = run
        self.lease = lease
        self.records = records
        self.events = events
        self.kept = Kept(verdict.in_the_way)
        self.met: set[str] = set()  # the places of the records that this call has used or made
        self.has_worked = False
        self.lacks_deps = False
        self.halt: StoreError | None = None  # why no other task of a batch should start
        self._verdict = verdict
        self._keeps = keeps
        self._redo = set(map(canonical, run.options.redo or ()))
        self._spent_before = spent
        self._exposures = Exposures(verdict.exposed, self.met)
        self._replies = Exposures(verdict.replies, self.met)
        self._renamed = Exposures(verdict.renamed, self.met)
        self._first: dict[Job, tuple[Work[Any], Stamp]] = {}
        self._begun: set[str] = set()
        self._running: dict[Work[Any], Stamp] = {}  # the effects that are under way
        self._outliving: dict[Work[Any], Future[Any]] = {}  # the async ones that were when the call ended
        self._owes_flush = False

    def require_deps(self) -> None:
        if self.lacks_deps:  # or else the failure that follows could be caught, and stored for good
            raise StoreError("The run had deps, which are never stored. Pass them again.")

    async def once(self, work: Work[T]) -> T:
        records = self.records
        stamp = Stamp.of(work, records.digests)
        if work.job not in self._first:
            self._enter(work, stamp)
        found = records.find(work, stamp)
        if records.by_place and (work.effect or (found and found.effect == Effect.INSIDE)):
            self.kept.effects.append(work)
        record = found and self._standing(found, work, stamp)
        if not record and self._exposures:
            if found and work.kind != "answer":
                self._exposures.note_replaced(work.place)
            if work.kind == "tool":  # the reply's other calls find their records first, and are then out of question
                await asyncio.sleep(0)
            record = self._moved_here(work, stamp)
        if not (record or found or work.effect) and self._renamed and self._keeps and self._is_pinned(work.place):
            record = self._take_over(self._renamed.equal(work, stamp), work, stamp)
        if record:
            try:
                return self._replay(record, work)
            except Unreadable as error:
                if is_effect(record, work) and not redo_names(work.job, work.name, self._redo):
                    raise self._refuse(EditError("unreadable", [work.name], cause=str(error))) from error
        if records.by_place:
            work.generation = records.generation_for(work, found)
            if found and found.effect and found.standing != Standing.RELEASED:
                self._lapse_approval_of(found)
        if work.effect:
            work.on_left_behind = partial(self._leave_behind, work, stamp, finish=work.from_function)
        if not work.is_free:
            if records.format_1 and work.kind != "answer" and (put_off := work.job.find(PutOff)):
                raise put_off.error
            self.has_worked = True
            self.events.before_work(self.commit_soon)
        current_work.set(work)
        value = await (self._perform_effect(work, stamp) if work.effect else work.perform())
        if work.job.frames and self.kept and not work.is_free:
            stamp = self.kept.stamp_for(work, stamp)
            self.kept.effects += [work] if work.place in records.around_effects else []
        changes, lost = self._changes_for(work, stamp, value)
        if changes and (written := self.commit(changes, flush=work.effect or work.place in records.around_effects)):
            with work.job.off_the_clock():
                await written
        if lost:
            raise lost
        return value

    async def _perform_effect(self, work: Work[T], stamp: Stamp) -> T:
        self._running[work] = stamp
        try:
            value = await work.perform()
        except BaseException as error:
            if outcome := self._outliving.get(work):
                outcome.set_exception(error)
            raise
        finally:
            del self._running[work]
        if outcome := self._outliving.get(work):
            outcome.set_result(value)
            raise Interrupt("cancelled")
        return value

    def leave_running_effects_behind(self) -> None:
        """An async function may put its cancellation off until after the call has ended, and finish after all."""
        for work, stamp in tuple(self._running.items()):
            self._outliving[work] = Future()
            self._leave_behind(work, stamp, self._outliving[work], lambda value: value)

    def _standing(self, record: Record, work: Work[Any], stamp: Stamp) -> Record | None:
        """The record to replay, or `None` if the work is to be done again."""
        self.met.add(record.place)
        as_effect = is_effect(record, work)
        if record.standing == Standing.LAPSED or (record.kind == UNSTORABLE and not as_effect):
            return None
        if record.kind != UNSTORABLE and not stamp.differs_from(record, as_effect=as_effect):
            if stamp.constants != record.constants:
                return self._with_other_constants(record, work)
            if record.standing != Standing.HOLDS:
                self._put(record._replace(standing=Standing.HOLDS))
            return record
        if as_effect:
            if is_let_go(record, stamp, work.job, self._redo):
                return None
        elif record.kind == "answer" and stamp.given != record.given:
            return None  # a yes never stands for something that the person did not see
        elif not self._is_pinned(record.place):
            return self._taken_back(record, stamp)
        if not self._keeps:
            raise self._refuse(EditError("reached", [work.name], [work.name]))
        return self._keep(record, work)

    def _keep(self, record: Record, work: Work[Any]) -> Record:
        self.kept.add(work.job, work.name)
        return record if record.standing == Standing.HOLDS else self._put(record._replace(standing=Standing.HOLDS))

    def _with_other_constants(self, record: Record, work: Work[Any]) -> Record | None:
        """A counter or a time of start would change in every process, so for an effect this alone stops nothing."""
        if record.standing == Standing.RELEASED or redo_names(work.job, work.name, self._redo):
            return None
        return self._keep(record, work)

    def _is_pinned(self, place: str) -> bool:
        pinned = self._verdict.pinned if self._keeps else self._verdict.pinned_by_effects
        return not pinned.isdisjoint([place, *places_around(place)])

    def _taken_back(self, record: Record, stamp: Stamp) -> Record | None:
        """What the work gave when it last was as it is now."""
        if earlier := self.records.by_place.get(earlier_place(record.place, stamp)):
            self.has_worked = True
            self._put(record._replace(place=earlier_place(record.place, record)))
            return self._put(earlier._replace(place=record.place))
        return None

    def _moved_here(self, work: Work[Any], stamp: Stamp) -> Record | None:
        """Work that is about to be done may have a record at the place that it had before an edit."""
        if redo_names(work.job, work.name, self._redo):
            return None
        if work.effect and (alike := self._exposures.alike(work, stamp)):
            record = self._exposures.equal(work, stamp)
            if not (record and self._keeps):
                raise self._refuse(EditError("moved" if record else "unmatched", [(record or alike).step]))
            return self._take_over(record, work, stamp)
        if work.effect and (vanished := self._exposures.vanished_with_input(stamp)):
            raise self._refuse(EditError("replaced", [vanished.step], [work.name]))
        # A renamed agent takes its replies along, or else it would word its tool calls anew.
        if work.kind == "turn" and self._keeps:
            return self._take_over(self._replies.equal(work, stamp), work, stamp)
        return None

    def _take_over(self, record: Record | None, work: Work[Any], stamp: Stamp) -> Record | None:
        if record is None:
            return None
        self.kept.add(work.job, work.name)
        self._put(emptied(record))
        if record.effect:
            self.records.around_effects.update(places_around(work.place))
        here = record._replace(place=work.place, step=work.name, nesting=stamp.nesting, serial=work.serial)
        return self._put(here._replace(standing=Standing.HOLDS))

    def _lapse_approval_of(self, call: Record) -> None:
        """One yes is good for one call. The survey cannot see to that inside a function that has not finished."""
        if answer := self.records.by_place.get(call.place + APPROVAL):
            self._put(answer._replace(standing=Standing.LAPSED))
            self._put(call._replace(standing=Standing.RELEASED))

    def _refuse(self, error: EditError) -> EditError:
        self.halt = error
        return error

    def _replay(self, record: Record, work: Work[T]) -> T:
        records, job = self.records, work.job
        text = records.texts.unpack(record.value)
        value: Any = None if record.kind == UNSTORABLE else work.decode(text)
        work.replayed(value)
        if inside := records.by_place.get(work.place + INSIDE):
            caught, usage = records.json_of(inside)
            job.usage += Usage.from_dict(usage)
            for run in job.run.outward():
                run.caught_failures += [failure_at(job, described) for described in caught]
        return value  # type: ignore[no-any-return]

    def _changes_for(self, work: Work[T], stamp: Stamp, value: T) -> tuple[list[Change], StoreError | None]:
        """What records the work, and the error if that is not all of it."""
        records, place = self.records, work.place
        effect = Effect.INSIDE if place in records.around_effects else Effect.OWN if work.effect else Effect.NONE
        kind: str = work.kind
        lost = None
        try:
            text = work.encode(value)
        except StepError as error:  # the value cannot be stored, or cannot be shown to the model that asked for it
            if not effect:
                raise
            lost = self.halt = StoreError(f"{error} The store knows that '{work.name}' ran, and will not repeat it.")
            kind, text = UNSTORABLE, "null"
        if text is None:
            old = records.by_place.get(place)  # where a person has refused a redo, that refusal is now what stands
            return [PutRecord(records.run, emptied(old))] if old and old.standing == Standing.RELEASED else [], None
        self.met.add(place)
        self.has_worked = True
        changes: list[Change] = []
        if len(text) >= LONG:
            text = (packer := Packer()).pack(text)
            changes += packer.changes(self.run.id)
        changes.append(PutRecord(records.run, stamp.record(work, place, kind, text, effect)))
        has_inside = place + INSIDE in records.by_place
        if (old := records.by_place.get(place)) and not (old.effect or has_inside):
            changes.append(PutRecord(records.run, old._replace(place=earlier_place(place, old))))
        if has_inside or (work.job.frames and work.kind in ("function", "tool")):
            changes += self._inside(work, stamp)
        if effect and place.count("/") > 1:
            records.around_effects.update(places_around(place))
            changes += self._begun_around(work)
        if work.kind in ("turn", "agent"):
            changes.append(self.spending())
        return changes, lost

    def _inside(self, work: Work[Any], stamp: Stamp) -> list[Change]:
        """A call that is replayed starts no runs, so what those caught and cost is kept beside its record."""
        job, packer = work.job, Packer()
        frames = [f for f in job.frames if f.run.context.get(current_work) is work and keeper_of(f.run) is self]
        caught = [describe_failure(failure, job) for frame in frames for failure in frame.run.caught_failures]
        usage = sum((inner.usage for frame in frames for inner in frame.walk()), Usage())
        record = stamp.record(work, work.place + INSIDE, "inside", packer.value([caught, usage.to_dict()]))
        if not (caught or usage.calls or record.place in self.records.by_place):
            return []
        return [*packer.changes(self.run.id), PutRecord(self.records.run, record)]

    def _begun_around(self, effect: Work[Any]) -> list[Change]:
        """Note what the functions and tool calls that an effect ran inside were, to tell later if they were edited."""
        changes: list[Change] = []
        for run in effect.job.run.outward():
            if run is self.run:
                break
            if (
                (work := run.context.get(current_work))
                and keeper_of(work.job.run) is self
                and work.place not in self._begun
            ):
                self._begun.add(work.place)
                record = Stamp.of(work, self.records.digests).record(work, work.place + BEGUN, "begun", "null")
                changes.append(PutRecord(self.records.run, record))
                # A redo that has got this far is used up, and the old record must not hide the new effects inside.
                if (old := self.records.by_place.get(work.place)) and old.standing == Standing.RELEASED:
                    changes.append(PutRecord(self.records.run, emptied(old)))
        return changes

    def _leave_behind(self, work: Work[Any], stamp: Stamp, outcome: Future[Any], finish: Callable[[Any], Any]) -> None:
        def changes(returned: Any) -> list[Change]:
            return self._changes_for(work, stamp, finish(returned))[0]

        left_behind.record_later(self.lease, self.run.id, work.name, outcome, changes)

    # Failures that a block caught. Each is replayed, so that what followed it is not done twice.

    def enter(self, work: Work[Any]) -> None:
        if work.job not in self._first:
            self._enter(work, Stamp.of(work, self.records.digests))

    def _enter(self, work: Work[Any], stamp: Stamp) -> None:
        job = work.job
        self._first[job] = work, stamp
        if not (self.records.by_place or self.records.format_1):
            return
        if (failure := self.records.failure_of(work, stamp)) is None:
            return
        is_stale = self.run.options.retry_failed or stamp.differs_from(failure, as_effect=False)
        if not is_caught(job.frame) or (is_stale and not self._is_pinned(failure.place)):
            del self.records.by_place[failure.place]
            self.records.unwritten.append(DropRecord(self.records.run, failure.place))
            return
        if is_stale:
            self.kept.add(job, job.node.name)
        self.met.add(failure.place)
        job.replayed = True
        raise FailedInside(failure_at(job, self.records.json_of(failure)))

    def keep_failure(self, job: Job, failure: Failure) -> None:
        place = place_of(job) + FAILED if job in self._first else ""
        if not place or place in self.met or isinstance(failure.exception, StoreError):
            return
        work, stamp = self._first[job]
        packer = Packer()
        text = packer.pack(stored_json(describe_failure(failure, job)))
        self.met.add(place)
        self.has_worked = True
        record = stamp.record(work, place, "failure", text)
        self.commit_soon([*packer.changes(self.run.id), PutRecord(self.records.run, record)])

    # Writing.

    def _put(self, record: Record) -> Record:
        self.met.add(record.place)
        self.records.by_place[record.place] = record
        self.records.unwritten.append(PutRecord(self.records.run, record))
        return record

    def spending(self) -> SetUsage:
        """The run's usage over all its calls. It goes with each paid record, so that a kill loses none."""
        usage = self._spent_before + self.run.usage
        return SetUsage(self.records.run, *(getattr(usage, name) for name in Usage.__slots__))

    def commit(self, changes: Sequence[Change], *, flush: bool = False) -> Awaitable[None] | None:
        """Gives what to await, unless the changes are written already."""
        if self.records.unwritten:
            changes, self.records.unwritten = [*self.records.unwritten, *changes], []
        flush, self._owes_flush = flush or self._owes_flush, False
        try:
            written = self.lease.store.commit(changes, flush)
        except StoreError as error:
            self.halt = error
            raise
        if written:
            written.add_done_callback(partial(self._note_outcome, changes if flush else ()))
        return written

    def commit_soon(self, changes: Sequence[Change]) -> None:
        """For code that cannot wait. Commits keep their order, so whatever builds on this one is written after it."""
        try:
            if isinstance(written := self.commit(changes), asyncio.Future):
                written.add_done_callback(lambda _: self._fail_if_halted())
        except StoreError:
            self._fail_if_halted()

    def _note_outcome(self, must_be_kept: Sequence[Change], written: asyncio.Future[None]) -> None:
        if not written.cancelled() and isinstance(error := written.exception(), StoreError):
            self.halt = error
            # The store may be free again by the end of the call, and an effect that it lacks would be repeated.
            self.records.unwritten += must_be_kept
            self._owes_flush |= bool(must_be_kept)

    def _fail_if_halted(self) -> None:
        if self.halt:
            self.run.fail(Failure("store", None, str(self.halt), exception=self.halt))

    def retirements(self, *, completed: bool) -> list[Change]:
        """Settle the effects that were to be redone, and whose places the run has passed by.

        One that has a successor need not stop a later call. Where a run completes with none, the redo has expired.
        """
        passed = [self.records.by_place[record.place] for record in self._verdict.redone]
        passed = [record for record in passed if record.standing == Standing.ADRIFT]
        if completed:
            passed += [record for record in self.records.by_place.values() if record.standing == Standing.RELEASED]
        if not (passed := [record for record in passed if record.place not in self.met]):
            return []
        met = self.kept.effects
        successors = {(sign, rounds_in(work.place)) for work in met for sign in (work.name, work.definition())}
        changes: list[Change] = []
        for record in passed:
            rounds = rounds_in(record.place)
            has_expired = completed and successors.isdisjoint([(record.step, rounds), (record.definition, rounds)])
            standing = Standing.ADRIFT if has_expired else Standing.RETIRED
            changes.append(PutRecord(self.records.run, record._replace(standing=standing)))
        return changes
