"""Tells which unclaimed records belong to work that has been edited, and which effects could be repeated unnoticed."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from flowgraph.blocks.plan import PlanBlock
from flowgraph.durable.places import place_of
from flowgraph.durable.records import FAILED, Records, Stamp, is_caught
from flowgraph.durable.survey import UNKNOWN
from flowgraph.durable.work import Work
from flowgraph.format_1.reach import has_effects, names_in, names_started_by
from flowgraph.format_1.trace import OldTrace, Traced, logged
from flowgraph.format_1.unclaimed import Unclaimed, sort_of
from flowgraph.runtime.scheduler import Frame, Job
from flowgraph.store.rows import OldRecord

Met = tuple[Work[Any], Stamp]


@dataclass
class Evidence:
    """What is known of a run apart from the keys of its records."""

    unclaimed: Unclaimed
    trace: OldTrace | None
    was_killed: bool  # so that its trace, if it has one, is of an earlier call
    flow: str  # as 0.1 last ran it
    unedited: set[tuple[str, str]]  # the names and definitions of work that has a record under its own key
    in_finished_calls: set[str] = field(default_factory=set)  # steps that finished functions and tools may have run
    in_ended_swarms: set[str] = field(default_factory=set)  # unedited members of swarms that are replayed whole
    has_edits: bool = False

    @property
    def effects(self) -> set[str]:
        """The steps with unclaimed records that are, if the step is not pure, of an effect."""
        return self.unclaimed.names("value", "tool")

    def is_repeat(self, work: Work[Any], stamp: Stamp, calls: list[Work[Any]]) -> bool:
        """Whether work with no record, inside those unfinished calls, seems to have had its effect before an edit."""
        job, left = work.job, self.unclaimed
        name = job.node.name
        is_acting_agent = work.kind == "turn" and has_effects(job.node.step)
        if not (work.effect or is_acting_agent) or (work.name, stamp.definition) in self.unedited:
            return False
        if not left.of(name, "tool" if is_acting_agent else sort_of(work.kind)):
            return False
        if self.was_killed or not self.trace:
            # The records may as well be from inside other calls of the same function, or of one that runs this step.
            has_finished_twin = any((call.name, call.definition()) in self.unedited for call in calls)
            return not (has_finished_twin or name in self.in_finished_calls)
        step = self.trace.match(inner for frame in calls[-1].job.frames for inner in frame.walk()).get(job)
        if step is None:
            return False
        return bool(logged(step, "tool_call") if is_acting_agent else left.traced(work, step))


class Weighing:
    """One survey's findings. `met` is all the work that it came to."""

    def __init__(self, evidence: Evidence, records: Records, root: Frame, met: list[Met]) -> None:
        self._evidence, self._left, self._root, self._met = evidence, evidence.unclaimed, root, met
        found = records.by_place
        unfound = [(w, s) for w, s in met if w.place not in found and place_of(w.job) + FAILED not in found]
        self._asking = {work.job for work, _ in unfound if work.kind == "answer"}
        self.unfound = [(work, stamp) for work, stamp in unfound if work.kind != "answer" and not work.is_free]
        self.well_founded: set[Job] = set()  # all that came before them is as it was
        self._open: set[Job] = set()  # there may be work in them yet
        self._sort_jobs(root, is_founded=True)

    def _sort_jobs(self, frame: Frame, is_founded: bool) -> bool:
        """Says whether any of the frame's jobs is open."""
        for job in (frame.jobs[node.index] for node in frame.body.order):
            if job.status == "skipped":
                continue
            parents = (frame.jobs[parent.index] for parent in job.node.parents)
            has_footing = is_founded and self._open.isdisjoint(parents)
            if has_footing:
                self.well_founded.add(job)
            is_open = not has_footing or job.value is UNKNOWN or job in self._asking
            is_open |= job.status not in ("completed", "failed")
            for inner in job.frames:
                # Items do not depend on each other, as rounds and turns do.
                is_open |= self._sort_jobs(inner, has_footing and (job.node.step.fans_out or not is_open))
            if is_open:
                self._open.add(job)
        return not self._open.isdisjoint(frame.jobs)

    def edited(self, *, well_founded: bool) -> Iterator[tuple[Work[Any], Stamp, OldRecord]]:
        """The matches that are certain. The caller claims each before it asks for the next."""
        unfound = [met for met in self.unfound if (met[0].job in self.well_founded) == well_founded]
        if not unfound:
            return
        calls = Counter(work.job for work, _ in unfound)
        uses = Counter(name for node in self._root.body.nodes for name, _ in names_in(node.name, node.step))
        first = {work.job: (work, stamp) for work, stamp in reversed(self._met)}
        for work, stamp in unfound:
            job = work.job
            step = self._traced.get(job)
            if step and (record := self._left.traced(work, step)):
                yield work, stamp, record
            elif step and is_caught(job.frame) and (record := self._left.traced_failure(step)):
                yield *first[job], record
            elif step and step["status"] == "failed" and not self._evidence.was_killed:
                continue  # it was last seen to run, so a record of that name is not its own
            elif uses[job.node.name] == calls[job] == 1 and (record := self._only_record(work)):
                yield work, stamp, record

    def _only_record(self, work: Work[Any]) -> OldRecord | None:
        """Of a step that runs once, and has one record that is left."""
        name, frame = work.job.node.name, work.job.frame
        while frame.owner:
            block = frame.owner.node.step
            if block.fans_out or block.repeats or block.takes_turns or block.kind == "plan":
                return None
            frame = frame.owner.frame
        sorts = ("turn", "tool") if work.kind in ("turn", "tool") else ("value",)
        left = [record for sort in sorts for record in self._left.of(name, sort).values()]
        is_sole = len(left) == 1 and sort_of(left[0].kind) == sort_of(work.kind)
        if not is_sole or name in self._in_calls or getattr(work, "number", 0) > (work.kind == "tool"):
            return None
        # A step that has a record under its own key is unedited, so its other one is a leftover.
        return left[0] if (work.name, work.definition()) not in self._evidence.unedited else None

    def unmatched(self) -> set[str]:
        """The steps with effects that this call might repeat.

        A step is a suspect if it has work without a record and records without work, as it would after an edit. With
        no suspect, a step that has found some of its records has only leftovers. With one, none can be ruled out.
        """
        evidence, left = self._evidence, self._left
        if not (self.unfound and (names := evidence.effects)):
            return set()
        is_rewritten = evidence.flow.split() != self._root.run.flow.split()
        suspects = {
            work.job.node.name
            for work, stamp in self.unfound
            if left.of(work.job.node.name, sort_of(work.kind))
            and (is_rewritten or (work.name, stamp.definition) not in evidence.unedited)
            and (work.job.node.name not in self._in_calls or self._may_have_run(work.job))
        }
        suspects -= set() if is_rewritten else evidence.in_ended_swarms
        ahead = {name for job in self._open for name, acts in self._names_ahead(job) if acts}
        if any(isinstance(job.node.step, PlanBlock) and job.node.step.barrier for job in self._open) and suspects:
            ahead |= left.names("tool") - evidence.in_finished_calls  # a plan gives its steps names of its own
        agents = left.names("turn") | {work.job.node.name for work, _ in self._met if work.kind == "turn"}
        names -= agents - left.names("tool")  # what those have left are their typed outputs
        unedited = {
            work.job.node.name for work, stamp in self._met if (work.name, stamp.definition) in evidence.unedited
        }
        unedited |= evidence.in_ended_swarms
        unmatched = names & ahead if suspects else (names & ahead) - unedited - self._in_calls
        if is_rewritten and ahead:
            present = {name for node in self._root.body.nodes for name, _ in names_in(node.name, node.step)}
            unmatched |= {name for name in names - present if name in evidence.flow}  # renamed, perhaps
        if suspects or evidence.has_edits:
            unmatched |= names & self._inside_unfinished_calls()
        return unmatched

    def _may_have_run(self, job: Job) -> bool:
        """Whether the job may have left a record under 0.1."""
        if self._evidence.was_killed:
            return job in self.well_founded
        step = self._traced.get(job)
        return bool(step and (step["status"] == "completed" or logged(step, "tool_call")))

    @cached_property
    def _traced(self) -> dict[Job, Traced]:
        return self._evidence.trace.match(self._root.walk()) if self._evidence.trace else {}

    @cached_property
    def _started(self) -> list[tuple[str, bool]]:
        """The steps that the unfinished functions and tool calls may run."""
        calls = {work.name: work for work, _ in self.unfound}.values()
        return [pair for work in calls for pair in names_started_by(work)]

    @cached_property
    def _in_calls(self) -> set[str]:
        """The steps whose records may be from inside a function or a tool call."""
        return self._evidence.in_finished_calls | {name for name, _ in self._started}

    def _names_ahead(self, job: Job) -> Iterator[tuple[str, bool]]:
        """A block that has all it needs has opened its frames, whose jobs speak for themselves."""
        step = job.node.step
        may_open_more = job not in self.well_founded or step.kind in ("loop", "swarm", "try")
        if isinstance(step, PlanBlock) or (step.bodies and may_open_more):
            return names_in(job.node.name, step)
        return iter([(job.node.name, has_effects(step))])

    def _inside_unfinished_calls(self) -> set[str]:
        """An edit before such a call could give it another input, and so other keys to all that it runs."""
        evidence, started = self._evidence, self._started
        if evidence.trace and not evidence.was_killed:
            inside = evidence.trace.inside_unfinished_calls()
            done = (
                s for s in inside if logged(s, "tool_call") or (s["kind"], s["status"]) == ("function", "completed")
            )
            return {step["name"] for step in done} - {name for name, acts in started if not acts}
        return {name for name, acts in started if acts} - evidence.in_finished_calls
