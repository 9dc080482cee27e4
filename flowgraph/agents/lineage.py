"""What a fan-out's list was made of, so that each item's prompt can leave it out.

It follows the data back through functions, and stops at an agent: what an agent chose from is context, not rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from flowgraph.runtime.reading import Many, find, last_completed, origins_of, value_of
from flowgraph.values.text import lists_in, to_json

if TYPE_CHECKING:
    from flowgraph.runtime.frame import Frame
    from flowgraph.runtime.job import Job


class Lineage:
    def __init__(self, values: Sequence[Any], giver: Job | None) -> None:
        self.lists = {id(values)}
        self.fan_outs: set[Job | None] = set()  # their steps' lists are built anew for each prompt, and have no id
        self._values = values
        # A job, and whether a function has read its output. Until one has, the list is only being handed on.
        self._pending = [(giver, False)] if giver and not isinstance(values, range) else []
        seen = set()
        while self._pending:
            if (entry := self._pending.pop()) not in seen:
                seen.add(entry)
                self._follow(*entry)

    def _follow(self, job: Job, was_read: bool) -> None:
        node, step = job.node, job.node.step
        if was_read:
            self._take(job.value)
        if step.fans_out:
            self._take_fan_out(job)
        elif step.exports:
            self._follow_output(last_completed(job), was_read)
        elif step.kind in ("function", "pass", "approval"):
            if node.reads_input:
                self._follow_input(job, was_read or step.kind == "function")
            for reference in node.references.values():
                found = find(reference, job.frame)
                if isinstance(found, Many):
                    self._pending.append((found.each, True))
                elif found and found.job:
                    self._pending.append((found.job, True))
                else:
                    self._take(value_of(found, {}))

    def _follow_output(self, frame: Frame | None, was_read: bool) -> None:
        if frame:
            self._pending += [(frame.jobs[node.index], was_read) for node in frame.sinks]

    def _follow_input(self, job: Job, was_read: bool) -> None:
        frame = job.frame
        block = frame.owner if frame.outer else None
        if job.node.parents:
            self._pending += [(frame.jobs[parent.index], was_read) for parent in job.node.parents]
        elif block and block.node.step.repeats and frame.previous:
            self._follow_output(frame.previous, was_read)
        elif block and not block.node.step.fans_out:
            self._follow_input(block, was_read)
        elif was_read:
            self._take(frame.input)

    def _take_fan_out(self, job: Job) -> None:
        self.fan_outs.add(job)
        items = [frame.item for frame in job.frames if frame.item]
        for rows in {rows for item in items for rows, _ in item.rows}:
            self.lists |= rows.lineage.lists
            self.fan_outs |= rows.lineage.fan_outs
        # The fan-outs around it may still be running, and are shown only as the reader's own item.
        around = origins_of(job.frame)
        self._pending += [(each, False) for each in {each for item in items for each in item.origins} - around.keys()]

    def _take(self, value: Any) -> None:
        """A whole list was the function's material. Of an object's lists, only those that look it."""
        if isinstance(value, list | tuple):
            self.lists.add(id(value))
            return
        for inner in lists_in(value):
            if len(inner) == len(self._values) or not self._texts.isdisjoint(map(to_json, inner)):
                self.lists.add(id(inner))

    @cached_property
    def _texts(self) -> set[str]:
        return set(map(to_json, self._values))
