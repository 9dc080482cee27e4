"""What the edits to a stored run mean for a call that takes it up. docs/edits.md has the rules.

A finished effect or an answer is an *anchor*. What an anchor was built on is pinned: it stands even if it was edited.
An effect that `redo` names is no anchor, and what it was built on is free to be done again.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from flowgraph.durable.foundations import Foundations, Vertex, opening_of, under_answer, under_effect
from flowgraph.durable.places import place_of, places_around
from flowgraph.durable.records import FAILED, UNSTORABLE, redo_names
from flowgraph.durable.refusals import EditError
from flowgraph.durable.survey import Survey, Visit
from flowgraph.runtime.scheduler import Frame, Job
from flowgraph.store.rows import Record, Standing
from flowgraph.syntax.names import canonical


class Exposure(NamedTuple):
    """A finished effect that the call might meet again at another place, and so take for new work."""

    record: Record
    under: str = ""  # where that could happen
    only_if_moved: bool = False  # nothing is known to have changed, so only other blocks around it would be a sign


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
    marked: list[Record] = field(default_factory=list)  # to be written before the call begins
    redone: list[Record] = field(default_factory=list)

    @property
    def is_plain(self) -> bool:
        """Whether the call can go on as if there had been no survey."""
        return self == Verdict()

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
    is_hidden: bool = False  # it lies inside work that has not finished, which a survey cannot enter

    @property
    def is_answer(self) -> bool:
        return self.record.kind == "answer"

    @property
    def footing(self) -> list[Vertex]:
        return under_answer(self.job) if self.is_answer else under_effect(self.job)

    @property
    def own_places(self) -> list[str]:
        return [place_of(self.job)] if self.is_hidden else [visit.work.place for visit in self.visits]

    @property
    def is_edited(self) -> bool:
        return any(visit.edited or visit.unreadable for visit in self.visits)


def judge(survey: Survey, root: Frame, redo: Collection[str]) -> Verdict:
    verdict = Verdict()
    anchors = list(_met(survey, redo, verdict))
    hidden, stranded = _unmet(survey, root, redo)
    anchors += hidden
    verdict.redone = [record for record in stranded if canonical(record.step) in redo]
    stranded = [record for record in stranded if canonical(record.step) not in redo]
    if any(job.node.step.barrier and _may_start_work(job, survey) for job in root.walk()):
        verdict.moved = {record.step for record in stranded}
    verdict.exposed = [Exposure(record) for record in stranded]

    edited = {job for job, visits in survey.visits.items() if any(v.edited or v.unreadable for v in visits)}
    new = {job for job, visits in survey.visits.items() if any(visit.new for visit in visits)}
    edited |= survey.retried | {a.job for a in anchors if a.is_redone and a.record.kind == UNSTORABLE}
    if anchors and (edited or new or hidden):
        _weigh(anchors, edited, new, survey, verdict, redo)
    return verdict


def _met(survey: Survey, redo: Collection[str], verdict: Verdict) -> Iterator[_Anchor]:
    for job, visits in survey.visits.items():
        for number, visit in enumerate(visits, 1):
            record = visit.record
            if not record or not (visit.is_effect or (record.kind == "answer" and record.standing == Standing.HOLDS)):
                continue
            is_redone = visit.is_effect and is_let_go(record, visit.stamp.version, job, redo)
            if visit.is_effect and not is_redone:
                if record.kind == UNSTORABLE:
                    verdict.unstorable.add(record.step)
                elif visit.unreadable:
                    verdict.hopeless = EditError("unreadable", [record.step], cause=visit.unreadable)
            yield _Anchor(job, record, visits[:number], is_redone)


def is_let_go(record: Record, version: str, job: Job, redo: Collection[str]) -> bool:
    """Whether the user has allowed a finished effect to be done again."""
    return version != record.version or record.standing == Standing.RELEASED or redo_names(job, record.step, redo)


def _unmet(survey: Survey, root: Frame, redo: Collection[str]) -> tuple[list[_Anchor], list[Record]]:
    """The anchors that the survey did not meet: those inside a job that it knows of, and the effects in none."""
    replayed = {v.record.place for visits in survey.visits.values() for v in visits if v.record}
    unmet = [r for r in survey.records.anchors() if replayed.isdisjoint([r.place, *places_around(r.place)])]
    if not unmet:
        return [], []
    jobs = {place_of(job): job for job in root.walk() if not job.node.step.exports}
    blocks = (job.node.step for job in root.jobs if job.status == "skipped")
    # Outside the call's targets, or now marked pure.
    harmless = {node.name for step in blocks for arm in step.arms for node in arm.walk()}
    harmless |= {job.node.name for job in jobs.values()} - {j.node.name for j in jobs.values() if j.node.step.barrier}
    hidden, stranded = [], []
    for record in unmet:
        job = next((jobs[place] for place in (record.place, *places_around(record.place)) if place in jobs), None)
        if job and not (job.frames and job.status == "completed"):
            if job.status != "skipped":
                is_redone = bool(record.effect) and redo_names(job, record.step, redo)
                hidden.append(_Anchor(job, record, survey.visits.get(job, []), is_redone, is_hidden=True))
        elif record.effect and record.step not in harmless:
            stranded.append(record)
    return hidden, stranded


def _may_start_work(job: Job, survey: Survey) -> bool:
    if job.status == "skipped":
        return False
    return job.status != "completed" or any(visit.new or visit.edited for visit in survey.visits.get(job, ()))


def _weigh(
    anchors: list[_Anchor], edited: set[Job], new: set[Job], survey: Survey, verdict: Verdict, redo: Collection[str]
) -> None:
    graph = Foundations(vertex for anchor in anchors for vertex in anchor.footing)
    shaken = graph.resting_on(edited | new)

    def is_reached(anchor: _Anchor) -> bool:
        is_lost = anchor.is_redone and anchor.record.kind == UNSTORABLE
        return is_lost or anchor.is_edited or not shaken.isdisjoint(anchor.footing)

    def below(some: list[_Anchor]) -> set[Job]:
        return graph.jobs_below(vertex for anchor in some for vertex in anchor.footing)

    redone = [anchor for anchor in anchors if anchor.is_redone and (anchor.is_hidden or is_reached(anchor))]
    free = below(redone)
    lapsed = _lapse(redone, free, survey, verdict)
    standing = [anchor for anchor in anchors if not anchor.is_redone and anchor.record.place not in lapsed]
    verdict.redone += [anchor.record for anchor in redone]

    reached = [anchor for anchor in standing if is_reached(anchor)]
    effects = [anchor for anchor in reached if not anchor.is_answer]
    verdict.reached = {anchor.record.step for anchor in effects}
    verdict.edited = {job.node.name for job in below(effects) & (edited | new)}
    verdict.edited |= {visit.work.name for anchor in effects for visit in anchor.visits if visit.edited}

    # An anchor that no edit reaches needs no pin, unless it is hidden, so that the edits around it are unknown.
    holding = [*reached, *(anchor for anchor in standing if anchor.is_hidden)]
    named = {job for job in edited if redo_names(job, job.node.name, redo)}
    freed_jobs = free | named | {anchor.job for anchor in redone}

    def pinned_by(some: list[_Anchor]) -> set[str]:
        jobs = (below(some) - freed_jobs) & survey.visits.keys()
        own = (place for anchor in some if anchor.job not in freed_jobs for place in anchor.own_places)
        return {*own, *(place_of(job) + suffix for job in jobs for suffix in ("", FAILED))}

    verdict.pinned = pinned_by(holding)
    verdict.pinned_by_effects = pinned_by([anchor for anchor in holding if not anchor.is_answer])

    unreadable = {job for job in edited if any(visit.unreadable for visit in survey.visits[job])}
    changing = graph.resting_on(new | unreadable | (edited & freed_jobs))
    for anchor in (anchor for anchor in standing if not anchor.is_answer):
        if opening_of(anchor.job) in changing:
            verdict.exposed.append(Exposure(anchor.record))
        elif anchor.job in freed_jobs or anchor.job in unreadable:  # a model that is asked again may word a call anew
            verdict.exposed.append(Exposure(anchor.record, place_of(anchor.job)))
        elif anchor.is_hidden:
            # A model's turns are pinned, but a function that has not finished starts again as it is now.
            restarts = any(visit.edited and not visit.record for visit in anchor.visits)
            is_same = not restarts and changing.isdisjoint(anchor.footing)
            verdict.exposed.append(Exposure(anchor.record, place_of(anchor.job), only_if_moved=is_same))


def _lapse(redone: list[_Anchor], before: set[Job], survey: Survey, verdict: Verdict) -> set[str]:
    """One yes is good for one effect, so the answers before an effect that is redone must be given again."""
    redone = [anchor for anchor in redone if anchor.record.standing != Standing.RELEASED]
    if not redone:
        return set()
    gates = {place_of(job) for job in before if job.node.step.kind == "approval"}
    gates |= {place_of(anchor.job) if anchor.is_hidden else anchor.record.place for anchor in redone}
    answers = (record for record in survey.records.anchors() if record.kind == "answer")
    lapsed = [record for record in answers if not gates.isdisjoint([record.place, *places_around(record.place)])]
    if lapsed:
        # The call that brings the new answers does not name the effects again, so their records must remember it.
        verdict.marked += [record._replace(standing=Standing.LAPSED) for record in lapsed]
        verdict.marked += [anchor.record._replace(standing=Standing.RELEASED) for anchor in redone]
    return {record.place for record in lapsed}
