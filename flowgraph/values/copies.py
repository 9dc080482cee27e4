"""A function works on a copy of what it is given, and the run keeps a copy of what it returns.

An output has many readers. If one changed it in place, what the others see would depend on who ran first, and a resumed
run would see another value than the first did. Data is copied at every depth. Anything else, such as a client, is not.

A copy for each of 10,000 items of a table that they all read would be quadratic work. So when a second item of a step
is given the same large value, it and those after it share one read-only twin. Only the large part is shared: a small
dict that holds the table is still each item's own.
"""

import copy
import dataclasses
from collections.abc import Hashable
from contextlib import suppress
from types import MappingProxyType
from typing import Any

from flowgraph.common.errors import StepError
from flowgraph.values import read_only, records
from flowgraph.values.forms import library_of
from flowgraph.values.kinds import (
    is_hashable,
    is_only_data,
    kind_of_data,
    pandas_copies_on_write,
    replace_cells,
    replace_objects,
)
from flowgraph.values.read_only import CONTAINERS, ReadOnlyError, attributes_of, with_attributes
from flowgraph.values.text import SCALARS
from flowgraph.values.twins import Freezer, NoTwin, handle_on

_LARGE = 1000  # entries, at any depth
_BYTES_AN_ENTRY = 512  # of an array, which take about as long to copy as one entry of a dict
_MOST_REMEMBERED = 256
_DEEPEST = 60  # below this depth, containers are filled from a list, so that the stack does not overflow


@dataclasses.dataclass(slots=True)
class _Large:
    """A large value that a step has met."""

    original: Any  # kept, so that its id stays
    first_item: object
    shared: Any = None
    ends: tuple[int, ...] = ()
    is_shareable: bool = True


class Copies:
    """The copies of one run."""

    def __init__(self) -> None:
        self._given: dict[tuple[Hashable, int], _Large] = {}
        self._returned: dict[tuple[Hashable, int], _Large] = {}
        self._twins: dict[Hashable, dict[int, _Large]] = {}  # by step, and then by the twin's id

    def of(self, value: Any, step: Hashable = None, item: object = None) -> Any:
        """What a step's function is given in place of `value`."""
        if type(value) in SCALARS:
            return value
        return (_Copier() if item is None else _InputCopier(self, step, item)).whole(value)

    def kept(self, output: Any, step: Hashable = None, item: object = None) -> Any:
        """What the run keeps of an output: ordinary types, which the function that made it can no longer reach."""
        if self._twins:
            for large in list(self._twins.get(step, {}).values()):
                _check_ends(large)
        if type(output) in SCALARS:
            return output
        return _OutputCopier(self, step, item).whole(output)

    def explain(self, error: BaseException, step: Hashable = None) -> None:
        """Raise an error that says what to write, if `error` is numpy's refusal to change a shared array."""
        if isinstance(error, ValueError) and step in self._twins and "read-only" in str(error):
            raise ReadOnlyError(f"{error}. {read_only.ADVICE}") from error

    def _remember(self, table: dict[tuple[Hashable, int], _Large], step: Hashable, large: _Large) -> None:
        key = step, id(large.original)
        table.pop(key, None)
        table[key] = large
        if len(table) > _MOST_REMEMBERED:
            oldest = next(iter(table))
            self._twins.get(oldest[0], {}).pop(id(table.pop(oldest).shared), None)


def _ends(twin: Any) -> tuple[int, ...]:
    return (len(twin), *map(id, twin[:1] + twin[-1:])) if isinstance(twin, list) else ()


def _check_ends(large: _Large) -> None:
    """`heapq` changes a list without calling its methods, so that can only be noticed afterwards."""
    if large.ends and large.ends != _ends(large.shared):
        raise ReadOnlyError(read_only.ADVICE)


class _Copier:
    """Copies one value, which may hold itself."""

    def __init__(self) -> None:
        self.entries = 0
        self._depth = 0
        self._made: dict[int, tuple[Any, Any]] = {}  # the original is kept, so that its id stays
        self._unfilled: list[Any] = []

    def whole(self, value: Any) -> Any:
        try:
            made = self.copy(value)
            while self._unfilled:
                self._fill(self._unfilled.pop())
        except RecursionError:
            raise StepError("A value nests too deeply to be copied. Refer to its parts by an id instead.") from None
        return made

    def copy(self, value: Any) -> Any:
        if type(value) in SCALARS:
            return value
        if known := self._made.get(id(value)):
            return known[1]
        self._depth += 1
        made = self._first(value)
        self._depth -= 1
        return made

    def _anew(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind in CONTAINERS:
            made = value.copy()
            self._made[id(value)] = value, made
            self._fill(made)
            return made
        return getattr(self, f"_{kind_of_data(kind)}")(value)

    _first = _anew

    def _note(self, value: Any, made: Any) -> Any:
        self._made[id(value)] = value, made
        return made

    def _fill(self, made: Any) -> None:
        """Put copies in place of the parts of a shallow copy."""
        self.entries += len(made)
        is_dict = isinstance(made, dict)
        if SCALARS.issuperset(map(type, made.values() if is_dict else made)) or isinstance(made, set):
            return
        if self._depth > _DEEPEST:
            self._unfilled.append(made)
        elif is_dict:
            for key, part in made.items():
                if type(part) not in SCALARS:
                    made[key] = self.copy(part)
        else:
            parts = list(map(self.copy, made))
            made.clear()
            made += parts

    def _other(self, value: Any) -> Any:
        return value

    def _flat(self, value: Any) -> Any:
        return self._note(value, copy.copy(value))

    def _tuple(self, value: Any) -> Any:
        if self._depth > _DEEPEST and is_hashable(value):
            return value
        self.entries += len(value)
        if SCALARS.issuperset(map(type, value)):
            return value
        return self._note(value, tuple.__new__(type(value), map(self.copy, value)))

    def _proxy(self, value: Any) -> Any:
        return self._note(value, MappingProxyType(self._anew(dict(value))))

    def _twin(self, value: Any) -> Any:
        return self._note(value, self._anew(read_only.ordinary(value)))

    def _subclass(self, value: Any) -> Any:
        content, attributes = records.subclass_parts(value)
        if not is_only_data(attributes, ()):
            return value
        self._note(value, value)  # in case it holds itself
        depth, self._depth = self._depth, min(self._depth, _DEEPEST)  # its parts must be in place before it is built
        content, attributes = self._anew(content), self._anew(attributes)
        self._depth = depth
        return self._note(value, records.BUILDERS["subclass"](type(value), content, attributes))

    def _model(self, value: Any) -> Any:
        if not is_only_data(vars(value), ()) or is_hashable(value):
            return value
        made = self._note(value, copy.copy(value))
        for part in (vars(made), made.__pydantic_extra__, made.__pydantic_private__):
            if part:
                self._fill(part)
        return made

    def _record(self, value: Any) -> Any:
        attributes = attributes_of(value)
        if is_hashable(value) or not is_only_data(attributes, getattr(value, "__dataclass_fields__", ())):
            return value
        made = self._note(value, copy.copy(value))
        self.entries += len(attributes)
        return with_attributes(made, {name: self.copy(part) for name, part in attributes.items()})

    def _array(self, value: Any) -> Any:
        made = self._note(value, value.copy(order="K"))
        self.entries += value.nbytes // _BYTES_AN_ENTRY
        if value.dtype == object:
            self.entries += value.size
            replace_cells(made, self.copy)
        return made

    def _index(self, value: Any) -> Any:
        return self._note(value, value.copy())

    def _table(self, value: Any, deep: bool = True) -> Any:
        self.entries += value.size * 8 // _BYTES_AN_ENTRY
        made = self._note(value, value.copy(deep=deep))
        self.entries += replace_objects(made, self.copy)
        return made


class _InputCopier(_Copier):
    """Copies what one item of a step is given."""

    def __init__(self, copies: Copies, step: Hashable, item: object) -> None:
        super().__init__()
        self._copies, self._step, self._item = copies, step, item

    def _first(self, value: Any) -> Any:
        copies, before = self._copies, self.entries
        large = copies._given.get((self._step, id(value)))
        if large and large.first_item is not self._item and self._share(large):
            copies._remember(copies._given, self._step, large)
            _check_ends(large)
            return self._note(value, handle_on(large.shared))
        made = self._anew(value)
        if self.entries - before > _LARGE:
            self.entries = before  # what holds a large value is not large for that alone
            copies._remember(copies._given, self._step, large or _Large(value, self._item))
        return made

    def _table(self, value: Any, deep: bool = True) -> Any:
        # Each item may have handed on its own frame over the same large data, which pandas copies only when written to.
        is_large = value.size * 8 // _BYTES_AN_ENTRY > _LARGE
        return super()._table(value, deep=not (is_large and pandas_copies_on_write()))

    def _share(self, large: _Large) -> bool:
        if large.shared is None and large.is_shareable:
            try:
                large.shared = Freezer().twin(large.original, is_top=True)
            except (NoTwin, RecursionError):
                large.is_shareable = False
            else:
                large.ends = _ends(large.shared)
                self._copies._twins.setdefault(self._step, {})[id(large.shared)] = large
        return large.is_shareable


class _OutputCopier(_Copier):
    """Copies what a step returns. Its items may all return one large value, which is then kept once."""

    def __init__(self, copies: Copies, step: Hashable, item: object) -> None:
        super().__init__()
        self._copies, self._step, self._item = copies, step, item
        self._twins = copies._twins.get(step, {})

    def _first(self, value: Any) -> Any:
        if large := self._twins.get(id(value)):
            return large.original
        if self._item is None:
            return self._anew(value)
        copies, before = self._copies, self.entries
        large = copies._returned.get((self._step, id(value)))
        if not (large and _is_unchanged(value, large.shared)):
            made = self._anew(value)
            if self.entries - before <= _LARGE:
                return made
            self.entries, large = before, _Large(value, self._item, made)
        copies._remember(copies._returned, self._step, large)
        return large.shared

    def _array(self, value: Any) -> Any:
        large = self._twins.get(id(value.base))
        is_whole = large and value.__array_interface__ == large.shared.__array_interface__
        return large.original if large and is_whole else super()._array(value)

    def _table(self, value: Any, deep: bool = True) -> Any:
        return super()._table(value, deep=not pandas_copies_on_write())


def _is_unchanged(value: Any, snapshot: Any) -> bool:
    with suppress(Exception):  # the user's objects may refuse to be compared, as a list of arrays does
        if library_of(value) == "numpy":
            return (value.dtype, value.shape, value.tobytes()) == (snapshot.dtype, snapshot.shape, snapshot.tobytes())
        return (value == snapshot) is True and (not isinstance(value, dict) or list(value) == list(snapshot))
    return False
