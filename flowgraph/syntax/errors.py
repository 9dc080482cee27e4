"""Errors that point at a place in a flow's text."""

import difflib
import unicodedata
from collections.abc import Callable, Iterable
from itertools import islice
from typing import NamedTuple

from flowgraph.syntax.ast import Position

_MOST_REPORTED = 50
_EXCERPT_REACH = 60


class Mention(NamedTuple):
    """A reference that is written in a step's setting, and not in the flow's text."""

    step: str
    setting: str
    reference: str


class FlowError(ValueError):
    """A mistake in a flow. `errors` lists every mistake that the same compile found, this one first."""

    def __init__(
        self, message: str, line: int = 1, column: int = 1, source_line: str = "", suggestion: str | None = None
    ) -> None:
        super().__init__(message, line, column, source_line, suggestion)
        self.message = message
        self.line = line
        self.column = column
        self.source_line = source_line
        self.suggestion = suggestion
        self.errors: list[FlowError] = [self]
        self.file: str | None = None  # the workflow file in which `line` and `column` count, if there is one
        self.mention: Mention | None = None  # the reference at fault, if the flow's text does not hold it

    @property
    def summary(self) -> str:
        return self.message + did_you_mean(self.suggestion)

    @property
    def excerpt(self) -> str:
        """The line, cut to the neighbourhood of the mistake, with a caret under the place."""
        offset = self.column - 1
        start = max(0, offset - _EXCERPT_REACH)
        before = ("…" if start else "") + self.source_line[start:offset]
        after = self.source_line[offset : offset + _EXCERPT_REACH]
        after += "…" if len(self.source_line) > offset + _EXCERPT_REACH else ""
        shown = "".join(c if c.isprintable() else " " for c in before + after)
        return f"  {shown}\n  {' ' * sum(map(_width, before))}^"

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}:{self.column}" if self.file else f"line {self.line}, column {self.column}"

    def __str__(self) -> str:
        if self.errors == [self] and not (self.source_line or self.file):  # it has no place in any text
            return self.summary
        return "\n\n".join(f"{error.place}: {error.summary}\n{error.excerpt}" for error in self.errors)


def _width(character: str) -> int:
    return 0 if unicodedata.combining(character) else 1 + (unicodedata.east_asian_width(character) in "WF")


def nearest(word: str, candidates: Iterable[str]) -> str | None:
    # The cuts keep a flow with many long unknown names from taking minutes to refuse.
    spellings = {candidate.casefold()[:80]: candidate for candidate in islice(candidates, 2000)}
    matches = difflib.get_close_matches(word.casefold()[:80], spellings, n=1)
    return spellings[matches[0]] if matches else None


def did_you_mean(suggestion: str | None, otherwise: str = "") -> str:
    """The end of a message: the suggestion as a question, or else other advice."""
    advice = f"Did you mean '{suggestion}'?" if suggestion else otherwise
    return advice and f" {advice}"


class Problems:
    """Collects the mistakes in one text, so that they are reported together."""

    def __init__(self, source: Callable[[], str]) -> None:
        self._source = source
        self._lines: list[str] | None = None
        self.found: list[FlowError] = []

    def locate(self, message: str, position: Position, suggestion: str | None = None) -> FlowError:
        if self._lines is None:
            self._lines = self._source().replace("\r\n", "\n").replace("\r", "\n").split("\n")
        line = self._lines[position.line - 1] if position.line <= len(self._lines) else ""
        return FlowError(message, position.line, position.column, line, suggestion)

    def add(
        self, message: str, position: Position, suggestion: str | None = None, mention: Mention | None = None
    ) -> None:
        self.found.append(self.locate(message, position, suggestion))
        self.found[-1].mention = mention
        if len(self.found) >= _MOST_REPORTED:
            self.check()

    def fatal(self, message: str, position: Position, suggestion: str | None = None) -> FlowError:
        """Add a mistake past which nothing can be checked, and give the error to raise."""
        self.found.append(self.locate(message, position, suggestion))
        return self._combined()

    def check(self) -> None:
        if self.found:
            raise self._combined()

    def _combined(self) -> FlowError:
        errors = sorted(self.found, key=lambda error: (error.line, error.column))
        errors[0].errors = errors
        return errors[0]
