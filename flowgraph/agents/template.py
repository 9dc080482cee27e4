"""Prompt templates: `{name.field}` is a placeholder, `{{name}}` is the text `{name}`, and other braces are text."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from flowgraph.syntax.names import canonical, is_plain

_BRACES = re.compile(r"\{\{([^{}\n]+)\}\}|\{([^{}\n]+)\}")


class Placeholder(NamedTuple):
    reference: str


class Template:
    def __init__(self, text: str) -> None:
        self.text = text
        self.pieces = list(_split(text))
        self.references = list(dict.fromkeys(p.reference for p in self.pieces if isinstance(p, Placeholder)))


def _split(template: str) -> Iterator[str | Placeholder]:
    done = 0
    for match in _BRACES.finditer(template):
        escaped, name = match.groups()
        # Without a letter it is no name, as in the pattern `\d{3}` or in `{...}`.
        if is_plain(escaped or name) and any(character.isalpha() for character in escaped or name):
            yield template[done : match.start()]
            yield f"{{{escaped}}}" if escaped else Placeholder(canonical(name))
            done = match.end()
    yield template[done:]
