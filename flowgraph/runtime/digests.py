"""The digests of what a stored run's steps receive."""

from typing import Any

from flowgraph.runtime.values import digest_and_size

_LARGE = 32 * 1024
_MOST_KEPT = 64


class Digests:
    """Every item of a fan-out may read the same large value, so the latest of those are hashed once."""

    def __init__(self) -> None:
        self._large: dict[int, tuple[Any, bytes, int]] = {}  # the value is kept, so that its id stays

    def of(self, value: Any) -> str:
        _, key, size = known = self._large.pop(id(value), None) or (value, *digest_and_size(value))
        if size > _LARGE:
            self._large[id(value)] = known
            for oldest in list(self._large)[:-_MOST_KEPT]:
                self._large.pop(oldest, None)
        return key.hex()
