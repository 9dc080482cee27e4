"""What an agent sees by default: all that came before it, without the lists that its fan-outs name.

A list is left out because of where it is, and never because of what it holds. `compiler/lists.py` finds the same places
without a run, for `explain`.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from flowgraph.agents.repeats import check_repeats
from flowgraph.compiler.graph import Reference
from flowgraph.runtime.reading import Found, Many, One, find, last_completed, value_of
from flowgraph.runtime.scheduler import Frame, Job
from flowgraph.steps.ancestry import Holder, Section, held_before, items_behind
from flowgraph.values.shown import shown_fields
from flowgraph.values.text import fields_of

_Path = tuple[str, ...]
_LEFT_OUT = object()


def visible(job: Job) -> list[Section]:
    """Raises `LimitError` if the items of its fan-out would repeat too much."""
    held = list(held_before(job))
    items = list(items_behind(job.frame))
    if not items:
        return [section for _, section in held]
    # An output that is an item is shown as that item.
    as_items = {frame.item.giver: frame for frame in items if frame.item and frame.item.giver}
    left_out: dict[Holder, list[_Path]] = {}
    for frame in items:
        for holder, path in _list_of(frame):
            left_out.setdefault(as_items.get(holder, holder) if isinstance(holder, Job) else holder, []).append(path)
    kept = [
        (holder, section._replace(value=value))
        for holder, section in held[:-1]  # the last is its own item
        if (value := _without(section.value, left_out.get(holder, []))) is not _LEFT_OUT
    ]
    check_repeats(job, kept, left_out.keys())
    return [*(section for _, section in kept), held[-1][1]]


def _list_of(frame: Frame) -> Iterator[tuple[Holder, _Path]]:
    """Where the list is that this frame's item was taken from."""
    each, item = frame.owner, frame.item
    assert each and item
    if not (item.rows and (source := each.node.step.source)):
        return
    found = find(source, each.frame)
    while isinstance(found, Many) and found.each in item.origins:
        found = found.of(item.origins[found.each], item.origins)
    if isinstance(found, One) and not isinstance(value_of(found, {}, source), int):  # a count is no list
        yield from _place_of(found, source, ())


def _place_of(found: Found, reference: Reference, fields: _Path) -> Iterator[tuple[Holder, _Path]]:
    if reference.kind == "task":
        yield "task", reference.fields + fields
    elif isinstance(found, One) and found.item_of:
        yield found.item_of, reference.fields + fields
    elif isinstance(found, One) and found.job:
        yield from _place_shown(found.job, reference.fields + fields)


def _place_shown(job: Job, fields: _Path) -> Iterator[tuple[Holder, _Path]]:
    """A block, an approval and `pass` are not shown, but stand for the value that they hand on."""
    while job.node.step.hands_on and len(job.node.parents) == 1:
        job = job.frame.jobs[job.node.parents[0].index]
    node, step, frame = job.node, job.node.step, job.frame
    if step.shown and not step.exports:
        yield job, fields
    elif step.fans_out:
        if len(sinks := step.arms[0].sinks) == 1 and not fields:
            yield (job, sinks[0]), ()
    elif step.exports:
        if (inside := last_completed(job)) and len(inside.sinks) == 1:
            yield from _place_shown(inside.jobs[inside.sinks[0].index], fields)
    elif step.hands_on:
        if not node.parents and (frame.body.item_name or not frame.outer):
            yield frame if frame.body.item_name else "task", fields
    else:
        for reference in node.references.values():
            yield from _place_of(find(reference, frame), reference, fields) if reference.kind != "previous" else ()


def _without(value: Any, paths: list[_Path]) -> Any:
    """A value that would be left empty is left out."""
    if not paths:
        return value
    if () in paths:
        return _LEFT_OUT
    inner: dict[str, list[_Path]] = {}
    for first, *rest in paths:
        inner.setdefault(first, []).append(tuple(rest))
    if isinstance(value, list | tuple):
        names = getattr(value, "_fields", None) or [None] * len(value)
        spellings = [(str(index), str(index - len(value)), name) for index, name in enumerate(names)]
        elements = (
            _without(element, [path for name in its_names for path in inner.get(name, ())])
            for element, its_names in zip(value, spellings, strict=True)
        )
        return [element for element in elements if element is not _LEFT_OUT] or _LEFT_OUT
    if isinstance(value, BaseModel):
        fields: Mapping[Any, Any] | None = shown_fields(value, {name for name, rest in inner.items() if () in rest})
    else:
        fields = value if isinstance(value, Mapping) else fields_of(value)
    if fields is None:
        return value
    kept = {name: _without(field, inner.get(str(name), [])) for name, field in fields.items()}
    return {name: field for name, field in kept.items() if field is not _LEFT_OUT} or _LEFT_OUT
