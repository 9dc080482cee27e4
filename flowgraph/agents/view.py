"""What a step can see of the run so far: its ancestors' outputs in written order, and nothing of other items."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from flowgraph.compiler.graph import Node
from flowgraph.runtime.items import Item
from flowgraph.runtime.reading import Origins, last_completed, origins_of
from flowgraph.values.text import fields_of

if TYPE_CHECKING:
    from flowgraph.runtime.frame import Frame
    from flowgraph.runtime.job import Job

_LEFT_OUT = object()


class Section(NamedTuple):
    kind: str  # task, output or item; agents add their own
    name: str
    value: Any
    round: int | None = None


def ancestry(job: Job, left_out: Iterable[Job | None] = ()) -> Iterator[Section]:
    """The task, then each ancestor's output, then the items, outermost first."""
    levels = [job]
    while levels[0].frame.outer and levels[0].frame.owner:
        levels.insert(0, levels[0].frame.owner)
    origins = origins_of(job.frame)
    items = [level.frame for level in levels if level.frame.body.item_name]
    unseen = {frame.item.giver for frame in (*items, *origins.values()) if frame.item}
    unseen.update(left_out)

    def outputs(jobs: list[Job], number: int | None = None) -> Iterator[Section]:
        for ancestor in jobs:
            for node, value in _shown(ancestor, origins, unseen).items():
                yield Section("item" if node.step.fans_out else "output", _title(node), value, number)

    yield Section("task", "task", job.frame.task)
    for level in levels:
        frame = level.frame
        if frame.owner and frame.outer and frame.owner.node.step.repeats:
            for number, earlier in enumerate(frame.owner.frames[: frame.path[-1]], 1):
                yield from outputs(earlier.jobs, number)
        yield from outputs([frame.jobs[node.index] for node in level.node.ancestors()])
    for frame in items:
        assert frame.item
        yield Section("item", frame.body.item_name or "", frame.item.value)


def visible(job: Job) -> list[Section]:
    """`ancestry` without the lists that the job's items came from, so that a prompt holds one row and not all."""
    lineages = [rows.lineage for item in _items_behind(job.frame) for rows, _ in item.rows]
    sections = list(ancestry(job, (each for lineage in lineages for each in lineage.fan_outs)))
    if not lineages:
        return sections

    def is_left_out(values: Sequence[Any]) -> bool:
        ids = (id(values), id(job.run.copies.original_of(values)))
        return any(not lineage.lists.isdisjoint(ids) for lineage in lineages)

    trimmed = [section._replace(value=_without(section.value, is_left_out)) for section in sections]
    trimmed[-1] = sections[-1]
    return [section for section in trimmed if section.value is not _LEFT_OUT]


def _title(node: Node) -> str:
    source = node.step.source
    return f"from {source.text}" if source else "earlier" if node.step.fans_out else node.name


def _shown(job: Job, origins: Origins, left_out: set[Job | None]) -> dict[Node, Any]:
    step = job.node.step
    if not step.exports:
        return {job.node: job.value} if step.shown and job not in left_out else {}

    def inside(frame: Frame | None) -> dict[Node, Any]:
        jobs = frame.jobs if frame and frame.status == "completed" else ()
        return {node: value for inner in jobs for node, value in _shown(inner, origins, left_out).items()}

    if not step.fans_out:
        return inside(last_completed(job))
    if (origin := origins.get(job)) and origin.item:
        return {job.node: origin.item.value} | inside(origin)
    if job in left_out:
        return {}
    rows = [inside(frame) for frame in job.frames]
    ran = {node for row in rows for node in row}
    nodes = [n for n in step.arms[0].walk() if n in ran or (not ran and n.step.shown and not n.step.exports)]
    return {node: [row.get(node) for row in rows] for node in nodes if not node.step.fans_out}


def _items_behind(frame: Frame) -> Iterator[Item]:
    for origin in origins_of(frame).values():
        if origin.item:
            yield origin.item
    around: Frame | None = frame
    while around:
        if around.body.item_name and around.item:
            yield around.item
        around = around.outer


def _without(value: Any, is_left_out: Callable[[Sequence[Any]], bool]) -> Any:
    if isinstance(value, list | tuple):
        return _LEFT_OUT if is_left_out(value) else value
    if not (fields := fields_of(value)):
        return value
    kept = {name: _without(field, is_left_out) for name, field in fields.items()}
    if all(kept[name] is field for name, field in fields.items()):
        return value
    return {name: field for name, field in kept.items() if field is not _LEFT_OUT} or _LEFT_OUT
