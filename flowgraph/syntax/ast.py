"""The syntax tree. Positions take no part in equality."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple


class Position(NamedTuple):
    line: int = 1
    column: int = 1


@dataclass(frozen=True, slots=True)
class Located:
    position: Position = field(default=Position(), compare=False, repr=False, kw_only=True)


@dataclass(frozen=True, slots=True)
class Word(Located):
    """An argument or an arm's key. In quotes, it is never a number or a keyword."""

    text: str
    quoted: bool = False


@dataclass(frozen=True, slots=True)
class Option(Located):
    name: str
    value: Word


@dataclass(frozen=True, slots=True)
class Name(Located):
    name: str
    label: str | None = None


@dataclass(frozen=True, slots=True)
class Pass(Located):
    label: str | None = None


@dataclass(frozen=True, slots=True)
class Chain:
    """`a -> b`"""

    parts: tuple["Expression", ...]


@dataclass(frozen=True, slots=True)
class Group:
    """`a, b`"""

    parts: tuple["Expression", ...]


@dataclass(frozen=True, slots=True)
class Body:
    statements: tuple["Expression", ...]


@dataclass(frozen=True, slots=True)
class Arm:
    """`key, key => body`"""

    keys: tuple[Word, ...]
    body: Body


@dataclass(frozen=True, slots=True)
class Block(Located):
    """`kind(arguments, options) { body or arms } else { fallback }`"""

    kind: str
    arguments: tuple[Word, ...] = ()
    options: tuple[Option, ...] = ()
    body: Body | None = None
    arms: tuple[Arm, ...] = ()
    fallback: Body | None = None
    label: str | None = None


Unit = Name | Pass | Block
Expression = Unit | Chain | Group


def step_names(written: Body | Expression) -> Iterator[str]:
    """The names that are used as steps, at any depth."""
    match written:
        case Name(name):
            yield name
        case Body(parts) | Chain(parts) | Group(parts):
            for part in parts:
                yield from step_names(part)
        case Block():
            bodies = [*filter(None, (written.body, written.fallback)), *(arm.body for arm in written.arms)]
            if not bodies:  # as a swarm or a plan, whose arguments are its members
                yield from (word.text for word in written.arguments)
            for body in bodies:
                yield from step_names(body)
