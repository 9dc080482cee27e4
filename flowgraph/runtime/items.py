"""The items of a fan-out, and where each came from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from flowgraph.values.digests import digest

if TYPE_CHECKING:
    from flowgraph.runtime.job import Job
    from flowgraph.runtime.reading import Origins


class Rows:
    """A list that a fan-out runs over."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = values
        self.counted: set[Hashable] = set()  # the steps whose calls for all these rows `agents/repeats.py` has counted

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


@dataclass(slots=True)
class Item:
    value: Any
    origins: Origins
    position: tuple[int, ...]  # in the list, or in each of the lists that were joined
    rows: tuple[tuple[Rows, int], ...] = ()  # the lists that it was taken from, and where
    giver: Job | None = None  # the step whose whole output it is
    sources: tuple[Any, ...] = ()  # the frames of the fan-outs that it has just come through
    absent: bool = False  # it stands for a step that failed or did not run, and reads as that step does
