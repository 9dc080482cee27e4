"""The digests of what a stored run's steps receive."""

import hashlib
import inspect
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic import Secret, SecretBytes, SecretStr
from pydantic_core import to_jsonable_python

from flowgraph.values.text import SCALARS, fields_of, plain

_LARGE = 32 * 1024
_MOST_KEPT = 64
_encode = json.JSONEncoder(default=plain, ensure_ascii=False).encode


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
    """The same in every process, and different for values that only look alike as JSON, such as a date and its text."""
    return digest_and_size(*parts)[0]


def digest_and_size(*parts: Any) -> tuple[bytes, int]:
    data = _encode(_spelled_out(parts, {})).encode(errors="surrogatepass")
    return hashlib.sha256(data).digest()[:16], len(data)


def _spelled_out(value: Any, met: dict[int, Any]) -> Any:
    """A scalar as it is, and anything else as a list that starts with the name of its type."""
    kind = type(value)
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
