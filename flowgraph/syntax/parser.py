"""Parses flow text, and words the parser's complaints in the user's terms."""

import re
from functools import cache
from importlib.resources import files
from typing import Any

from lark import Lark, Token, UnexpectedCharacters, UnexpectedToken

from flowgraph.common.collector import without_collection
from flowgraph.syntax import builder
from flowgraph.syntax.ast import Body, Position
from flowgraph.syntax.errors import FlowError, Problems
from flowgraph.syntax.layout import position_of, significant
from flowgraph.syntax.size import refuse_oversized

_WANTS_A_STEP = {"_ARROW", "_COMMA", "FAT_ARROW", "_COLON", "_LPAR"}
_STARTS_A_STEP = {"NAME", "STRING", "_LPAR"}


@cache
def _lark() -> Lark:
    grammar = files("flowgraph.grammar").joinpath("flow.lark").read_text("utf-8")
    return Lark(grammar, parser="lalr", lexer="basic", transformer=builder.Builder())


@without_collection()
def parse(source: str) -> Body:
    """The AST of a flow. Raises `FlowError`."""
    refuse_oversized(source)
    text = source.replace("\r\n", "\n").replace("\r", "\n")
    problems = Problems(lambda: text)
    reset = builder.problems.set(problems)
    parser: Any = _lark().parse_interactive(text)
    previous: Token | None = None
    try:
        for token in significant(parser.lexer_thread.lex(None), problems):
            parser.feed_token(token)
            previous = token
        if previous is None:
            raise problems.fatal("The flow is empty. Write steps, as in 'researcher -> writer'.", Position())
        body: Body = parser.feed_eof(previous)
    except UnexpectedCharacters as error:
        raise _stray(problems, text, error) from None
    except UnexpectedToken as error:
        raise _unexpected(problems, error.token, previous) from None
    finally:
        builder.problems.reset(reset)
    problems.check()
    return body


def _stray(problems: Problems, text: str, error: UnexpectedCharacters) -> FlowError:
    position = Position(error.line, error.column)
    if error.char == ">" and text[: error.pos_in_stream].endswith(("–", "—", "−")):
        return problems.fatal("This arrow has a long dash.", Position(error.line, error.column - 1), "->")
    if error.char in "<>!" and re.search(r"\b(route|loop)\s*\([^)]*$", text[: error.pos_in_stream][-200:]):
        return problems.fatal(f"'{error.char}' cannot stand here. To compare values, use a function step.", position)
    if error.char in "\"'“”„‘’":
        return problems.fatal("This quote is never closed.", position)
    return problems.fatal(builder.stray(error.char), position, "->" if error.char in ">|" else None)


def _unexpected(problems: Problems, token: Token, previous: Token | None) -> FlowError:
    position = position_of(token)
    if previous is not None and previous.type == "_EQUALS":
        return problems.fatal("A value is missing after '='.", position_of(previous))
    if previous is not None and previous.type in _WANTS_A_STEP:
        if token.type == "$END":
            return problems.fatal(f"A step is missing after '{previous}'.", position_of(previous))
        return problems.fatal(f"A step is missing between '{previous}' and '{token}'.", position)
    if token in ("catch", "except") and previous == "}":
        return problems.fatal(f"'{token}' is not a part of try.", position, "else")
    if token.type == "_EQUALS":
        return problems.fatal("'=' cannot stand here. To compare values, use a function step.", position)
    if token.type in _STARTS_A_STEP:
        return problems.fatal(f"'->' or ',' is missing before '{token}'.", position)
    if token.type in _WANTS_A_STEP and (previous is None or previous.type in ("_SEPARATOR", "_LBRACE")):
        return problems.fatal(f"A step is missing before '{token}'.", position)
    if token.type == "$END":
        return problems.fatal("The flow ends too early.", position)
    return problems.fatal(f"'{token}' cannot stand here.", position)
