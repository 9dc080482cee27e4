"""Boxes, clusters and arrows: what DOT and Mermaid are both written from. Its text is one line each, and unescaped."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class Line(NamedTuple):
    text: str
    colour: str = "muted"  # a role in the theme


@dataclass(eq=False)
class Box:
    id: str
    shape: str  # a name in the theme
    title: str
    lines: list[Line] = field(default_factory=list)
    status: str | None = None
    critical: bool = False
    many: bool = False
    steps: list[int] = field(default_factory=list)  # numbers in the trace
    tooltip: str = ""


@dataclass(eq=False)
class Cluster(Box):
    children: list[Box] = field(default_factory=list)
    first: list[Box] = field(default_factory=list)  # the children at which it is entered
    last: list[Box] = field(default_factory=list)  # and left


ArrowKind = Literal["flow", "back", "handoff", "either_way", "aside", "failure", "wait", "unwaited", "untaken"]


@dataclass
class Arrow:
    tail: Box
    head: Box
    kind: ArrowKind = "flow"
    label: str = ""
    critical: bool = False
    backward: bool = False  # its head is laid out before its tail


@dataclass
class Picture:
    boxes: list[Box]
    arrows: list[Arrow]
    rightward: bool
    caption: list[Line] = field(default_factory=list)

    def walk(self) -> Iterator[Box]:
        boxes = list(self.boxes)
        for box in boxes:
            boxes += box.children if isinstance(box, Cluster) else ()
            yield box


def ends(box: Box, side: Literal["first", "last"]) -> list[Box]:
    """The plain boxes at which a box is entered or left."""
    return [end for child in getattr(box, side) for end in ends(child, side)] if isinstance(box, Cluster) else [box]
