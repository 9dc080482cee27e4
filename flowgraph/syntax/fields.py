"""The fields after the name in a reference: `.people`, `[0]`, `["Price (USD)"]`."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from flowgraph.syntax.names import canonical

_MOST_CUTS = 64
_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|“[^”]*”"""
_QUOTED_NAME = re.compile(_QUOTED)
# After a space, brackets are part of a bare name, as in the column `Weight [kg]`.
_FIELD = re.compile(
    rf"\.?\[\s*(?P<index>-?\d+|{_QUOTED})\s*\]|\.(?P<quoted>{_QUOTED})|\.(?P<bare>(?: \[[^\]]*\]|[^.\[])*)"
)


class Field(NamedTuple):
    name: str
    is_bare: bool  # written after a dot, without quotes


def names_at_start(text: str) -> Iterator[tuple[str, str]]:
    """Each way to cut a reference into a name and the rest, the longest name first. A name may itself hold dots."""
    cuts = [match.start() for match in re.finditer(r"[.\[]|\Z", text)]
    for cut in reversed(cuts[:_MOST_CUTS]):
        yield canonical(text[:cut]), text[cut:]
    if quoted := _QUOTED_NAME.match(text):
        yield canonical(_unquoted(quoted[0])), text[quoted.end() :]


def fields_in(rest: str) -> list[Field] | None:
    """`None` if `rest` is not made of fields."""
    fields, done = [], 0
    while done < len(rest):
        if not (match := _FIELD.match(rest, done)):
            return None
        bare = match["bare"]
        fields.append(Field(_unquoted(match["index"] or match["quoted"]) if bare is None else bare, bare is not None))
        done = match.end()
    return fields


def canonical_reference(text: str) -> str:
    """As `canonical`, but a key in quotes is data, and stays as it is written."""
    return text.strip() if re.search(r"""[.\[]\s*["'“]""", text) else canonical(text)


def is_index(name: str) -> bool:
    return name.removeprefix("-").isdecimal() and len(name) < 100  # `int` refuses a very long number


def _unquoted(text: str) -> str:
    return text if text[-1].isdecimal() else re.sub(r"\\(.)", r"\1", text[1:-1])
