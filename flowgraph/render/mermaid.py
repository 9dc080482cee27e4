"""A picture as a Mermaid flowchart."""

import re
from collections.abc import Iterator

from flowgraph.render.picture import Box, Cluster, Picture
from flowgraph.render.theme import palette, theme

_ARROWS = {"flow": "-->", "handoff": "-->", "either_way": "<-.->", "failure": "-.-"}
# A label is read as Markdown and then as HTML, so punctuation goes as entities unless it is inside a word.
_MEANINGFUL = re.compile(r"[!-+/:-@\[-`{-~¶ﬂ]|(?<![^\W_])[-.]|[-.](?![^\W_])|(?<=[wW]{3})\.")


def to_mermaid(picture: Picture, theme_name: str) -> str:
    colours = palette(theme_name)
    lines = [line for box in picture.boxes for line in _box(box)]
    for arrow in picture.arrows:
        label = f'|"{_escaped(arrow.label)}"|' if arrow.label else ""
        shaft = "==>" if arrow.critical or arrow.kind == "wait" else _ARROWS.get(arrow.kind, "-.->")
        lines.append(f"{arrow.tail.id} {shaft}{label} {arrow.head.id}")
    classes: dict[str, list[str]] = {}
    for box in picture.walk():
        role = "block" if isinstance(box, Cluster) else theme()["shapes"][box.shape]["colours"]
        classes.setdefault("failed" if box.status == "failed" else role, []).append(box.id)
    for role, members in classes.items():
        lines.append(
            f"classDef {role}Step fill:{colours[f'{role}_fill']},stroke:{colours[role]},color:{colours['text']}"
        )
        lines.append(f"class {','.join(members)} {role}Step")
    return "\n    ".join([f"flowchart {'LR' if picture.rightward else 'TB'}", *lines]) + "\n"


def _escaped(text: str) -> str:
    return _MEANINGFUL.sub(lambda found: f"#{ord(found[0])};", text)


def _box(box: Box) -> Iterator[str]:
    texts = [f"<b>{_escaped(box.title)}</b>", *(_escaped(line.text) for line in box.lines)]
    if isinstance(box, Cluster):
        yield f'subgraph {box.id} ["{" ".join(texts[:2])}"]'  # Mermaid leaves room for one line
        yield from (f"    {line}" for child in box.children for line in _box(child))
        yield "end"
    else:
        opening, closing = theme()["shapes"][box.shape]["mermaid"]
        yield f'{box.id}{opening}"{"<br/>".join(texts)}"{closing}'
