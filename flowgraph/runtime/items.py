"""The list that a fan-out runs over."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

from flowgraph.values.digests import digest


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
