"""Reads references from running frames."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from flowgraph.common.errors import StepError
from flowgraph.compiler.graph import Reference
from flowgraph.syntax.fields import is_index
from flowgraph.values.text import brief

if TYPE_CHECKING:
    from flowgraph.runtime.scheduler import Frame, Job

Origins = Mapping["Job", "Frame"]  # for each `each` that an item came through, the frame that it came from


@dataclass(slots=True)
class One:
    value: Any
    job: Job | None = None  # the step whose output it is
    item_of: Frame | None = None  # the frame whose item it is


@dataclass(slots=True)
class Many:
    """A name inside an `each`: one value an item. Without a name, the body's output."""

    each: Job
    name: str | None

    def of(self, frame: Frame, origins: Origins) -> Found:
        if frame.status != "completed":
            return None
        if self.name is not None:
            return find_in(frame, self.name, origins)
        return One(frame.output, frame.jobs[frame.sinks[0].index] if len(frame.sinks) == 1 else None)


Found = One | Many | None  # `None` is a step that did not run


def origins_of(frame: Frame) -> Origins:
    return frame.item.origins if frame.item else {}


def last_completed(job: Job) -> Frame | None:
    """The arm that was taken, or the last round."""
    return next((frame for frame in reversed(job.frames) if frame.status == "completed"), None)


def find_in(frame: Frame, name: str, origins: Origins) -> Found:
    node = frame.body.exports.get(name)
    return find_under(frame.jobs[node.index], name, origins) if node else None


def find_under(job: Job, name: str, origins: Origins) -> Found:
    node = job.node
    is_itself = node.named and node.name == name
    if node.step.fans_out:
        many = Many(job, None if is_itself else name)
        return many.of(origins[job], origins) if job in origins else many
    if is_itself:
        return One(job.value, job) if job.status == "completed" else None
    frame = last_completed(job)
    return find_in(frame, name, origins) if frame else None


def find(reference: Reference, reader: Frame) -> Found:
    if reference.kind == "task":
        return One(reader.task)
    frame = reader
    for _ in range(reference.up):
        assert frame.outer
        frame = frame.outer
    if reference.node is None:
        assert frame.item
        return None if frame.item.absent else One(frame.item.value, None, frame)
    if reference.kind == "previous":
        if frame.previous is None:
            return find(reference.first_round, reader) if reference.first_round else None
        frame = frame.previous
    return find_under(frame.jobs[reference.node.index], reference.name, origins_of(reader))


def value_of(found: Found, origins: Origins, reference: Reference | None = None) -> Any:
    if isinstance(found, Many):
        return [value_of(found.of(frame, origins), origins, reference) for frame in found.each.frames]
    if found is None:
        return None
    return _follow_fields(found.value, reference) if reference and reference.fields else found.value


def read(reference: Reference, reader: Frame) -> Any:
    return value_of(find(reference, reader), origins_of(reader), reference)


def _follow_fields(value: Any, reference: Reference) -> Any:
    missing = object()
    for name in reference.fields:
        if value is None:
            return None
        if isinstance(value, Mapping):
            key = int(name) if name not in value and is_index(name) else name
            inner = value.get(key, None if reference.declared else missing)
        elif is_index(name) and isinstance(value, Sequence) and not isinstance(value, str):
            inner = value[int(name)] if -len(value) <= int(name) < len(value) else missing
        else:
            # A plan's references are written by a model, so they reach data alone.
            inner = missing if name.startswith("_") else getattr(value, name, missing)
        if inner is missing or callable(inner):
            raise StepError(f"'{reference.text}' cannot be read: {brief(value)} has no field '{name}'.")
        value = inner
    return value
