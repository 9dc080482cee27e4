"""Reads a block as it was written, and reports what does not belong in it."""

import math
import re
from typing import Any

from flowgraph.compiler.graph import Body, Node, Step
from flowgraph.compiler.heading import heading_of
from flowgraph.compiler.lower import Lowering
from flowgraph.runtime.scheduler import Runnable
from flowgraph.syntax import ast, nearest
from flowgraph.syntax.formatter import format_head


class Form:
    """Ask for each part that the block takes, then call `done`."""

    def __init__(self, written: ast.Block, lowering: Lowering, node: Node, example: str) -> None:
        self.written = written
        self.lowering = lowering
        self.node = node
        node.heading = heading_of(written)
        self._example = example
        self._asked: list[str] = []
        self._taken: set[str] = set()
        self._options: dict[str, ast.Word] = {}
        for option in written.options:
            if self._options.setdefault(option.name, option.value) is not option.value:
                self.error(f"'{option.name}' is given twice.", option.position)

    def error(self, message: str, position: ast.Position | None = None, suggestion: str | None = None) -> None:
        self.lowering.problems.add(message, position or self.written.position, suggestion)

    def misshapen(self, trouble: str) -> None:
        self.error(f"{self.written.kind} {trouble}, as in: {self._example}")

    def argument(self, what: str) -> ast.Word | None:
        self._taken.add("arguments")
        if len(self.written.arguments) != 1:
            self.misshapen(f"takes one {what}")
        return next(iter(self.written.arguments), None)

    def steps(self, what: str) -> list[tuple[ast.Word, Step]]:
        self._taken.add("arguments")
        if not self.written.arguments:
            self.misshapen(f"needs {what}")
        words: dict[str, ast.Word] = {}
        for word in self.written.arguments:
            if words.setdefault(word.text, word) is not word:
                self.error(f"'{word.text}' is listed twice.", word.position)
        return [(word, self.lowering.step(word.text, word.position)) for word in words.values()]

    def body(self, part: str = "body", **traits: Any) -> Body:
        self._taken.add(part)
        written = getattr(self.written, part)
        if written is None:
            self.misshapen("needs steps in braces" if part == "body" else "needs an else")
        return self.lowering.body(written or ast.Body((ast.Pass(),)), Body(self.node, **traits))

    def arms(self) -> tuple[ast.Arm, ...]:
        self._taken.add("arms")
        if not self.written.arms:
            self._taken.add("body")
            self.misshapen("needs arms in braces")
        return self.written.arms

    def word(self, name: str) -> ast.Word | None:
        self._asked.append(name)
        word = self._options.get(name)
        return None if word and not word.quoted and word.text.casefold() == "none" else word

    def number(self, name: str, default: Any, least: float, *, whole: bool = True) -> Any:
        """`none` turns off what has a default."""
        if (word := self.word(name)) is None:
            return None if name in self._options and not whole else default
        if re.fullmatch(r"[0-9]{1,18}" if whole else r"[0-9]+\.?[0-9]*(e-?[0-9]+)?|\.[0-9]+", word.text):
            value = int(word.text) if whole else float(word.text)
            if least <= value < math.inf:
                return value
        bound = "above 0" if 0 < least < 1 else f"of at least {least:g}"
        self.error(f"{name} must be a {'whole ' * whole}number {bound}, not '{word.text}'.", word.position)
        return default

    def choice(self, name: str, *choices: str) -> str:
        """The first choice is the default."""
        word = self.word(name)
        if word and word.text.casefold() in choices:
            return word.text.casefold()
        if word:
            message = f"{name} must be {' or '.join(choices)}, not '{word.text}'."
            self.error(message, word.position, nearest(word.text, choices))
        return choices[0]

    def flag(self, name: str, default: Any) -> Any:
        return self.choice(name, "true", "false") == "true" if self.word(name) else default

    def done(self) -> str:
        """Report the parts that were not asked for, and give the block's head as text."""
        known = list(dict.fromkeys(self._asked))
        for option in self.written.options:
            if option.name not in known:
                takes = f"Its options are {', '.join(known)}." if known else "It takes none."
                message = f"{self.written.kind} has no option '{option.name}'. {takes}"
                self.error(message, option.position, nearest(option.name, known))
        parts = {"arguments": "no unnamed arguments", "body": "no braces", "arms": "no arms", "fallback": "no else"}
        for part, refusal in parts.items():
            if part not in self._taken and getattr(self.written, part):
                self.misshapen(f"takes {refusal}")
        return format_head(self.written)


class Block(Runnable):
    """A step that hands the scheduler subgraphs and waits for them, holding no slot."""

    takes_slot = False
    exports = True
