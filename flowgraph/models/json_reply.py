"""Finding the JSON in a reply."""

import json
import math
import re
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from flowgraph.models.base import InvalidReply
from flowgraph.models.schemas import WRAPPER_KEY, Schema, is_object
from flowgraph.models.validation import schema_errors

_MOST_CANDIDATES = 50
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_START = re.compile(
    rf"""(?P<fence>```\w*+\s++)(?P<scalar>{_STRING}|-?\d[\d.eE+-]*+|true|false|null)(?=\s*+```)
    | \{{\s*+(?=["'}}/]|\w++\s*+:)
    | \[(?=(?:[-+.,\deE\s]|true|false|null)*+(?:["\[\]{{]|\Z))""",
    re.VERBOSE | re.DOTALL,
)
_STRUCTURE = re.compile(rf"{_STRING}?|(?P<open>[\[{{])|(?P<close>[\]}}])|(?P<fence>```)", re.DOTALL)
_FENCE_CLOSE = re.compile(r"\s*+```")


class _Span(NamedTuple):
    text: str
    fenced: bool


def read_json(text: str, schema: Schema) -> Any:
    """The JSON in a reply: bare, in a code fence or amid prose. It is not validated.

    Of several values, one that fits the schema wins, then one in a fence, then the longer, then the later.
    A value inside broken or unfinished JSON is never taken for the answer.
    """
    try:
        return _unwrap(_parse(text), schema)
    except ValueError:
        pass
    if text.lstrip().startswith("<think>"):
        text = text.partition("</think>")[2]
    spans = deque(_spans(text), maxlen=_MOST_CANDIDATES)
    ranked = sorted(spans, key=lambda span: (span.fenced, len(span.text)))[::-1]
    values: list[Any] = []
    for span in ranked or [_Span(text, False)]:
        try:
            value = _unwrap(_parse(span.text), schema)
        except ValueError as error:
            if not values:  # the likeliest answer is broken, and a stray `[1]` must not stand in for it
                raise InvalidReply(f"its JSON is broken: {error}" if spans else "it holds no JSON") from None
        else:
            if len(ranked) <= 1 or (value != schema and not schema_errors(value, schema)):
                return value
            values.append(value)
    return values[0]


def _spans(text: str) -> Iterator[_Span]:
    """Each outermost stretch that looks like JSON. Every character is passed once."""
    position = 0
    while start := _START.search(text, position):
        if start["scalar"]:
            position = start.end()
            yield _Span(start["scalar"], True)
        else:
            position = _end_of_brackets(text, start.start())
            yield _Span(text[start.start() : position], bool(_FENCE_CLOSE.match(text, position)))


def _end_of_brackets(text: str, start: int) -> int:
    depth = 0
    for token in _STRUCTURE.finditer(text, start):
        if token.lastgroup == "fence":
            return token.start()
        depth += (token.lastgroup == "open") - (token.lastgroup == "close")
        if depth == 0:
            return token.end()
    return len(text)


def _finite(number: str) -> float:
    if not math.isfinite(value := float(number)):
        raise ValueError(f"{number[:30]} is not a finite number")
    return value


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite, strict=False)


def _parse(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _unwrap(value: Any, schema: Schema) -> Any:
    if is_object(schema) or not isinstance(value, dict) or value.keys() != {WRAPPER_KEY}:
        return value
    inner = value[WRAPPER_KEY]
    may_be_bare = "object" in schema.get("type", "object")
    return value if may_be_bare and schema_errors(inner, schema) and not schema_errors(value, schema) else inner
