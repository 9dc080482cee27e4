"""Values as text and JSON for people to read: in logs, results files and the viewer. Nothing here fails."""

import copy
import dataclasses
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice, takewhile
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from flowgraph.values.libraries import unpacked

SCALARS = frozenset({str, int, float, bool, type(None)})
_MOST_BITS = 14_000  # Python refuses to write a number of over 4,300 digits in decimal
_DEEPEST = 200
_LEFT_OUT = "…"


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of a dict, a pydantic model or a dataclass."""
    if isinstance(value, dict):
        return value
    if isinstance(value, BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def plain(value: Any) -> Any:
    """`value` as dicts, lists and scalars that are valid JSON. What JSON has no form for, such as NaN, becomes text."""
    return _plain(value, set())


def _plain(value: Any, inside: set[int]) -> Any:
    kind = type(value)
    if kind is float:
        return value if value - value == 0 else json.dumps(value)
    if kind in SCALARS:
        return hex(value) if kind is int and value.bit_length() > _MOST_BITS else value
    if id(value) in inside or len(inside) > _DEEPEST:
        return _LEFT_OUT
    inside.add(id(value))
    try:
        if isinstance(value, dict | Mapping):
            return _plain_mapping(value, inside)
        if isinstance(value, list | tuple | deque):
            return [_plain(element, inside) for element in value]
        if isinstance(value, set | frozenset):
            return sorted((_plain(element, inside) for element in value), key=to_json)
        return _plain(_simpler(value, inside), inside)
    except Exception:  # the user's own `__str__`, properties and serializers may raise anything
        return f"<{kind.__name__}>"
    finally:
        inside.discard(id(value))


def _plain_mapping(value: Mapping[Any, Any], inside: set[int]) -> dict[str, Any]:
    fields = {}
    for key, field in value.items():
        name = key if type(key) is str else to_text(_plain(key, inside))
        while name in fields:  # 1 and "1" are two keys
            name += "'"
        fields[name] = _plain(field, inside)
    return fields


def _simpler(value: Any, inside: set[int]) -> Any:
    if isinstance(value, Iterator):  # to show it would be to use it up
        return f"<{type(value).__name__}>"
    if (plainer := unpacked(value)) is not value:
        return plainer
    if hasattr(value, "__pydantic_serializer__") or (fields := fields_of(value)) is None:
        # Pydantic writes a model, so that its excluded fields and its own serializers hold.
        with suppress(ValueError, TypeError):  # it takes no lone surrogate, and no model that holds itself
            fallback = lambda part: str(part) if part is value else _plain(part, inside)  # noqa: E731
            dumped = to_jsonable_python(value, fallback=fallback, bytes_mode="base64", by_alias=False)
            return _with_sets_sorted(dumped, value)
        fields = _shown_fields(value)
    return str(value) if fields is None else fields


def _shown_fields(value: Any) -> dict[str, Any] | None:
    fields, declared = fields_of(value), getattr(value, "__pydantic_fields__", {})
    return fields and {name: fields[name] for name in fields if not (name in declared and declared[name].exclude)}


def _with_sets_sorted(dumped: Any, value: Any) -> Any:
    # A set's order differs from process to process.
    if isinstance(dumped, list) and isinstance(value, list | tuple | set | frozenset) and len(dumped) == len(value):
        elements = list(map(_with_sets_sorted, dumped, value))
        return sorted(elements, key=to_json) if isinstance(value, set | frozenset) else elements
    if isinstance(dumped, dict) and (fields := fields_of(value)):
        if isinstance(value, dict) and len(dumped) == len(value):  # its keys may have been turned into text
            fields = dict(zip(dumped, value.values(), strict=True))
        return {name: _with_sets_sorted(field, fields.get(name)) for name, field in dumped.items()}
    return dumped


_encode = json.JSONEncoder(default=plain, ensure_ascii=False, allow_nan=False).encode


def to_json(value: Any, encode: Callable[[Any], str] = _encode) -> str:
    try:
        return encode(value)
    except (TypeError, ValueError, RecursionError):  # keys that are not text, NaN, or a value that holds itself
        return encode(plain(value))


def to_text(value: Any) -> str:
    """Text as it is, anything else as JSON."""
    return value if isinstance(value, str) else to_json(value)


def brief(value: Any, most: int = 80) -> str:
    """The start of a value, for a message."""
    text = to_json(_Start(most).of(value))
    return text if len(text) <= most else text[: most - 1] + "…"


class _Start:
    """Cuts a value down to the parts that the first `most` characters of its JSON can reach."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._parts_left = most + 1  # each part takes at least one character

    def of(self, value: Any) -> Any:
        self._parts_left -= 1
        if type(value) in (str, bytes):
            return value[: self._most]
        if type(value) in SCALARS:
            return value
        if isinstance(value, dict):
            return dict(zip(value, self._first(value.values()), strict=False))
        if isinstance(value, list | tuple | deque):
            return self._first(value)
        if isinstance(value, set | frozenset):
            return set(islice(value, self._most))
        with suppress(Exception):  # `plain` has a form for whatever cannot be cut
            return self._of_object(value)
        return value

    def _first(self, parts: Iterable[Any]) -> list[Any]:
        return [self.of(part) for part in takewhile(lambda _: self._parts_left > 0, parts)]

    def _of_object(self, value: Any) -> Any:
        if isinstance(value, BaseModel):
            # It stays a model, whose serializers hide what they should, so its fields keep their types.
            start = copy.copy(value)
            for name, field in vars(value).items():
                if type(field) in (str, list):
                    vars(start)[name] = field[: self._most]
                elif type(field) is dict:
                    vars(start)[name] = dict(islice(field.items(), self._most))
                elif isinstance(field, BaseModel):
                    vars(start)[name] = self._of_object(field)
            return start
        if (fields := fields_of(value)) is not None and not hasattr(value, "__pydantic_serializer__"):
            return self.of(fields)
        if type(value).__module__.partition(".")[0] in ("numpy", "pandas") and getattr(value, "shape", None):
            return getattr(value, "iloc", value)[(slice(self._most),) * value.ndim]
        return value
