"""One call of a stored run, from taking the run up to putting it down."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from flowgraph.common import plugins
from flowgraph.common.errors import LimitError, StoreError
from flowgraph.durable import left_behind
from flowgraph.durable.edits import Verdict, judge
from flowgraph.durable.event_log import EventLog
from flowgraph.durable.journal import Journal
from flowgraph.durable.records import Records
from flowgraph.durable.refusals import EditError
from flowgraph.durable.requests import Requests, pending_in, record_answers
from flowgraph.durable.run_rows import RunColumns, Seat, is_same_task, task_of
from flowgraph.durable.survey import Survey
from flowgraph.durable.work import Keeper
from flowgraph.runtime.options import Options
from flowgraph.runtime.run import Allowance, Run
from flowgraph.runtime.scheduler import FailureKeeper, Frame
from flowgraph.runtime.slots import Slots
from flowgraph.runtime.usage import Usage
from flowgraph.store import rows
from flowgraph.store.interface import Store
from flowgraph.store.opening import Lease
from flowgraph.store.rows import EventChunk, StoredRun
from flowgraph.store.texts import Packer, Unpacker, sealed
from flowgraph.syntax import did_you_mean, nearest
from flowgraph.syntax.names import canonical
from flowgraph.values.text import brief

_SURVEY_SLOTS = 64


@dataclass
class Past:
    """What a run has in the store."""

    stored: StoredRun
    records: Records
    task: Any
    settings: dict[str, Any]
    last_events: EventChunk | None

    @classmethod
    def read(cls, store: Store, stored: StoredRun) -> Past:
        """This blocks."""
        texts = Unpacker(store)
        records = Records(texts, stored.number, {record.place: record for record in store.records(stored)})
        for record in records.by_place.values():
            texts.fetch(record.value)
        if stored.format == 1:
            records.format_1 = plugins.format_1().OldRecords(store, stored, records)
        return cls(stored, records, task_of(stored, texts), texts.column(stored.settings), store.last_events(stored))

    def restore_task(self, root: Frame) -> bool:
        """If the task is the same, give the frame the stored one, whose keys may be in another order."""
        if is_same := is_same_task(root.task, self.task, self.stored.format):
            root.input = root.task = self.task
        return is_same

    @property
    def is_unfinished(self) -> bool:
        """Whether a call has something to finish: an answer to act on, or a step that failed or was killed."""
        return self.stored.answered or self.stored.status in ("running", "failed", "cancelled")

    @property
    def names(self) -> set[str]:
        old = self.records.format_1.names if self.records.format_1 else set()
        return set(map(canonical, old | {record.step for record in self.records.by_place.values()}))


async def survey(past: Past, like: Frame) -> Verdict:
    """Go through a run's records with the flow, task and options of the frame `like`, which is not started."""
    records, given = past.records, like.run.options
    if not (records.format_1 or any(records.anchors())):
        return Verdict()
    kept = {name: getattr(given, name) for name in ("model", "images", "history", "deps", "store", "targets")}
    allowance = replace(Allowance.of(Options(), None), slots=Slots(_SURVEY_SLOTS), connections=like.run.connections)
    while True:
        run = Run(like.run.flow, Options(run_id=like.run.id, **kept), None, allowance, is_step=False)
        run.executor = like.run.executor  # no function is called, but a dry run's must keep other servers out
        trial = run.attached[Keeper] = Survey(records, given.retry_failed)
        root = Frame(like.body, run, None, like.task)
        root.under_catch = True  # so that a lane which cannot go on stops no other
        root.start(root.keep_to_targets())
        try:
            await root.ended()
        finally:
            root.stop(cancel=True)
        if run.failure and isinstance(run.failure.exception, StoreError | LimitError):
            raise run.failure.exception
        met = [(visit.work, visit.stamp) for visits in trial.visits.values() for visit in visits]
        adopted, unmatched = records.format_1.adopt_edited(root, met) if records.format_1 else (False, [])
        if not adopted:
            break
    redo = set(map(canonical, given.redo or ()))
    verdict = judge(trial, root, redo)
    if unmatched := [name for name in unmatched if canonical(name) not in redo]:
        verdict.hopeless = EditError("format 1", unmatched)
    return verdict


def check_redo(root: Frame, stored_names: set[str]) -> None:
    """A name that is misspelt would silently redo nothing."""
    if redo := root.run.options.redo:
        known = stored_names | set(map(canonical, root.body.names()))
        for name in redo:
            if canonical(name) not in known:
                raise ValueError(
                    f"redo names '{name}', which is no step or tool of the run.{did_you_mean(nearest(name, known))}"
                )


class StoredCall:
    def __init__(self, lease: Lease, root: Frame, seat: Seat | None) -> None:
        """`seat` is the run's place in the batch that this call is a part of."""
        self._lease = lease
        self._root = root
        self._seat = seat
        self._past: Past | None = None
        self._is_as_before = False

    async def take_up(self) -> None:
        """Hold the run, settle what its edits mean, and attach its journal. Raises `StoreError` if it cannot begin."""
        run, store, seat = self._root.run, self._lease.store, self._seat
        if not seat:
            await left_behind.wait_for(store, run.id, run.options.timeout)
        columns = RunColumns.of(run, self._root.task, in_batch=bool(seat))
        if_new = columns.adding(run.id, seat, "running")
        # It is read before it is claimed, so that nothing is written to a store that turns out to be damaged.
        past = None
        if not (seat and seat.is_new) and (found := await store.call_briefly(store.run, run.id)):
            past = await store.call(self._read, found)
        elif run.options.answers:
            raise StoreError(f"There is no run '{run.id}' in {store.name}, so it has no requests to answer.")
        elif not seat:
            check_redo(self._root, set())
            if await store.call_briefly(store.batch, run.id):
                raise StoreError(f"A batch has the id '{run.id}'. Give this run another.")
        number, stored = await store.call_briefly(store.claim, run.id, self._lease.name, if_new)
        try:
            if stored is None:
                self._attach(Records(Unpacker(store), number), Verdict(), keeps=False)
                return
            if run.options.answers:
                await store.call(record_answers, store, stored, run.options.answers)
                stored = replace(stored, answered=True)
            if past is None or past.stored != stored or stored.owner:  # it has changed since, or may have
                past = await store.call(self._read, stored)
            await self._carry_on(past)
        except BaseException:
            if seat and (released := store.commit([rows.ReleaseRun(number, self._lease.name)])):
                await released
            raise

    async def _carry_on(self, past: Past) -> None:
        root, seat, stored = self._root, self._seat, past.stored
        run, options = root.run, root.run.options
        self._past = past
        if not (past.restore_task(root) or (seat and seat.is_keyed)):
            raise StoreError(f"The run '{run.id}' was started with another task: {brief(past.task)}. Use a new run_id.")
        if not seat:
            check_redo(root, past.names)
        # Old records are taken over by the survey, and those of a batch's own survey were not kept.
        verdict = Verdict() if seat and seat.is_unedited and not past.records.format_1 else await survey(past, root)
        finishing = seat.is_finishing if seat else past.is_unfinished
        if refusal := verdict.refusal(keep=options.keep, finishing=finishing):
            raise refusal
        journal = self._attach(past.records, verdict, keeps=options.keep or finishing)
        journal.lacks_deps = options.deps is None and "deps" in past.settings.get("withheld", ())
        columns = RunColumns.of(run, root.task, in_batch=bool(seat), before=past.settings, task_as=stored)
        self._is_as_before = (columns.flow, columns.task, columns.settings) == (
            stored.flow,
            stored.task,
            stored.settings,
        )
        if stored.format == 1:  # its columns may be written in another way, and yet say the same
            before = past.records.texts.column(stored.flow), past.settings.get("targets") or []
            self._is_as_before = before == (run.redaction.text(run.flow), list(options.targets or ()))
        changes = [*columns.adding(run.id, seat, stored.status), columns.beginning(stored.number)]
        if stored.batch and not seat:
            changes.append(rows.TouchBatch(stored.batch, time.time()))
        for record in verdict.marked:
            past.records.by_place[record.place] = record
            changes.append(rows.PutRecord(stored.number, record))
        if written := journal.commit(changes, flush=bool(verdict.marked)):
            await written

    def _read(self, stored: StoredRun) -> Past:
        if self._root.run.options.answers:
            pending_in(self._lease.store, stored)
        return Past.read(self._lease.store, stored)

    def _attach(self, records: Records, verdict: Verdict, *, keeps: bool) -> Journal:
        root, past = self._root, self._past
        run = root.run
        self.events = EventLog(run, records.run, past.last_events if past else None)
        spent = past.stored.usage if past else Usage()
        self.journal = Journal(run, self._lease, records, self.events, verdict, keeps=keeps, spent=spent)
        run.attached |= {Keeper: self.journal, FailureKeeper: self.journal, Requests: Requests()}
        root.place = ""  # its records do not depend on the step that started it
        return self.journal

    @property
    def batch(self) -> str | None:
        return self._seat.batch if self._seat else self._past.stored.batch if self._past else None

    @property
    def last_seq(self) -> int:
        return self._past.last_events.seq if self._past and self._past.last_events else 0

    async def put_down(self, status: str, summary: Callable[[], dict[str, Any]]) -> None:
        """Write how the call ended. One that only replayed a completed run keeps the trace that has its real times."""
        journal, past, store = self.journal, self._past, self._lease.store
        run, number = journal.run, journal.records.run
        self.events.close()
        journal.leave_running_effects_behind()
        changes: list[rows.Change] = []
        packed = None
        is_replay = past and past.stored.status == status == "completed" and self._is_as_before
        if not is_replay or journal.has_worked or journal.kept:
            packer = Packer()
            report = run.redaction.report(summary())
            pending = ",".join(map(packer.fields, report["pending"]))
            packed = sealed(packer.fields(report, pending=f"[{pending}]"))
            changes += [*packer.changes(run.id), *self.events.take()]
        if status not in ("failed", "cancelled"):  # those may not have got as far as a request that still stands
            changes += journal.retirements(completed=status == "completed")
            changes += [rows.WithdrawRequests(number, json.dumps([*run.attached[Requests]]))] if past else []
        if run.usage.calls:
            changes.append(journal.spending())
        changes.append(rows.EndRun(number, time.time(), status, packed))
        if not left_behind.any_of(store, run.id):
            changes.append(rows.ReleaseRun(number, self._lease.name))
        if written := journal.commit(changes):
            await written
        await left_behind.record_those_ended(store, run.id)
