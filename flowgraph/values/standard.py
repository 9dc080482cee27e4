"""The stored forms of the standard library's types, one row each: a tag, how to take it apart, and how to build it."""

import base64
import datetime as dt
import ipaddress
import pathlib
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from fractions import Fraction
from itertools import chain
from types import MappingProxyType, SimpleNamespace
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic_core

from flowgraph.values.errors import Unstorable
from flowgraph.values.file import File

# JSON reads two surrogates in a row as one character, so a text is stored in pieces that are cut between them.
BETWEEN_SURROGATES = re.compile("(?<=[\ud800-\udbff])(?=[\udc00-\udfff])")
_FACTORIES = {
    kind.__name__: kind
    for kind in (list, dict, set, tuple, int, float, str, bool, Counter, OrderedDict, defaultdict, deque, Decimal)
}


def _flat(mapping: Mapping[Any, Any]) -> Iterable[Any]:
    return chain.from_iterable(mapping.items())


def _dict(*flat: Any) -> dict[Any, Any]:
    return dict(zip(flat[::2], flat[1::2], strict=True))


def _base64(data: bytes) -> list[str]:
    return [base64.b64encode(data).decode()]


def _text(value: Any) -> list[str]:
    return [str(value)]


def _defaultdict_parts(value: defaultdict[Any, Any]) -> list[Any]:
    factory: Any = value.default_factory
    if factory is not None and factory not in _FACTORIES.values():
        raise Unstorable(
            "a defaultdict whose factory is a function",
            "Use dict(value), or a factory such as list, set, dict or int.",
        )
    return [factory and factory.__name__, *_flat(value)]


def _clock_parts(value: dt.datetime | dt.time) -> list[Any]:
    return [value.replace(tzinfo=None).isoformat(), value.tzinfo, value.fold]


def _clock(kind: Any) -> Callable[..., Any]:
    return lambda text, zone, fold: kind.fromisoformat(text).replace(tzinfo=zone, fold=fold)


def _zone_parts(zone: ZoneInfo) -> list[str]:
    if zone.key is None:
        raise Unstorable("a ZoneInfo that was read from a file", 'Name the zone, as in ZoneInfo("Europe/Paris").')
    return [zone.key]


def _file(source: str | bytes, media_type: str | None) -> File:
    if isinstance(source, str) and not source.lower().startswith(("http://", "https://", "data:image/")):
        raise ValueError("A File would read any other text as a path.")
    return File(source, media_type)


_ROWS: list[tuple[Any, str, Callable[[Any], Iterable[Any]], Callable[..., Any]]] = [
    # These four are for the few values of JSON's own types that JSON would change.
    (str, "str", BETWEEN_SURROGATES.split, lambda *pieces: "".join(pieces)),
    (int, "int", lambda value: [hex(value)], lambda text: int(text, 16)),
    (float, "float", _text, float),
    (dict, "dict", _flat, _dict),
    (tuple, "tuple", iter, lambda *parts: parts),
    (set, "set", iter, lambda *parts: set(parts)),
    (frozenset, "frozenset", iter, lambda *parts: frozenset(parts)),
    (OrderedDict, "OrderedDict", _flat, lambda *flat: OrderedDict(_dict(*flat))),
    (Counter, "Counter", _flat, lambda *flat: Counter(_dict(*flat))),
    (MappingProxyType, "mappingproxy", _flat, lambda *flat: MappingProxyType(_dict(*flat))),
    (
        defaultdict,
        "defaultdict",
        _defaultdict_parts,
        lambda factory, *flat: defaultdict(factory and _FACTORIES[factory], _dict(*flat)),
    ),
    (deque, "deque", lambda value: [value.maxlen, *value], lambda most, *parts: deque(parts, most)),
    (SimpleNamespace, "namespace", lambda value: [vars(value)], lambda fields: SimpleNamespace(**fields)),
    (range, "range", lambda value: [value.start, value.stop, value.step], range),
    (bytes, "bytes", _base64, base64.b64decode),
    (bytearray, "bytearray", _base64, lambda text: bytearray(base64.b64decode(text))),
    (complex, "complex", lambda value: [value.real, value.imag], complex),
    (Decimal, "Decimal", _text, Decimal),
    (Fraction, "Fraction", Fraction.as_integer_ratio, Fraction),
    (UUID, "UUID", _text, UUID),
    (re.Pattern, "pattern", lambda value: [value.pattern, value.flags], re.compile),
    (type(pathlib.Path()), "Path", _text, pathlib.Path),
    (dt.date, "date", _text, dt.date.fromisoformat),
    (dt.time, "time", _clock_parts, _clock(dt.time)),
    (dt.datetime, "datetime", _clock_parts, _clock(dt.datetime)),
    (dt.timedelta, "timedelta", lambda value: [value.days, value.seconds, value.microseconds], dt.timedelta),
    (dt.timezone, "timezone", lambda zone: zone.__getinitargs__(), dt.timezone),
    (ZoneInfo, "ZoneInfo", _zone_parts, ZoneInfo),
    # This is the time zone of every datetime that pydantic has parsed.
    (pydantic_core.TzInfo, "TzInfo", lambda zone: [zone.utcoffset(None).total_seconds()], pydantic_core.TzInfo),
    (File, "File", lambda file: [file.url or file.data, file.media_type], _file),
]
_ROWS += [
    (kind, kind.__name__, _text, kind)
    for kind in (
        *(pathlib.PurePosixPath, pathlib.PureWindowsPath, pydantic_core.Url, pydantic_core.MultiHostUrl),
        *(ipaddress.IPv4Address, ipaddress.IPv4Network, ipaddress.IPv4Interface),
        *(ipaddress.IPv6Address, ipaddress.IPv6Network, ipaddress.IPv6Interface),
    )
]

FORMS = {kind: (tag, parts) for kind, tag, parts, _ in _ROWS}
BUILDERS = {tag: build for _, tag, _, build in _ROWS}
