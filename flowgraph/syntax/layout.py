"""Between lexer and parser: decides which line ends split statements, and matches brackets."""

from collections.abc import Iterable, Iterator

from lark import Token

from flowgraph import limits
from flowgraph.syntax.ast import Position
from flowgraph.syntax.errors import Problems

_CLOSER = {"(": ")", "{": "}"}
_CONTINUES_AFTER = {"_ARROW", "_COMMA", "FAT_ARROW", "_COLON"}
_CONTINUES_BEFORE = {"_ARROW", "_COMMA", "FAT_ARROW", "_ELSE", "_LBRACE"}


def position_of(token: Token) -> Position:
    return Position(token.line or 1, token.column or 1)


def significant(tokens: Iterable[Token], problems: Problems) -> Iterator[Token]:
    brackets: list[Token] = []
    previous = "_LBRACE"
    separator: Token | None = None
    for token in tokens:
        kind = token.type
        if kind == "_SEPARATOR":
            if token == ";" or not (separator or previous in _CONTINUES_AFTER or brackets[-1:] == ["("]):
                separator = token
            continue
        if separator and previous != "_LBRACE" and kind != "_RBRACE":  # noqa: SIM102
            if separator == ";" or kind not in _CONTINUES_BEFORE:
                yield separator
        separator = None
        if kind in ("_LPAR", "_LBRACE"):
            brackets.append(token)
            if len(brackets) > limits.nesting:
                raise problems.fatal(limits.past("nesting", "Brackets are nested too deeply"), position_of(token))
        elif kind in ("_RPAR", "_RBRACE"):
            if not brackets:
                raise problems.fatal(f"This '{token}' closes nothing.", position_of(token))
            if _CLOSER[brackets[-1]] != token:
                break
            brackets.pop()
        previous = kind
        yield token
    if brackets:
        opener = brackets[-1]
        raise problems.fatal(f"This '{opener}' is never closed with '{_CLOSER[opener]}'.", position_of(opener))
