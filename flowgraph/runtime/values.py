"""Values as text, as JSON and as digests."""

import dataclasses
import hashlib
import json
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python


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
    return to_jsonable_python(value, fallback=str, bytes_mode="base64", by_alias=False)


def _one_level(value: Any) -> Any:
    # A set's order differs from process to process, and a resumed run must build the same prompts and keys.
    if isinstance(value, set | frozenset):
        return sorted(value, key=to_json)
    fields = fields_of(value)
    if fields is None or not any(isinstance(field, set | frozenset) for field in fields.values()):
        return plain(value)
    return fields


_encode = json.JSONEncoder(default=_one_level, ensure_ascii=False).encode


def to_json(value: Any) -> str:
    try:
        return _encode(value)
    except TypeError:  # keys that are not text
        return _encode(plain(value))


def to_text(value: Any) -> str:
    """Text as it is, anything else as JSON."""
    return value if isinstance(value, str) else to_json(value)


def digest(*parts: Any) -> bytes:
    return hashlib.sha256(to_json(parts).encode(errors="surrogatepass")).digest()[:16]


def brief(value: Any, most: int = 80) -> str:
    """The start of a value, for a message."""
    text = to_json(value)
    return text if len(text) <= most else text[: most - 1] + "…"
