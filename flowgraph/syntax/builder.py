"""Turns the grammar's rules into AST nodes as the parser reduces them."""

import re
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

from lark import Token, Transformer, v_args

from flowgraph.syntax.ast import Arm, Block, Body, Chain, Expression, Group, Name, Option, Pass, Position, Word
from flowgraph.syntax.errors import Problems
from flowgraph.syntax.layout import position_of
from flowgraph.syntax.names import canonical, stray_character

# One parser serves every thread, so the text being parsed cannot be an attribute of its builder.
problems: ContextVar[Problems] = ContextVar("problems")


class _Keyed(NamedTuple):
    arm: Arm
    arrow: Position


class _Contents(NamedTuple):
    statements: tuple[Expression, ...]
    arms: tuple[_Keyed, ...]


def stray(character: str) -> str:
    return f"{character!r} cannot stand here. A name that holds it goes in quotes."


def _text(token: Token) -> str:
    if token.type == "STRING":
        return re.sub(r"\\(.)", r"\1", token[1:-1])
    if (offset := stray_character(token)) is not None:
        line, column = position_of(token)
        hint = "->" if token[offset] in "–—−⟶⇒➔➜" else None
        raise problems.get().fatal(stray(token[offset]), Position(line, column + offset), hint)
    return str(token)


def _plain(contents: _Contents) -> Body:
    for keyed in contents.arms:
        problems.get().add("'=>' belongs in the arms of a route.", keyed.arrow, "->")
    return Body(contents.statements)


def _keys(written: Expression, arrow: Position) -> tuple[Word, ...]:
    match written:
        case Group(parts):
            return tuple(key for part in parts for key in _keys(part, arrow))
        case _Quoted(name, None):
            return (Word(name, True, position=written.position),)
        case Name(name, None):
            return (Word(name, position=written.position),)
        case Pass(None):
            return (Word("pass", position=written.position),)
    raise problems.get().fatal("'=>' follows the value that an arm of a route matches.", arrow, "->")


class _Quoted(Name):
    """A quoted name, until it is known whether it is a step or an arm's key."""


def _settled(expression: Expression) -> Expression:
    match expression:
        case _Quoted(name, label):
            if not name:
                problems.get().add("A name cannot be empty.", expression.position)
            return Name(name, label, position=expression.position)
        case Chain(parts) | Group(parts):
            return type(expression)(tuple(map(_settled, parts)))
    return expression


@v_args(inline=True)
class Builder(Transformer[Token, Any]):
    def start(self, contents: _Contents) -> Body:
        return _plain(contents)

    def body(self, *statements: Expression | _Keyed) -> _Contents:
        return _Contents(
            tuple(_settled(statement) for statement in statements if not isinstance(statement, _Keyed)),
            tuple(statement for statement in statements if isinstance(statement, _Keyed)),
        )

    def braces(self, contents: _Contents) -> _Contents:
        return contents

    def arm(self, keys: Expression, arrow: Token, steps: Expression | _Contents) -> _Keyed:
        body = _plain(steps) if isinstance(steps, _Contents) else Body((_settled(steps),))
        return _Keyed(Arm(_keys(keys, position_of(arrow)), body), position_of(arrow))

    def chain(self, *parts: Expression) -> Chain:
        return Chain(parts)

    def group(self, *parts: Expression) -> Group:
        return Group(parts)

    def word(self, token: Token, fields: Token | None = None) -> Word:
        text = _text(token)
        if fields is not None:
            if not fields.startswith("."):
                raise problems.get().fatal(f"'->' or ',' is missing before '{fields}'.", position_of(fields))
            text += _text(fields)
        return Word(canonical(text), token.type == "STRING", position=position_of(token))

    def name(self, word: Word) -> Name | Pass:
        if word.quoted:
            return _Quoted(word.text, position=word.position)
        return Pass(position=word.position) if word.text == "pass" else Name(word.text, position=word.position)

    def labelled(self, label: Word, unit: Expression) -> Expression:
        if isinstance(unit, Chain | Group) or unit.label is not None or not label.text:
            problems.get().add("A label is a name for one step or one block.", label.position)
            return unit
        return replace(unit, label=label.text)

    def option(self, name: Token, value: Word) -> Option:
        return Option(canonical(_text(name)), value, position=position_of(name))

    def arguments(self, *arguments: Word | Option) -> tuple[Word | Option, ...]:
        return arguments

    def bare_block(self, kind: Token, contents: _Contents, fallback: _Contents | None) -> Any:
        return self.block(kind, (), contents, fallback)

    def block(
        self, kind: Token, arguments: tuple[Word | Option, ...], contents: _Contents | None, fallback: _Contents | None
    ) -> Block:
        has_arms = contents is not None and contents.arms
        if contents and contents.arms and contents.statements:
            raise problems.get().fatal(
                "These braces mix arms ('value => steps') with plain steps. "
                "Put an arm of several statements in braces of its own.",
                contents.arms[0].arrow,
            )
        return Block(
            canonical(_text(kind)),
            tuple(argument for argument in arguments if isinstance(argument, Word)),
            tuple(argument for argument in arguments if isinstance(argument, Option)),
            None if contents is None or has_arms else _plain(contents),
            tuple(keyed.arm for keyed in contents.arms) if contents else (),
            None if fallback is None else _plain(fallback),
            position=position_of(kind),
        )
