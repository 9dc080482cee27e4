"""What a block was given in its brackets, as plain data for traces and diagrams."""

from typing import TypedDict

from flowgraph.syntax import ast


class Heading(TypedDict):
    arguments: list[str]
    options: dict[str, str]


def heading_of(block: ast.Block) -> Heading:
    """An option that is `none` is left out. So is a model's address, since it may hold credentials."""
    words = {option.name: option.value for option in block.options if "://" not in option.value.text}
    return {
        "arguments": [word.text for word in block.arguments],
        "options": {name: word.text for name, word in words.items() if word.quoted or word.text.casefold() != "none"},
    }
