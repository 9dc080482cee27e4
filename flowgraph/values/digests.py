"""Digests, by which a stored run tells whether a step is given what it was given before."""

import enum
import hashlib
import inspect
import json
from collections.abc import Iterator
from typing import Any

from flowgraph.values import records
from flowgraph.values.errors import Unstorable
from flowgraph.values.forms import SECRETS, take_apart
from flowgraph.values.read_only import ReadOnly, ordinary
from flowgraph.values.text import SCALARS

_LARGE = 32 * 1024
_MOST_KEPT = 64
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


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


def digest(*parts: Any) -> bytes:
    """The same in every process, and different for values that only look alike as JSON, such as a date and its text.

    The ids of a batch's runs are digests, so the result for JSON values and tuples of them must never change.
    """
    return digest_and_size(*parts)[0]


def digest_in_any_order(*parts: Any) -> bytes:
    """As `digest`, but the order of a dict's keys does not count where all are text."""
    return digest_and_size(*parts, sorts_keys=True)[0]


def digest_and_size(*parts: Any, sorts_keys: bool = False) -> tuple[bytes, int]:
    speller = Speller(sorts_keys)
    try:
        text = _encode(speller.spell(parts))
    except (ValueError, RecursionError):
        speller = _CarefulSpeller(sorts_keys)
        text = _encode(speller.spell(parts))
    data = text.encode(errors="surrogatepass")
    return hashlib.sha256(data).digest()[:16], len(data) + speller.bytes_hashed


class Speller:
    """Spells a scalar as it is, and anything else as a list that starts with what kind of value it is."""

    _as_they_are = SCALARS

    def __init__(self, sorts_keys: bool = False) -> None:
        self._sorts_keys = sorts_keys
        self.bytes_hashed = 0
        self._objects: dict[int, tuple[int, Any]] = {}  # the object is kept, so that its id stays

    def spell(self, value: Any) -> Any:
        kind = type(value)
        if kind in SCALARS:
            return value
        if kind is tuple or kind is list:
            tag, parts = kind.__name__, value
        elif kind is dict:
            is_sorted = self._sorts_keys and all(type(key) is str for key in value)
            tag, parts = (
                "dict",
                [part for pair in (sorted(value.items()) if is_sorted else value.items()) for part in pair],
            )
        elif kind is bytes:
            self.bytes_hashed += len(value)
            return ["bytes", hashlib.sha256(value).hexdigest()]
        elif isinstance(value, ReadOnly):
            return self.spell(ordinary(value))
        else:
            tag, *parts = self.parts_of(value)
        spelled = [part if type(part) in self._as_they_are else self.spell(part) for part in parts]
        if tag == "set" or tag == "frozenset":
            spelled.sort(key=_encode)
        return [tag, *spelled]

    def parts_of(self, value: Any) -> list[Any]:
        try:
            parts = take_apart(value)
        except Unstorable:
            return ["object", type(value).__name__, *self.state_of(value)]
        if parts[0] in records.BUILDERS:
            # Its module is left out, since a script's classes are in `__main__` only while it is run as a script.
            parts[1] = parts[1].__name__
        if isinstance(value, enum.Enum):
            parts.append(value.value)
        return parts

    def state_of(self, value: Any) -> list[Any]:
        """What tells apart the objects that cannot be stored, which an inner run may still be given."""
        if isinstance(value, SECRETS):
            return [value.get_secret_value()]
        if inspect.isclass(value) or inspect.isroutine(value) or inspect.ismodule(value):
            return [getattr(value, "__name__", "")]
        if isinstance(value, Iterator):
            return []
        if id(value) in self._objects:  # objects may all refer to each other
            return ["again", self._objects[id(value)][0]]
        self._objects[id(value)] = len(self._objects), value
        # Its text may hold its address, or leave things out, so it is known by the state that `copy` would take.
        try:
            reduced = value.__reduce_ex__(4)
            if isinstance(reduced, str):
                return [reduced]
            return [list(part) if isinstance(part, Iterator) else part for part in reduced[1:]]
        except Exception:  # a lock, a socket or a connection has none, and each says so in its own way
            return []


class _CarefulSpeller(Speller):
    """The slower way, for a value that holds itself, or a number that is too long to write in decimal."""

    _as_they_are = SCALARS - {int}

    def __init__(self, sorts_keys: bool) -> None:
        super().__init__(sorts_keys)
        self._inside: dict[int, int] = {}

    def spell(self, value: Any) -> Any:
        if type(value) is int:
            return ["int", hex(value)]
        if id(value) in self._inside:
            return ["itself", self._inside[id(value)]]
        self._inside[id(value)] = len(self._inside)
        spelled = super().spell(value)
        del self._inside[id(value)]
        return spelled
