"""A picture as a Mermaid flowchart."""

import re
from collections.abc import Iterator

from flowgraph.render.picture import Box, Cluster, Picture
from flowgraph.render.theme import palette, theme

_ARROWS = {"flow": "-->", "handoff": "-->", "either_way": "<-.->", "failure": "-.-"}
# A label is read as Markdown and then as HTML, so punctuation goes as entities unless it is inside a word.
_MEANINGFUL = re.compile(r"[!-+/:-@\[-^`{-~]|(?<![^\W_])[-._]|[-._](?![^\W_])|(?<=[wW]{3})\.|(?<=direction) ")
# Mermaid looks for icons, maths, line ends and its own placeholders even in decoded text. A word joiner hides them.
_SEAMS = re.compile(r"(?<=:)(?=fa-)|(?<=\$)(?=\$)|(?<=\\)(?=n)|(?<=ﬂ)(?=°)|(?<=¶)(?=ß)")


def to_mermaid(picture: Picture, theme_name: str) -> str:
    colours, direction = palette(theme_name), "LR" if picture.rightward else "TB"
    lines = [line for box in picture.boxes for line in _box(box, direction)]
    for number, arrow in enumerate(picture.arrows):
        label = f'|"{_escaped(arrow.label)}"|' if arrow.label else ""
        shaft = "==>" if arrow.critical else _ARROWS.get(arrow.kind, "-.->")
        lines.append(f"{arrow.tail.id} {shaft}{label} {arrow.head.id}")
        if arrow.kind == "wait":
            lines.append(f"linkStyle {number} stroke:{colours['critical']},stroke-width:2px,stroke-dasharray:8 4")
    classes: dict[str, list[str]] = {}
    for box in picture.walk():
        role = "block" if isinstance(box, Cluster) else theme()["shapes"][box.shape]["colours"]
        classes.setdefault("failed" if box.status == "failed" else role, []).append(box.id)
    for role, members in classes.items():
        paint = f"fill:{colours[f'{role}_fill']},stroke:{colours[role]},color:{colours['text']}"
        lines += [f"classDef {role}Step {paint}", f"class {','.join(members)} {role}Step"]
    if picture.caption:
        caption = "<br/>".join(_escaped(line.text) for line in picture.caption)
        lines += [f'caption["{caption}"]', "style caption fill:none,stroke:none"]
    return "\n    ".join([f"flowchart {direction}", *lines]) + "\n"


def _escaped(text: str) -> str:
    return _MEANINGFUL.sub(lambda found: f"#{ord(found[0])};", _SEAMS.sub("\u2060", text))


def _box(box: Box, direction: str) -> Iterator[str]:
    title = f"<b>{_escaped(box.title)}</b>"
    if isinstance(box, Cluster):
        # Mermaid leaves room for one line: a run's status if there is one, else the block's options.
        detail = sorted(box.lines, key=lambda line: line.colour == "muted")[:1]
        yield f'subgraph {box.id} ["{" ".join([title, *(_escaped(line.text) for line in detail)])}"]'
        yield f"    direction {direction}"
        yield from (f"    {line}" for child in box.children for line in _box(child, direction))
        yield "end"
    else:
        opening, closing = theme()["shapes"][box.shape]["mermaid"]
        yield f'{box.id}{opening}"{"<br/>".join([title, *(_escaped(line.text) for line in box.lines)])}"{closing}'
