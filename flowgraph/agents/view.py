"""What a step can see of the run so far: its ancestors' outputs in written order, and nothing of other items."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from flowgraph.runtime.items import Item
from flowgraph.runtime.reading import origins_of
from flowgraph.steps.ancestry import Section, ancestry
from flowgraph.values.text import fields_of

if TYPE_CHECKING:
    from flowgraph.runtime.frame import Frame
    from flowgraph.runtime.job import Job

_LEFT_OUT = object()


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
