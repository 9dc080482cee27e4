"""What a stored run's steps receive: a digest for the key, and a copy for the function.

A function that changed its input in place would change an output that is already stored, and a resumed run would see
another value than the first did. So it gets a copy.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from flowgraph.runtime.values import copied, digest_and_size

_LARGE = 32 * 1024
_MOST_KEPT = 64


@dataclass
class Snapshot:
    value: Any
    digest: str
    large: bool

    @cached_property
    def _shared_copy(self) -> Any:
        return copied(self.value)

    def copy(self, *, may_share: bool) -> Any:
        return self._shared_copy if may_share and self.large else copied(self.value)


class Snapshots:
    """Every item of a fan-out may read the same large value, so the latest of those are hashed and copied once."""

    def __init__(self) -> None:
        self._large: dict[int, Snapshot] = {}

    def of(self, value: Any) -> Snapshot:
        snapshot = self._large.pop(id(value), None)
        if snapshot is None:
            key, size = digest_and_size(value)
            snapshot = Snapshot(value, key.hex(), size > _LARGE)
        if snapshot.large:
            self._large[id(value)] = snapshot
            for oldest in list(self._large)[:-_MOST_KEPT]:
                self._large.pop(oldest, None)
        return snapshot
