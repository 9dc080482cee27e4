"""Values as text, as JSON and as digests."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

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


def to_json(value: Any, encode: Callable[[Any], str] = _encode) -> str:
    try:
        return encode(value)
    except TypeError:  # keys that are not text
        return encode(plain(value))


def to_text(value: Any) -> str:
    """Text as it is, anything else as JSON."""
    return value if isinstance(value, str) else to_json(value)


def brief(value: Any, most: int = 80) -> str:
    """The start of a value, for a message."""
    text = to_json(value)
    return text if len(text) <= most else text[: most - 1] + "…"
