"""What a step was built on: the steps whose outputs it read, those that chose to run it, and the approvals before it.

This is a graph over the jobs of a run. A vertex is a question, such as "what does this job's output rest on?", so that
an answer that many jobs share is worked out once, and the whole stays linear in the run.
"""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

from flowgraph.compiler.graph import Reference
from flowgraph.runtime.reading import origins_of
from flowgraph.runtime.scheduler import Frame, Job

Question = Literal["output", "inputs", "opening", "ancestors", "approvals"]
Vertex = tuple[Question, Any, frozenset[Job]]  # about a job or a frame; the fan-outs that it sees only one item of

_NONE: frozenset[Job] = frozenset()


def under_effect(job: Job) -> list[Vertex]:
    return [_inputs(job), ("approvals", job, _NONE)]


def under_answer(job: Job) -> list[Vertex]:
    """An answer lapses when anything that came before it changes, also outside a nested flow."""
    vertices = under_effect(job)
    asker: Job | None = job
    while asker:
        if asker is job or not asker.node.step.arms:
            vertices.append(_ancestors(asker))
        asker = asker.frame.owner
    return vertices


def opening_of(job: Job) -> Vertex:
    """What decided that the job's frame would run, and for which item."""
    return ("opening", job.frame, _NONE)


class Foundations:
    def __init__(self, starts: Iterable[Vertex]) -> None:
        self._below: dict[Vertex, list[Vertex]] = {}
        self._above: dict[Vertex, list[Vertex]] = {}
        pending = list(starts)
        while pending:
            if (vertex := pending.pop()) not in self._below:
                below = self._below[vertex] = list(_directly_below(*vertex))
                for other in below:
                    self._above.setdefault(other, []).append(vertex)
                pending += below

    def jobs_below(self, starts: Iterable[Vertex]) -> set[Job]:
        return {job for question, job, _ in _reach(starts, self._below) if question == "output"}

    def resting_on(self, jobs: Iterable[Job]) -> set[Vertex]:
        return _reach((_output(job) for job in jobs), self._above)


def _reach(starts: Iterable[Vertex], edges: dict[Vertex, list[Vertex]]) -> set[Vertex]:
    seen = set(starts)
    pending = list(seen)
    while pending:
        fresh = [vertex for vertex in edges.get(pending.pop(), ()) if vertex not in seen]
        seen.update(fresh)
        pending += fresh
    return seen


def _output(job: Job) -> Vertex:
    return ("output", job, _NONE)


def _inputs(job: Job) -> Vertex:
    return ("inputs", job, _NONE)


def _ancestors(job: Job) -> Vertex:
    return ("ancestors", job, frozenset(origins_of(job.frame)))


def _parents(job: Job) -> list[Job]:
    return [job.frame.jobs[parent.index] for parent in job.node.parents]


def _directly_below(question: Question, subject: Any, one_item_of: frozenset[Job]) -> Iterator[Vertex]:
    if question == "opening":
        yield from _below_opening(subject)
        return
    job: Job = subject
    match question:
        case "output":
            yield from under_answer(job) if job.node.step.kind == "approval" else [_inputs(job)]
            yield from (_output(inner) for frame in job.frames for inner in frame.jobs)
        case "inputs":
            yield opening_of(job)
            for reference in job.node.references.values():
                yield from _below_reference(reference, job.frame)
            if job.node.reads_input:
                yield from map(_output, _parents(job))
            if job.node.reads_all and not job.node.step.exports:  # a block's own mark speaks of the agents inside it
                yield _ancestors(job)
        case "ancestors":
            yield from (_output(parent) for parent in _parents(job) if parent not in one_item_of)
            earlier = [*_parents(job), *filter(None, [job.frame.outer and job.frame.owner])]
            yield from (("ancestors", other, one_item_of) for other in earlier)
        case "approvals":
            for parent in _parents(job):
                inside = (inner for frame in parent.frames for inner in frame.walk())
                yield from (_output(gate) for gate in (parent, *inside) if gate.node.step.kind == "approval")
            yield from (("approvals", other, _NONE) for other in (*_parents(job), job.frame.owner) if other)


def _below_opening(frame: Frame) -> Iterator[Vertex]:
    if frame.owner is None:
        return
    sources = frame.item.sources if frame.body.item_name and frame.item else ()
    yield opening_of(frame.owner) if sources else _inputs(frame.owner)
    for earlier in (*sources, frame.previous):
        yield from map(_output, earlier.jobs if earlier else ())


def _below_reference(reference: Reference, reader: Frame) -> Iterator[Vertex]:
    """The task, an item and an earlier round are all under the frame's opening already."""
    if reference.first_round:
        yield from _below_reference(reference.first_round, reader)
    if reference.kind == "step" and reference.node:
        frame = reader
        for _ in range(reference.up):
            assert frame.outer
            frame = frame.outer
        if (holder := frame.jobs[reference.node.index]) not in origins_of(reader):
            yield _output(holder)
