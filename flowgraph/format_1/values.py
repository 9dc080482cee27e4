"""Values as text, as JSON and as digests, as 0.1 wrote them."""

import dataclasses
import hashlib
import inspect
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr
from pydantic_core import to_jsonable_python

from flowgraph.values.read_only import ReadOnly, ordinary

SCALARS = frozenset({str, int, float, bool, type(None)})


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of a dict, a pydantic model or a dataclass."""
    if isinstance(value, dict):
        return value
    if isinstance(value, BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def lists_in(value: Any, most_fields: float = math.inf) -> Iterator[Sequence[Any]]:
    """The value if it is a list, or else the lists among its fields, at any depth, as far as `most_fields` in all."""
    pending, met = [value], set()
    for value in pending:  # grows as it goes
        if isinstance(value, list | tuple):
            yield value
        elif id(value) not in met and (fields := fields_of(value)) and len(fields) <= most_fields:
            met.add(id(value))
            most_fields -= len(fields)
            pending += [field for field in fields.values() if type(field) not in SCALARS]


def plain(value: Any) -> Any:
    """`value` as dicts, lists and scalars. What JSON has no form for becomes its `str`."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, dict):
        return {key if type(key) is str else to_text(plain(key)): plain(field) for key, field in value.items()}
    if isinstance(value, list | tuple):
        return [plain(element) for element in value]
    try:
        return _with_sets_sorted(to_jsonable_python(value, fallback=str, bytes_mode="base64", by_alias=False), value)
    except ValueError:  # pydantic takes no lone surrogate
        fields = fields_of(value)
        return str(value) if fields is None else plain(fields)


def _with_sets_sorted(dumped: Any, value: Any) -> Any:
    # A set's order differs from process to process, and a resumed run must build the same prompts.
    if isinstance(dumped, list) and isinstance(value, list | tuple | set | frozenset) and len(dumped) == len(value):
        elements = list(map(_with_sets_sorted, dumped, value))
        return sorted(elements, key=to_json) if isinstance(value, set | frozenset) else elements
    if isinstance(dumped, dict) and (fields := fields_of(value)):
        if isinstance(value, dict) and len(dumped) == len(value):  # its keys may have been turned into text
            fields = dict(zip(dumped, value.values(), strict=True))
        return {name: _with_sets_sorted(field, fields.get(name)) for name, field in dumped.items()}
    return dumped


_encode = json.JSONEncoder(default=plain, ensure_ascii=False).encode


def to_json(value: Any) -> str:
    try:
        return _encode(value)
    except TypeError:  # keys that are not text
        return _encode(plain(value))


def to_text(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value)


def digest(*parts: Any) -> bytes:
    return hashlib.sha256(_encode(_spelled_out(parts, {})).encode(errors="surrogatepass")).digest()[:16]


def _spelled_out(value: Any, met: dict[int, Any]) -> Any:
    """A scalar as it is, and anything else as a list that starts with the name of its type."""
    kind = type(value := ordinary(value) if isinstance(value, ReadOnly) else value)
    if kind in SCALARS:
        return value
    parts = value if kind is tuple or kind is list else _parts_of(value, met)
    spelled = [part if type(part) in SCALARS else _spelled_out(part, met) for part in parts]
    if isinstance(value, set | frozenset):
        spelled.sort(key=_encode)
    return [kind.__name__, *spelled]


def _parts_of(value: Any, met: dict[int, Any]) -> Any:
    if (fields := fields_of(value)) is not None:
        return [part for pair in fields.items() for part in pair]
    if isinstance(value, list | tuple | set | frozenset):
        return value
    if isinstance(value, Secret | SecretStr | SecretBytes):
        return [value.get_secret_value()]
    if inspect.isclass(value) or inspect.isroutine(value) or inspect.ismodule(value):
        return [getattr(value, "__name__", "")]
    if isinstance(value, Iterator) or id(value) in met:
        return []
    with suppress(ValueError):
        return [to_jsonable_python(value, bytes_mode="base64")]
    # Its text may hold its address, or leave things out, so it is known by the state that `copy` would take.
    met[id(value)] = value
    try:
        return [list(part) if isinstance(part, Iterator) else part for part in value.__reduce_ex__(4)[1:]]
    except Exception:  # a lock, a socket or a connection has none, and each says so in its own way
        return []
