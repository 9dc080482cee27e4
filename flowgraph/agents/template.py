"""Prompt templates. Braces that plainly name something are filled or refused, and all other braces are text.

Doubling the braces makes text of what would be filled: `{{task}}` is sent as `{task}`.
"""

import re
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from typing import NamedTuple

from flowgraph.compiler.graph import Node
from flowgraph.syntax.fields import Field, canonical_reference, fields_in, names_at_start
from flowgraph.syntax.names import canonical, is_plain

_BRACES = re.compile(r"\{\{([^{}\n]+)\}\}|\{([^{}\n]+)\}")
_BEFORE_CODE = re.compile(r"(\\[pP]|\b(const|let|var|import|export) )\Z")  # as in `\p{L}` and `const { item } = props`
_COMPREHENSION = re.compile(r"\sfor\s.{1,80}\sin\s")
_STATEMENT = re.compile(r"[;=]|: ")
_FORMATTED = re.compile(r"([^!:|]+)(![rsa]|:[<>^,.]\S*|\|\w+)")  # as `str.format` and Jinja would take it
# What the heading of a column holds besides words: `Price (USD)`, `Weight [kg]`, `Margin %`, `Q&A`.
_HEADING_MARKS = re.compile(r" \([^()]*\)| \[[^\]]*\]|[%$€£#&/?'’@°]")


class Placeholder(NamedTuple):
    reference: str
    is_readable: bool = True  # if not, it starts with a name, but goes on with something other than fields


class Template:
    """What a text means where the names for which `is_known` holds are in scope."""

    def __init__(self, text: str, is_known: Callable[[str], bool]) -> None:
        self.text = text
        self.pieces = list(_split(text, lambda inside: _placeholder(inside, is_known)))
        self.placeholders = list(dict.fromkeys(piece for piece in self.pieces if isinstance(piece, Placeholder)))


def _split(text: str, placeholder_for: Callable[[str], Placeholder | None]) -> Iterator[str | Placeholder]:
    done = 0
    for match in _BRACES.finditer(text):
        escaped, inside = match.groups()
        if inside and _BEFORE_CODE.search(text, max(0, match.start() - 8), match.start()):
            continue
        if placeholder := placeholder_for(escaped or inside):
            yield text[done : match.start()]
            yield f"{{{escaped}}}" if escaped else placeholder
            done = match.end()
    yield text[done:]


def _placeholder(inside: str, is_known: Callable[[str], bool]) -> Placeholder | None:
    text = canonical_reference(inside)
    name, rest = next(((name, rest) for name, rest in names_at_start(text) if is_known(name)), (None, ""))
    # A plain name counts even if it is unknown, so that a misspelt one is reported. Without a letter it is no name, as
    # in the pattern `\d{3}` or in `{...}`.
    if is_plain(inside):
        is_name = any(map(str.isalpha, inside)) and (name is not None or not _COMPREHENSION.search(inside))
        return Placeholder(text) if is_name else None
    if name is None:
        formatted = _FORMATTED.fullmatch(inside)
        return Placeholder(text, is_readable=False) if formatted and is_known(canonical(formatted[1])) else None
    if not any(map(str.isalpha, name)) or (not rest and name != text and is_plain(name)):
        return None  # `{ 3 }`, or the set `{"task"}`
    fields = fields_in(rest)
    if not _COMPREHENSION.search(inside) and fields is not None and all(map(_is_a_name, fields)):
        return Placeholder(text)
    is_code = inside != inside.strip() or rest[0] not in ".[" or _STATEMENT.search(rest) or _COMPREHENSION.search(rest)
    return None if is_code else Placeholder(text, is_readable=False)


def _is_a_name(field: Field) -> bool:
    return not field.is_bare or is_plain(_HEADING_MARKS.sub("_", field.name))


def fields_named(system_prompt: str, names: Collection[str]) -> list[str]:
    """The fields of `names` that a system prompt holds in braces, as if they would be filled."""
    pieces = _split(system_prompt, lambda inside: _field_of(inside, names))
    return list(dict.fromkeys(piece.reference for piece in pieces if isinstance(piece, Placeholder)))


@lru_cache(maxsize=256)
def system_text(system_prompt: str, names: frozenset[str]) -> str:
    """A system prompt as it is sent. Only the braces that `fields_named` would refuse are undoubled."""
    pieces = _split(system_prompt, lambda inside: _field_of(inside, names))
    return "".join(piece if isinstance(piece, str) else f"{{{piece.reference}}}" for piece in pieces)


def as_literal(system_prompt: str, names: Collection[str]) -> str:
    """A system prompt in which `fields_named` finds nothing."""
    return _BRACES.sub(lambda match: f"{{{match[0]}}}" if _field_of(match[2] or "", names) else match[0], system_prompt)


def _field_of(inside: str, names: Collection[str]) -> Placeholder | None:
    placeholder = _placeholder(inside, names.__contains__)
    is_field = placeholder and any(name in names and rest for name, rest in names_at_start(placeholder.reference))
    return placeholder if is_field else None


def task_and_items(node: Node) -> Iterator[str]:
    yield "task"
    around: Node | None = node
    while around:
        yield from filter(None, [around.body.item_name])
        around = around.body.owner
