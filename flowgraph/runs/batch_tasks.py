"""Names the tasks of a batch, so that each keeps its run when others are added, removed or moved."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from flowgraph.store.scratch import DiskCounter
from flowgraph.syntax import did_you_mean, nearest
from flowgraph.values.digests import digest, digest_in_any_order
from flowgraph.values.file import File
from flowgraph.values.text import brief, fields_of

Key = str | Callable[[Any], Any]
"""What identifies a task: the name of one of its fields, or a function of it."""


@dataclass(frozen=True, slots=True)
class Task:
    run_id: str
    value: Any
    images: Sequence[Any] = ()
    is_stored: bool = False  # it was read from the store, and `images` are all that it had


class TaskNames:
    """A task is known by its key, or else by all that it is given and its number among equal tasks."""

    def __init__(
        self, batch: str, key: Key | None, images: Sequence[Any] | None, *, format_1: bool, in_memory: bool
    ) -> None:
        self._batch, self._key, self._images, self._format_1 = batch, key, images, format_1
        self._counts: Counter[str] | DiskCounter = Counter() if in_memory else DiskCounter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if isinstance(self._counts, DiskCounter):
            self._counts.close()

    def task(self, index: int, value: Any, called: str = "") -> Task:
        """`called` is how an error speaks of the task."""
        if isinstance(value, Task):
            return value
        own = self._images[index] if self._images else None
        images = own if isinstance(own, list) else [own] if own else []
        if self._key is not None:
            called = called or f"The task at index {index}"
            name = _name_for(identity := _key_of(value, self._key, called))
        elif self._format_1:
            name = digest(value).hex()[:12]
        else:
            name = digest_in_any_order(value, *map(_content_of, images)).hex()[:12]
        if (number := self._count(name)) > 1 and self._key is not None:
            raise ValueError(f"{called} has the key {brief(identity)}, as an earlier one does.")
        return Task(f"{self._batch}/{name}-{number}", value, images)

    def _count(self, name: str) -> int:
        if isinstance(self._counts, DiskCounter):
            return self._counts.add(name)
        self._counts[name] += 1
        return self._counts[name]


def is_named_by(key: Callable[[Any], Any], task: Task) -> bool:
    """Whether a stored task got its name from that key."""
    try:
        return task.run_id.endswith(f"/{_name_for(key(task.value))}-1")
    except Exception:  # the key that named it did not raise
        return False


def _name_for(identity: Any) -> str:
    return digest_in_any_order("key", identity).hex()


def _key_of(task: Any, key: Key, called: str) -> Any:
    if callable(key):
        found = key(task)
    else:
        fields = task if isinstance(task, Mapping) else fields_of(task) or {}
        if key not in fields:
            near = did_you_mean(nearest(key, map(str, fields)))
            raise ValueError(f"{called} has no field '{key}', which is the key.{near}")
        found = fields[key]
    if found is None or (isinstance(found, str) and not found):
        raise ValueError(f"{called} has an empty key.")
    return found


def _content_of(image: Any) -> str:
    with suppress(OSError, ValueError, TypeError):  # the task's own run says what is wrong with it
        return (image if isinstance(image, File) else File(image)).fingerprint
    return str(image)
