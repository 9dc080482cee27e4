"""The items of a fan-out, and where each came from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from flowgraph.runtime.values import digest, fields_of, to_json

if TYPE_CHECKING:
    from flowgraph.runtime.job import Job
    from flowgraph.runtime.reading import Origins


class Rows:
    """A list that a fan-out runs over, and the step that gave it."""

    def __init__(self, values: Sequence[Any], giver: Job | None, task: Any) -> None:
        self.values = values
        self._giver = giver
        self._task = task

    @cached_property
    def tags(self) -> list[str]:
        """Each item's value and its number among equal values, so that a new row moves no other in the store."""
        seen: Counter[bytes] = Counter()
        tags = []
        for value in self.values:
            key = digest(value)
            seen[key] += 1
            tags.append(f"{key.hex()}.{seen[key]}")
        return tags

    @cached_property
    def lineage(self) -> set[int]:
        """The ids of the lists that its items came from: itself, what a function made it of, any that holds them."""
        lists = {id(self.values)}
        earlier = [self._task]
        if giver := self._giver:
            earlier += [giver.frame.input, *(giver.frame.jobs[node.index].value for node in giver.node.ancestors())]
        while giver and giver.node.step.kind in ("function", "pass", "approval") and len(giver.node.parents) < 2:
            if not (giver.node.reads_input and isinstance(giver.input, list | tuple)):
                break
            lists.add(id(giver.input))
            giver = giver.frame.jobs[giver.node.parents[0].index] if giver.node.parents else None
        for other in (found for value in earlier for found in _lists_in(value)):
            if id(other) not in lists and len(other) >= len(self.values) and self._texts <= set(map(to_json, other)):
                lists.add(id(other))
        return lists

    @cached_property
    def _texts(self) -> set[str]:
        return set(map(to_json, self.values))


def _lists_in(value: Any) -> Iterator[Sequence[Any]]:
    if isinstance(value, list | tuple):
        yield value
    elif fields := fields_of(value):
        for field in fields.values():
            yield from _lists_in(field)


@dataclass(slots=True)
class Item:
    value: Any
    origins: Origins
    position: tuple[int, ...]  # in the list, or in each of the lists that were joined
    rows: tuple[tuple[Rows, int], ...] = ()  # the lists that it was taken from, and where
    giver: Job | None = None  # the step whose whole output it is
    sources: tuple[Any, ...] = ()  # the frames of the fan-outs that it has just come through
