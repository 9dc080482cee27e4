"""A function works on a copy of what it is given.

An output has many readers. If one changed it in place, what the others see would depend on who ran first, and a resumed
run would see another value than the first did.
"""

import copy
import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from heapq import nlargest
from typing import Any

from pydantic import BaseModel

from flowgraph.runtime.values import SCALARS, lists_in

_LARGE = 1000  # entries, at any depth
_MOST_SHARED = 64
_MOST_COMPARED = 16


class Copies:
    """The copies of one run."""

    def __init__(self) -> None:
        self._shared: dict[tuple[Hashable, int], tuple[Any, Any]] = {}  # the original is kept, so that its id stays
        self._handed_on: dict[int, tuple[Sequence[Any], Sequence[Any]]] = {}

    def of(self, value: Any, shared_by: Hashable = None) -> Any:
        """The items of a fan-out may all read one large value. They share a copy, or the work would be quadratic."""
        if type(value) in SCALARS:
            return value
        if shared := self._shared.get((shared_by, id(value))):
            return shared[1]
        copier = _Copier()
        made = copier.whole(value)
        if shared_by and copier.entries > _LARGE:
            self._shared[shared_by, id(value)] = value, made
            for oldest in list(self._shared)[:-_MOST_SHARED]:
                self._shared.pop(oldest, None)
        return made

    def note_handed_on(self, output: Any, received: Iterable[Any]) -> None:
        """Find the lists that a function gave back unchanged. It goes by value, so that a replay finds the same."""
        longest = nlargest(_MOST_COMPARED, lists_in(output), key=len)
        originals = [found for value in received for found in lists_in(value)] if longest else []
        for given_back in longest:
            for original in originals:
                with suppress(Exception):  # the user's objects may refuse to be compared, as arrays do
                    if given_back == original:
                        self._handed_on[id(given_back)] = given_back, self.original_of(original)
                        break

    def original_of(self, values: Sequence[Any]) -> Sequence[Any]:
        return self._handed_on[id(values)][1] if id(values) in self._handed_on else values


class _Copier:
    """Copies data, and shares all else, such as a client. Data may hold itself, and nest too deeply for a recursion."""

    def __init__(self) -> None:
        self.entries = 0
        self._made: dict[int, Any] = {}
        self._unfinished: list[Any] = []

    def whole(self, value: Any) -> Any:
        made = self._shallow(value)
        for holder in self._unfinished:  # grows as it goes
            if isinstance(holder, list):
                list.__setitem__(holder, slice(None), [*map(self._shallow, holder)])
            elif isinstance(holder, dict):
                dict.update(holder, {key: self._shallow(field) for key, field in dict.items(holder)})
            else:
                for name in _field_names(holder):
                    with suppress(AttributeError):  # a field that is not yet set
                        object.__setattr__(holder, name, self._shallow(getattr(holder, name)))
        return made

    def _shallow(self, value: Any) -> Any:
        kind = type(value)
        if kind in SCALARS:
            return value
        if id(value) not in self._made:
            self._made[id(value)] = value.copy() if kind is dict or kind is list else self._unusual(value)
            self._queue(self._made[id(value)], value)
        return self._made[id(value)]

    def _unusual(self, value: Any) -> Any:
        if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_fields")):
            self.entries += len(value)
            return tuple.__new__(type(value), map(self._shallow, value))
        if isinstance(value, dict | list | set) or _is_record(value):
            with suppress(TypeError):  # a class that cannot be made again from its contents
                return copy.copy(value)
        return value

    def _queue(self, made: Any, original: Any) -> None:
        if made is original or isinstance(made, tuple):
            return
        if isinstance(made, dict | list | set):
            self.entries += len(made)
            parts = dict.values(made) if isinstance(made, dict) else made
            if not (isinstance(made, set) or SCALARS.issuperset(map(type, parts))):
                self._unfinished.append(made)
        elif isinstance(made, BaseModel):
            self._queue(vars(made), None)
            self._queue(made.model_extra, None)
        else:
            self.entries += 1
            self._unfinished.append(made)


def _field_names(record: Any) -> Iterable[str]:
    return [field.name for field in dataclasses.fields(record)]


def _is_record(value: Any) -> bool:
    """A model or a dataclass that is only data. Hidden state, as in an ORM's row, ties an object to its identity."""
    if isinstance(value, BaseModel):
        names: Iterable[str] = ()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = _field_names(value)
    else:
        return False
    return not any(name[0] == "_" and name not in names for name in getattr(value, "__dict__", ()))
