"""What the edits to a stored run mean for a call that takes it up. docs/edits.md has the rules.

A finished effect or an answer is an *anchor*. What an anchor was built on is pinned: it stands even if it was edited.
An effect that `redo` names is no anchor, and what it was built on is free to be done again.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from flowgraph.durable.exposures import Exposure
from flowgraph.durable.foundations import Foundations, Vertex, opening_of, under_answer, under_effect
from flowgraph.durable.places import place_of, places_around
from flowgraph.durable.records import APPROVAL, EARLIER, FAILED, UNSTORABLE, is_let_go, redo_names
from flowgraph.durable.refusals import EditError
from flowgraph.durable.survey import Survey, Visit
from flowgraph.runtime.scheduler import Frame, Job
from flowgraph.store.rows import Effect, Record, Standing
from flowgraph.syntax.names import canonical


@dataclass
class Verdict:
    reached: set[str] = field(default_factory=set)  # the effects that an edit reaches
    edited: set[str] = field(default_factory=set)  # the steps whose edits do
    moved: set[str] = field(default_factory=set)  # the effects that are no longer where they were
    unstorable: set[str] = field(default_factory=set)
    hopeless: EditError | None = None  # not even `keep` can settle it
    pinned: set[str] = field(default_factory=set)  # places, with all that lies under them
    pinned_by_effects: set[str] = field(default_factory=set)  # an answer holds only in a call that keeps
    exposed: list[Exposure] = field(default_factory=list)
    replies: list[Exposure] = field(default_factory=list)  # those that called a tool whose record is stranded
    renamed: list[Exposure] = field(default_factory=list)  # work that is no effect, and whose step is gone
    marked: list[Record] = field(default_factory=list)  # to be written before the call begins
    redone: list[Record] = field(default_factory=list)

    @property
    def is_plain(self) -> bool:
        """Whether the call can go on as if there had been no survey."""
        return self == Verdict()

    @property
    def in_the_way(self) -> set[str]:
        """The effects that would stop a call which applied the edits."""
        adrift = (exposure.record for exposure in self.exposed if exposure.record.standing == Standing.ADRIFT)
        return {*self.reached, *self.moved, *(record.step for record in adrift)}

    def add_troubles(self, other: "Verdict") -> None:
        """For a batch, which is refused as a whole."""
        self.reached |= other.reached
        self.edited |= other.edited
        self.moved |= other.moved
        self.unstorable |= other.unstorable
        self.hopeless = self.hopeless or other.hopeless

    def refusal(self, *, keep: bool, finishing: bool) -> EditError | None:
        if self.hopeless or keep:
            return self.hopeless
        if self.unstorable:
            return EditError("unstorable", self.unstorable)
        if self.reached and not finishing:
            return EditError("reached", self.reached | self.moved, self.edited)
        return EditError("moved", self.moved) if self.moved else None


@dataclass(eq=False)
class _Anchor:
    job: Job
    record: Record
    visits: list[Visit]  # the job's work up to the anchor
    is_redone: bool
    is_hidden: bool = False  # the survey did not meet it, since it lies inside work that has not finished

    @property
    def is_answer(self) -> bool:
        return self.record.kind == "answer"

    @property
    def is_lost(self) -> bool:
        """Its output could not be stored, so `redo` covers it with no edit."""
        return self.is_redone and self.record.kind == UNSTORABLE

    @cached_property
    def footing(self) -> list[Vertex]:
        return under_answer(self.job) if self.is_answer else under_effect(self.job)

    @property
    def own_places(self) -> list[str]:
        return [place_of(self.job)] if self.is_hidden else [visit.work.place for visit in self.visits]


def judge(survey: Survey, root: Frame, redo: Collection[str]) -> Verdict:
    return _Judge(survey, root, redo).verdict


class _Judge:
    def __init__(self, survey: Survey, root: Frame, redo: Collection[str]) -> None:
        self._survey, self._root, self._redo = survey, root, redo
        self.verdict = verdict = Verdict()
        self._marks: dict[str, Record] = {}
        anchors = [*self._met_anchors(), *self._unmet_anchors()]
        self._edited = {job for job, visits in survey.visits.items() if any(visit.is_stale for visit in visits)}
        self._edited |= survey.retried | {anchor.job for anchor in anchors if anchor.is_lost}
        self._new = {job for job, visits in survey.visits.items() if any(visit.new for visit in visits)}
        if anchors and (self._edited or self._new or any(anchor.is_hidden for anchor in anchors)):
            self._weigh(anchors)
        # Once the call has replaced what these were built on, no later survey could tell that they were ever at risk.
        at_risk = [*verdict.redone, *(exposure.record for exposure in verdict.exposed if not exposure.only_if_moved)]
        for record in at_risk:
            if record.standing == Standing.HOLDS:
                self._marks.setdefault(record.place, record._replace(standing=Standing.ADRIFT))
        verdict.marked = list(self._marks.values())

    # Finding the anchors.

    def _met_anchors(self) -> Iterator[_Anchor]:
        for job, visits in self._survey.visits.items():
            for number, visit in enumerate(visits, 1):
                if (record := visit.record) is None:
                    continue
                if visit.is_effect:
                    is_redone = is_let_go(record, visit.stamp, job, self._redo)
                    visit.edited |= is_redone and visit.stamp.constants != record.constants  # or else only reported
                    if record.kind == UNSTORABLE and not is_redone:
                        self.verdict.unstorable.add(record.step)
                    elif visit.unreadable and not is_redone:
                        self.verdict.hopeless = EditError("unreadable", [record.step], cause=visit.unreadable)
                    yield _Anchor(job, record, visits[:number], is_redone)
                elif record.kind == "answer":
                    yield _Anchor(job, record, visits[:number], is_redone=False)

    def _unmet_anchors(self) -> Iterator[_Anchor]:
        """Those inside a job that the survey could not see to its end, and those that are stranded."""
        survey = self._survey
        # What is decided for a finished call also holds for the effects inside it.
        settled = {visit.record.place for visits in survey.visits.values() for visit in visits if visit.record}
        settled |= {place for place, record in survey.records.by_place.items() if record.standing == Standing.RETIRED}
        unmet = [record for record in survey.records.anchors() if settled.isdisjoint(_own_and_around(record))]
        if not unmet:
            return
        jobs = {place_of(job): job for job in self._root.walk() if not job.node.step.exports}
        stranded = []
        for record in unmet:
            job = next((jobs[place] for place in _own_and_around(record) if place in jobs), None)
            if record.effect and (job is None or job.frames):  # the survey went where it would have been
                stranded.append(record)
            if job and job.status != "skipped" and not (job.frames and job.status == "completed"):
                is_redone = bool(record.effect) and redo_names(job, record.step, self._redo)
                yield _Anchor(job, record, self._visits_within(job), is_redone, is_hidden=True)
        yield from self._settle_stranded(stranded, list(jobs.values()))

    def _visits_within(self, job: Job) -> list[Visit]:
        inner = (inner for frame in job.frames for inner in frame.walk())
        return [visit for one in (job, *inner) for visit in self._survey.visits.get(one, ())]

    def _settle_stranded(self, stranded: list[Record], jobs: list[Job]) -> Iterator[_Anchor]:
        """Their steps were moved, renamed or removed. Where `redo` lets one run again, that job is an anchor."""
        verdict = self.verdict
        starting = list(self._may_start_work(self._root)) if stranded else []
        may_have_effects = any(job.node.step.barrier for job in starting)
        successors: dict[str, list[Job]] = {}  # by each name and definition in them
        for job in starting:
            for sign in {*_names_in(job), *(visit.stamp.definition for visit in self._survey.visits.get(job, ()))}:
                successors.setdefault(sign, []).append(job)
        harmless, callers = self._harmless_names(jobs), set()
        present = set(self._root.body.names()) if stranded else set()
        for record in stranded:
            if canonical(record.step) in self._redo:
                verdict.redone.append(record)
                for job in (*successors.pop(record.step, ()), *successors.pop(record.definition, ())):
                    yield _Anchor(job, record, self._visits_within(job), is_redone=True, is_hidden=True)
                continue
            callers.add(record.place.rpartition("/")[0])
            # An earlier call has gone on without one that is adrift, so only work like it is a reason to stop.
            has_successor = record.step in successors or record.definition in successors
            verdict.exposed.append(Exposure(record, has_vanished=not has_successor and record.step not in present))
            may_return = has_successor or (may_have_effects and record.standing == Standing.HOLDS)
            if may_return and (record.step not in harmless or record.effect == Effect.INSIDE):
                verdict.moved.add(record.step)
        turns = (record for record in self._survey.records.by_place.values() if record.kind == "turn")
        verdict.replies = [
            Exposure(r) for r in turns if EARLIER not in r.place and r.place.rpartition("/")[0] in callers
        ]

    def _may_start_work(self, frame: Frame) -> Iterator[Job]:
        if frame.owner_catches and frame.status == "failed" and not any(map(self._has_changed, frame.walk())):
            return  # its failure will be replayed
        for job in frame.jobs:
            if self._has_changed(job) or job.status not in ("completed", "skipped"):
                yield job
            for inner in job.frames:
                yield from self._may_start_work(inner)

    def _has_changed(self, job: Job) -> bool:
        visits = self._survey.visits.get(job, ())
        return job in self._survey.retried or any(visit.new or visit.is_stale for visit in visits)

    def _harmless_names(self, jobs: list[Job]) -> set[str]:
        """The steps and tools that are outside the call's targets, or are now marked pure."""
        skipped = {name for job in self._root.jobs if job.status == "skipped" for name in _names_in(job)}
        one_of_each = {job.node: job for job in jobs}.values()
        pure = {name for job in one_of_each if not job.node.step.barrier for name in _names_in(job)}
        return skipped | pure - {name for job in one_of_each if job.node.step.barrier for name in _names_in(job)}

    # Weighing the edits against them.

    def _weigh(self, anchors: list[_Anchor]) -> None:
        verdict = self.verdict
        self._graph = Foundations(vertex for anchor in anchors for vertex in anchor.footing)
        shaken = self._graph.resting_on(self._edited | self._new)

        def is_reached(anchor: _Anchor) -> bool:
            is_edited = anchor.is_lost or any(visit.is_stale for visit in anchor.visits)
            return is_edited or not shaken.isdisjoint(anchor.footing)

        redone = [anchor for anchor in anchors if anchor.is_redone and (anchor.is_hidden or is_reached(anchor))]
        verdict.redone += [anchor.record for anchor in redone]
        self._lapse_answers_before(redone)
        standing = [anchor for anchor in anchors if not anchor.is_redone and anchor.record.place not in self._marks]

        effects = [anchor for anchor in standing if not anchor.is_answer and is_reached(anchor)]
        verdict.reached = {anchor.record.step for anchor in effects}
        verdict.edited = {job.node.name for job in self._below(effects) & (self._edited | self._new)}
        verdict.edited |= {visit.work.name for anchor in effects for visit in anchor.visits if visit.is_stale}

        named = {job for job in self._edited if redo_names(job, job.node.name, self._redo)}
        freed = self._below(redone) | named | {anchor.job for anchor in redone}
        # An anchor that no edit reaches needs no pin, unless it is hidden, so that the edits around it are unknown.
        holding = [anchor for anchor in standing if anchor.is_hidden or is_reached(anchor)]
        verdict.pinned = self._pinned_by(holding, freed)
        verdict.pinned_by_effects = self._pinned_by([anchor for anchor in holding if not anchor.is_answer], freed)
        if holding and self._new:
            verdict.renamed = list(self._without_a_step())
        verdict.exposed += self._exposures([anchor for anchor in standing if not anchor.is_answer], freed)

    def _without_a_step(self) -> Iterator[Exposure]:
        """An anchor may have been built on one of these, under the name that its step had then."""
        places = {place_of(job) for job in self._root.walk() if not job.node.step.exports}
        for record in self._survey.records.by_place.values():
            is_work = record.kind in ("turn", "tool", "function", "output") and "!" not in record.place
            if is_work and not (record.effect or record.standing) and places.isdisjoint(_own_and_around(record)):
                yield Exposure(record)

    def _below(self, anchors: Iterable[_Anchor]) -> set[Job]:
        return self._graph.jobs_below(vertex for anchor in anchors for vertex in anchor.footing)

    def _lapse_answers_before(self, redone: list[_Anchor]) -> None:
        """One yes is good for one effect, so the answers before an effect that is redone must be given again."""
        redone = [anchor for anchor in redone if anchor.record.standing != Standing.RELEASED]
        if not redone:
            return
        gates = {place_of(job) for job in self._below(redone) if job.node.step.kind == "approval"}
        gates |= {place_of(anchor.job) if anchor.is_hidden else anchor.record.place for anchor in redone}
        records = self._survey.records
        answers = (r for r in records.anchors() if r.kind == "answer" and not _awaits_its_call(r, records.by_place))
        if lapsed := [record for record in answers if not gates.isdisjoint(_own_and_around(record))]:
            self._marks |= {record.place: record._replace(standing=Standing.LAPSED) for record in lapsed}
            # The call that brings the new answers does not name the effects again, so their records must remember it.
            places = {anchor.record.place for anchor in redone}
            released = (r for r in records.by_place.values() if r.effect and not places.isdisjoint(_own_and_around(r)))
            self._marks |= {record.place: record._replace(standing=Standing.RELEASED) for record in released}

    def _pinned_by(self, anchors: list[_Anchor], freed: set[Job]) -> set[str]:
        jobs = (self._below(anchors) - freed) & self._survey.visits.keys()
        own = (place for anchor in anchors if anchor.job not in freed for place in anchor.own_places)
        return {*own, *(place_of(job) + suffix for job in jobs for suffix in ("", FAILED))}

    def _exposures(self, effects: list[_Anchor], freed: set[Job]) -> Iterator[Exposure]:
        """Those of the effects that pins cannot hold in their places."""
        unreadable = {job for job in self._edited if any(visit.unreadable for visit in self._survey.visits[job])}
        changing = self._graph.resting_on(self._new | unreadable | (self._edited & freed))
        for anchor in effects:
            job, record = anchor.job, anchor.record
            if opening_of(job) in changing:  # its item may get another value
                yield Exposure(record)
            elif job in freed or any(visit.unreadable for visit in anchor.visits):  # a model may word the call anew
                yield Exposure(record, place_of(job))
            elif anchor.is_hidden:
                # A model's turns are pinned, but a function that has not finished starts again as it is now.
                restarts = any(visit.edited and not visit.record for visit in anchor.visits)
                is_same = not restarts and record.standing == Standing.HOLDS and changing.isdisjoint(anchor.footing)
                yield Exposure(record, place_of(job), only_if_moved=is_same)


def _own_and_around(record: Record) -> list[str]:
    return [record.place, *places_around(record.place)]


def _awaits_its_call(answer: Record, by_place: Collection[str]) -> bool:
    """Whether it is about a tool call that has not been made, so that no effect has used it."""
    return bool(answer.definition) and answer.place.removesuffix(APPROVAL) not in by_place


def _names_in(job: Job) -> list[str]:
    """Its own name, and those of the tools and steps inside it."""
    step = job.node.step
    return [job.node.name, *step.tool_names, *(name for body in step.bodies for name in body.names())]
