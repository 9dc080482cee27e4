"""What came before a step: its ancestors' outputs in written order, and nothing of other items."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from flowgraph.compiler.graph import Node
from flowgraph.runtime.reading import Origins, last_completed, origins_of
from flowgraph.runtime.scheduler import Frame, Job

# Whose value a section shows: a job's, the item of a frame, one step's for every item of a fan-out, or the task.
Holder = Job | Frame | tuple[Job, Node] | Literal["task"]


class Section(NamedTuple):
    kind: str  # task, output or item; agents add their own
    name: str
    value: Any
    round: int | None = None


def ancestry(job: Job) -> Iterator[Section]:
    """The task, then each ancestor's output, then the items, outermost first."""
    return (section for _, section in held_before(job))


def held_before(job: Job) -> Iterator[tuple[Holder, Section]]:
    """`ancestry`, with where each value is held."""
    levels = [job]
    while levels[0].frame.outer and levels[0].frame.owner:
        levels.insert(0, levels[0].frame.owner)
    origins = origins_of(job.frame)
    items = [level.frame for level in levels if level.frame.body.item_name]
    shown_as_items = {frame.item.giver for frame in (*items, *origins.values()) if frame.item}

    def outputs(jobs: list[Job], number: int | None = None) -> Iterator[tuple[Holder, Section]]:
        for ancestor in jobs:
            for node, (holder, value) in _shown(ancestor, origins, shown_as_items).items():
                yield holder, Section("item" if node.step.fans_out else "output", _title(node), value, number)

    yield "task", Section("task", "task", job.frame.task)
    for level in levels:
        frame = level.frame
        if frame.owner and frame.outer and frame.owner.node.step.repeats:
            for number, earlier in enumerate(frame.owner.frames[: frame.path[-1]], 1):
                yield from outputs(earlier.jobs, number)
        yield from outputs([frame.jobs[node.index] for node in level.node.ancestors()])
    for frame in items:
        assert frame.item
        yield frame, Section("item", frame.body.item_name or "", frame.item.value)


def items_behind(frame: Frame) -> Iterator[Frame]:
    """The frames of the items that `frame` runs for, and of those that they came from in earlier fan-outs."""
    yield from origins_of(frame).values()
    around: Frame | None = frame
    while around:
        if around.body.item_name:
            yield around
        around = around.outer


def _title(node: Node) -> str:
    source = node.step.source
    return f"from {source.text}" if source else "earlier" if node.step.fans_out else node.name


def _shown(job: Job, origins: Origins, left_out: set[Job | None]) -> dict[Node, tuple[Holder, Any]]:
    step = job.node.step
    if not step.exports:
        return {job.node: (job, job.value)} if step.shown and job not in left_out else {}

    def inside(frame: Frame | None) -> dict[Node, tuple[Holder, Any]]:
        jobs = frame.jobs if frame and frame.status == "completed" else ()
        return {node: held for inner in jobs for node, held in _shown(inner, origins, left_out).items()}

    if not step.fans_out:
        return inside(last_completed(job))
    if (origin := origins.get(job)) and origin.item:
        return {job.node: (origin, origin.item.value), **inside(origin)}
    if job in left_out:
        return {}
    rows = [inside(frame) for frame in job.frames]
    ran = {node for row in rows for node in row}
    nodes = [n for n in step.arms[0].walk() if n in ran or (not ran and n.step.shown and not n.step.exports)]
    return {
        node: ((job, node), [row[node][1] if node in row else None for row in rows])
        for node in nodes
        if not node.step.fans_out
    }
