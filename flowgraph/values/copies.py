"""A function works on a copy of what it is given.

An output has many readers. If one changed it in place, what the others see would depend on who ran first, and a resumed
run would see another value than the first did.
"""

import copy
import dataclasses
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

from pydantic import BaseModel

from flowgraph.values.text import SCALARS

_DICTS = frozenset({dict, OrderedDict, defaultdict, Counter})  # other subclasses may do anything when they are filled
_LARGE = 200  # entries, at any depth
_MOST_SHARED = 64


@dataclasses.dataclass(slots=True)
class _Large:
    original: Any  # kept, so that its id stays
    first_item: object
    shared: Any = None


class Copies:
    """The copies of one run."""

    def __init__(self) -> None:
        self._large: dict[tuple[Hashable, int], _Large] = {}

    def of(self, value: Any, step: Hashable = None, item: object = None) -> Any:
        """A step's items may all be given one large value. They share a copy, or the work would be quadratic."""
        if type(value) in SCALARS:
            return value
        try:
            return _Copier(self._large, step, item).copy(value)
        except RecursionError:
            return value


class _Copier:
    """Copies data, which may hold itself, and shares all else, such as a client."""

    def __init__(self, large: dict[tuple[Hashable, int], _Large], step: Hashable, item: object) -> None:
        self._large, self._step, self._item = large, step, item
        self._entries = 0
        self._made: dict[int, Any] = {}

    def copy(self, value: Any) -> Any:
        if type(value) in SCALARS:
            return value
        if id(value) in self._made:
            return self._made[id(value)]
        if self._item is None:
            return self._anew(value)
        key, before = (self._step, id(value)), self._entries
        large = self._large.get(key)
        if large and large.first_item is not self._item:
            if large.shared is None:
                large.shared = self._anew(value)
            return large.shared
        made = self._anew(value)
        if self._entries - before > _LARGE:
            self._large[key] = _Large(value, self._item)
            for oldest in list(self._large)[:-_MOST_SHARED]:
                self._large.pop(oldest, None)
        return made

    def _anew(self, value: Any) -> Any:
        kind = type(value)
        if kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_fields")):
            self._entries += len(value)
            return tuple.__new__(kind, map(self.copy, value))
        if kind is list or kind is set or kind in _DICTS:
            made = self._made[id(value)] = value.copy()
            self._fill(made)
        elif _is_record(value):
            made = self._made[id(value)] = copy.copy(value)
            if isinstance(made, BaseModel):
                self._fill(vars(made))
                self._fill(made.model_extra or {})
            else:
                fields = {name: getattr(made, name) for name in _field_names(made) if hasattr(made, name)}
                self._fill(fields)
                for name, field in fields.items():
                    object.__setattr__(made, name, field)
        else:
            return value
        return made

    def _fill(self, made: Any) -> None:
        """Put copies in place of the parts of a shallow copy."""
        self._entries += len(made)
        if isinstance(made, list) and not SCALARS.issuperset(map(type, made)):
            made[:] = map(self.copy, made)
        elif isinstance(made, dict) and not SCALARS.issuperset(map(type, made.values())):
            for key, part in made.items():
                made[key] = self.copy(part)


def _field_names(record: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(record)]


def _is_record(value: Any) -> bool:
    """A model or a dataclass that is only data, and that can be changed at some depth."""
    kind = type(value)
    if not (isinstance(value, BaseModel) or dataclasses.is_dataclass(kind)) or hasattr(kind, "__del__"):
        return False
    with suppress(TypeError):
        hash(value)
        return False  # it is frozen throughout, or is known by its identity
    # Hidden state, as in an ORM's row, also ties an object to its identity.
    names = () if isinstance(value, BaseModel) else _field_names(value)
    return not any(name[0] == "_" and name not in names for name in getattr(value, "__dict__", ()))
