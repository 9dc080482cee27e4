"""Makes a value read-only at every depth, so that many items can share it."""

import copy
import functools
import sys
from collections import deque
from types import MappingProxyType, SimpleNamespace
from typing import Any

from flowgraph.values import read_only
from flowgraph.values.kinds import (
    is_hashable,
    is_only_data,
    kind_of_data,
    pandas_copies_on_write,
    replace_cells,
    replace_objects,
)
from flowgraph.values.read_only import CONTAINERS, attributes_of, with_attributes
from flowgraph.values.text import SCALARS


def handle_on(twin: Any) -> Any:
    """An array's shape and a frame's columns can be set, so each item has an object of its own over the shared data."""
    way = kind_of_data(twin.__class__)
    if way == "table":
        return twin.copy(deep=not pandas_copies_on_write())
    return twin.view() if way == "array" else twin


class NoTwin(Exception):
    """A part of the value cannot be made read-only, so each item gets a copy after all."""


class Freezer:
    """Makes the read-only twin of one value."""

    def __init__(self) -> None:
        self._made: dict[int, Any] = {}

    def twin(self, value: Any, is_top: bool = False) -> Any:
        if type(value) in SCALARS:
            return value
        if id(value) not in self._made:
            self._made[id(value)] = self._anew(value, is_top)
        return self._made[id(value)]

    def _anew(self, value: Any, is_top: bool) -> Any:
        kind: Any = type(value)
        if kind in CONTAINERS:
            return self._container(value)
        match kind_of_data(kind):
            case "other" | "twin":
                return value
            case "tuple":
                return tuple.__new__(kind, map(self.twin, value))
            case "proxy":
                return MappingProxyType({key: self.twin(part) for key, part in value.items()})
            case "array" if kind is sys.modules["numpy"].ndarray:
                made = value.copy(order="K")
                if value.dtype == object:
                    replace_cells(made, self.twin)
                made.flags.writeable = False
                return made if is_top else made.view()  # a view cannot be made writeable again
            case "table" if is_top:
                made = value.copy()
                replace_objects(made, self.twin)
                return made
            case "model" | "record" if is_hashable(value):
                return value
            case "model" if _sets_through_its_dict(kind) and is_only_data(vars(value), ()):
                made = copy.copy(value)
                names = "__dict__", "__pydantic_extra__", "__pydantic_private__"
                parts = {name: getattr(made, name) for name in names}
                return with_attributes(made, {name: self._container(p) for name, p in parts.items() if p is not None})
            case "record" if kind is not SimpleNamespace and read_only.has_twin(kind):
                attributes = attributes_of(value)
                if not is_only_data(attributes, value.__dataclass_fields__):
                    return value
                return read_only.dataclass_twin(kind, {name: self.twin(part) for name, part in attributes.items()})
        raise NoTwin

    def _container(self, value: Any) -> Any:
        if isinstance(value, dict) and not SCALARS.issuperset(map(type, value.values())):
            value = value.copy()
            for key, part in value.items():
                value[key] = self.twin(part)
        elif isinstance(value, list):
            value = list(map(self.twin, value))
        elif isinstance(value, deque):
            value = deque(map(self.twin, value), value.maxlen)
        return read_only.container_twin(value)


@functools.lru_cache(maxsize=256)
def _sets_through_its_dict(kind: Any) -> bool:
    """Whether a read-only `__dict__` stops every assignment to a model, and no reading of it."""
    members = (member for base in kind.__mro__ for member in vars(base).values())
    has_cache = any(isinstance(member, functools.cached_property) for member in members)
    return not has_cache and not kind.model_config.get("validate_assignment")
