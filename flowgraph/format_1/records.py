"""A run's records of format 1. Each is turned into an ordinary record when a call comes to the work that made it."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic import PydanticUserError, TypeAdapter
from pydantic_core import SchemaError

from flowgraph.agents.model_calls import ModelTurn
from flowgraph.agents.output import ReadOutput
from flowgraph.agents.prompted import Prompted
from flowgraph.agents.tool_calls import ToolUse
from flowgraph.agents.tools import FunctionTool
from flowgraph.common.errors import StepError, StoreError
from flowgraph.durable.event_log import read_events
from flowgraph.durable.journal import Journal
from flowgraph.durable.places import place_of, places_around
from flowgraph.durable.records import FAILED, INSIDE, Format1, Records, Stamp, redo_names
from flowgraph.durable.refusals import EditError
from flowgraph.durable.requests import Question
from flowgraph.durable.work import Work, current_work, keeper_of
from flowgraph.format_1.edits import Evidence, Weighing
from flowgraph.format_1.keys import Keys, agent_of
from flowgraph.format_1.prompts import findings_in, prompt_of, render
from flowgraph.format_1.reach import names_in, names_started_by
from flowgraph.format_1.trace import OldTrace
from flowgraph.format_1.unclaimed import Unclaimed
from flowgraph.format_1.values import plain
from flowgraph.integrations.frameworks.base import ForeignAnswer
from flowgraph.models import Reply
from flowgraph.runtime.scheduler import Frame, Job
from flowgraph.runtime.usage import Usage
from flowgraph.steps.function import FunctionCall
from flowgraph.store.interface import Store
from flowgraph.store.rows import DropOldRecord, Effect, OldRecord, PutRecord, Record, StoredRun
from flowgraph.store.texts import Packer, unsealed
from flowgraph.syntax.names import canonical

_PROGRESS = "!format 1"  # the place of the record that says how far the run has been taken over
_KEY = "!key:"  # a `Context.key` that has been worked out, which must outlast edits
_EDITED = "format 1"  # the definition in the record of work that has been edited, since its real one is unknown
_UNREADABLE = '{"$":["format 1"]}'  # a value that no longer fits its type, and that the codec refuses in turn


class OldRecords(Format1):
    def __init__(self, store: Store, run: StoredRun, records: Records) -> None:
        """This blocks. Nothing else here uses the store."""
        self._records, self._run_id = records, run.id
        self._by_key = {record.key: record for record in store.old_records(run)}
        for record in self._by_key.values():
            records.texts.fetch(record.value)
        self._has_new_answers = run.answered
        requests = store.requests(run)
        self._asked = {request.id for request in requests}
        self._answers = {
            row.id: (records.texts.column(row.request), unsealed(row.answer, store))
            for row in requests
            if row.answer and not row.record
        }
        progress = records.by_place.get(_PROGRESS)
        first_seen: Any = [run.status, bool(records.texts.column(run.settings).get("targets")), False, []]
        self._status, self._had_targets, self._is_settled, inner = (
            json.loads(progress.value) if progress else first_seen
        )
        unclaimed = Unclaimed(self._by_key.values(), records.texts.unpack)
        trace = _trace_of(store, run) if self._by_key else None
        if trace and self._status in ("completed", "paused") and not self._had_targets:
            # That call came to all the work that had a record, so any other step has only leftovers.
            unclaimed.keep_only(
                {s["name"] for s in trace.steps if s["status"] == "completed" or "log" in s or "error" in s}
            )
        unedited = {(record.step, record.definition) for record in records.by_place.values()}
        flow = records.texts.column(run.flow)
        self._evidence = Evidence(unclaimed, trace, self._status == "running", flow, unedited, set(inner))
        self._acted = {record.step for record in self._by_key.values() if record.kind in ("json", "typed", "tool")}
        self._holds_effects: dict[tuple[str, str], bool] = {}
        self._must_survey_again = False

    @property
    def names(self) -> set[str]:
        return {record.step for record in self._by_key.values()}

    def adopt(self, work: Work[Any], stamp: Stamp) -> None:
        if isinstance(work, Question):
            return self._adopt_answer(work, stamp)
        if not self._by_key:
            return None
        old = self._find(_keys(work.job).of(work))
        if old and old.kind != "failure":
            self._evidence.unedited.add((work.name, stamp.definition))
            return self._take(work, stamp, old)
        if work.suffix == "/turn:0" and self._adopt_failure(work, stamp):
            self._must_survey_again = True  # its key covers the tools of an MCP server, which are known only now
        return self._refuse_repeat(work, stamp)

    def adopt_failure(self, work: Work[Any], stamp: Stamp) -> None:
        if self._by_key and self._adopt_failure(work, stamp):
            self._evidence.unedited.add((work.name, stamp.definition))

    def _adopt_failure(self, work: Work[Any], stamp: Stamp) -> bool:
        old = self._find(_keys(work.job).of_step(work))
        if old is None or old.kind != "failure":
            return False
        del self._by_key[old.key]  # or else a failure that is tried again would come back
        self._take(work, stamp, old)
        if isinstance(work, ModelTurn):
            self._note_unedited_tools(work)
        return True

    def _note_unedited_tools(self, turn: ModelTurn[Any]) -> None:
        """No work comes to the records of an agent whose failure is replayed. They must not look like an edit."""
        keys = _keys(turn.job)
        if old := self._find(keys.of(turn)):
            message = json.loads(self._records.texts.unpack(old.value))["message"]
            for call in Reply(message, Usage(), None).tool_calls:
                use = ToolUse(turn.job, call, agent_of(turn.job).tools, Counter())
                if self._find(keys.of(use)):
                    self._evidence.unedited.add((use.name, use.definition()))

    def _find(self, keys: list[bytes]) -> OldRecord | None:
        return next(filter(None, map(self._by_key.get, keys)), None)

    def _take(self, work: Work[Any], stamp: Stamp, old: OldRecord) -> None:
        records = self._records
        self._evidence.unclaimed.claim(old)
        records.unwritten.append(DropOldRecord(records.run, old.key))
        if work.kind == "swarm" and stamp.definition != _EDITED:
            self._evidence.in_ended_swarms.update(name for name, _ in names_in("", work.job.node.step))
        if old.kind == "failure":
            return self._put(stamp.record(work, place_of(work.job) + FAILED, "failure", old.value))
        effect = Effect.INSIDE if self._has_effects_inside(work, stamp) else Effect.OWN if work.effect else Effect.NONE
        self._put(stamp.record(work, work.place, work.kind, self._converted(work, old), effect))
        if effect:
            records.around_effects.update(places_around(work.place))
        if inside := self._by_key.get(old.key + b"!"):
            records.unwritten.append(DropOldRecord(records.run, inside.key))
            self._put(stamp.record(work, work.place + INSIDE, "inside", inside.value))
        return None

    def _has_effects_inside(self, work: Work[Any], stamp: Stamp) -> bool:
        known_as = work.name, stamp.definition
        if work.kind in ("function", "tool") and known_as not in self._holds_effects:
            started = list(names_started_by(work))
            self._evidence.in_finished_calls |= {name for name, _ in started}
            self._holds_effects[known_as] = any(acts and name in self._acted for name, acts in started)
        return self._holds_effects.get(known_as, False)

    def _converted(self, work: Work[Any], old: OldRecord) -> str:
        """Its value as today's codec writes it, packed."""
        if isinstance(work, FunctionCall):
            annotation = work.user.gives
        elif isinstance(work, ReadOutput):
            annotation = work.output.type
        elif isinstance(work, ForeignAnswer):
            annotation = work.step.adapter.output_type
        else:
            return old.value
        text = self._records.texts.unpack(old.value)
        try:
            if old.kind == "typed" and annotation is not Any:
                encoded = work.encode(TypeAdapter(annotation).validate_json(text, by_alias=False, by_name=True))
            else:
                encoded = work.encode(json.loads(text)) if old.kind == "json" else None
        except (ValueError, StepError, PydanticUserError, SchemaError):
            encoded = None
        if encoded == text:
            return old.value
        packer = Packer()
        packed = packer.pack(encoded or _UNREADABLE)
        self._records.unwritten += packer.changes(self._run_id)
        self._records.texts.learn(packer)
        return packed

    def _put(self, record: Record) -> None:
        self._records.by_place[record.place] = record
        self._records.unwritten.append(PutRecord(self._records.run, record))

    # Edits.

    def adopt_edited(self, root: Frame, met: list[tuple[Work[Any], Stamp]]) -> tuple[bool, list[str]]:
        if self._must_survey_again:
            self._must_survey_again = False
            return True, []
        if self._is_settled:
            return False, []
        weighing = Weighing(self._evidence, self._records, root, met)
        # Work that follows edited work may find its own key once that is replayed, so it waits for the next survey.
        for well_founded in (True, False):
            adopted = False
            for work, stamp, old in weighing.edited(well_founded=well_founded):
                self._take(work, stamp._replace(definition=_EDITED), old)
                adopted = self._evidence.has_edits = True
            if adopted:
                return True, []
        for work, _ in weighing.unfound:
            if work.job in weighing.well_founded and _takes_context(work):
                self._keep_key(work)  # it may have been in flight, and an edit is about to change its input
        progress = [self._status, self._had_targets, not root.run.options.targets]
        value = json.dumps([*progress, sorted(self._evidence.in_finished_calls)])
        self._put(Record(_PROGRESS, "", "progress", value, "", ""))
        return False, sorted(weighing.unmatched())

    def _refuse_repeat(self, work: Work[Any], stamp: Stamp) -> None:
        """A survey cannot enter a function or a tool call, so what those run is looked at only when it is to run."""
        journal = keeper_of(work.job.run)
        if isinstance(journal, Journal) and (calls := list(_calls_around(work, journal))):
            redo = set(map(canonical, journal.run.options.redo or ()))
            if not redo_names(work.job, work.name, redo) and self._evidence.is_repeat(work, stamp, calls):
                journal.halt = EditError("format 1", [work.job.node.name])
                raise journal.halt

    # Answers.

    def _adopt_answer(self, question: Question, stamp: Stamp) -> None:
        if found := self._answer_to(question.job, question.shown, question.about):
            answer, is_edited = found
            stamp = stamp._replace(definition=_EDITED) if is_edited else stamp
            self._put(stamp.record(question, question.place, question.kind, answer))

    def has_answer(self, about: Work[Any]) -> bool:
        return isinstance(about, ToolUse) and bool(self._answer_to(about.job, about.arguments, about))

    def _answer_to(self, job: Job, shown: Any, about: Work[Any] | None) -> tuple[str, bool] | None:
        """The answer, and whether it was given for a tool that has been edited since."""
        if not self._answers or (about and about.generation):  # one yes is good for one effect
            return None
        request_id = _keys(job).request_id(job, shown, about)
        if request_id in self._answers:
            return self._answers[request_id][1], False
        if not about or self._is_settled or request_id in self._asked:
            return None
        call = {"step": job.node.name, "tool": about.name, "path": list(job.frame.path), "input": plain(shown)}
        alike = [answer for request, answer in self._answers.values() if call.items() <= request.items()]
        is_certain = len(alike) == 1 and getattr(about, "number", 0) == 1 and job.run is job.run.outermost
        # A yes that an earlier call had may have been used, or have lapsed.
        return (
            (alike[0], True) if is_certain and (self._has_new_answers or not json.loads(alike[0])["approved"]) else None
        )

    def request_id(self, work: Work[Any]) -> str:
        assert isinstance(work, Question)
        return _keys(work.job).request_id(work.job, work.shown, work.about)

    # What the run's code is given.

    def context_key(self, work: Work[Any]) -> str:
        key = self._keep_key(work)
        if self._records.unwritten and isinstance(journal := keeper_of(work.job.run), Journal):
            journal.commit_soon([])
        return key

    def _keep_key(self, work: Work[Any]) -> str:
        """An old key covers the work's input, so it is stored, to be the same after an edit."""
        place = f"{work.key_place}{_KEY}{work.serial}"
        if place not in self._records.by_place:
            self._put(Record(place, "", "key", json.dumps(_keys(work.job).context_key(work)), "", ""))
        return str(json.loads(self._records.by_place[place].value))

    def text_for(self, job: Job, step: Any) -> str:
        return prompt_of(step, job) if isinstance(step, Prompted) else render(findings_in(job.frames))


def _keys(job: Job) -> Keys:
    return job.run.shared(Keys)


def _takes_context(work: Work[Any]) -> bool:
    holder = work.tool if isinstance(work, ToolUse) else work
    return isinstance(holder, FunctionCall | FunctionTool) and bool(holder.user.context_names)


def _calls_around(work: Work[Any], journal: Journal) -> Iterator[Work[Any]]:
    """The functions and tool calls that the work runs inside, innermost first."""
    for run in work.job.run.outward():
        if run is journal.run:
            break
        if (call := run.context.get(current_work)) and call.kind in ("function", "tool"):
            yield call


def _trace_of(store: Store, run: StoredRun) -> OldTrace | None:
    with suppress(StoreError):  # a damaged trace kept no run from being resumed
        for _, entries in read_events(store, run):
            if entries and entries[0]["type"] == "format_1_trace":
                trace, _, outputs = entries[0]["parts"]
                return OldTrace(trace, outputs)
            break
    return None
