"""A picture as DOT."""

import html
import re
import textwrap
from typing import Any

from flowgraph.render.picture import Arrow, Box, Cluster, Line, Picture, ends
from flowgraph.render.theme import palette, theme

_ARROWS: dict[str, tuple[str, dict[str, str]]] = {
    "flow": ("arrow", {}),
    "back": ("decision", {"style": "dashed", "weight": "0"}),
    "handoff": ("decision", {"penwidth": "1.6"}),
    "either_way": ("decision", {"style": "dashed", "dir": "both"}),
    "aside": ("arrow", {"style": "dashed"}),
    "failure": ("failed", {"style": "dashed", "arrowhead": "none", "minlen": "0"}),
    "wait": ("critical", {"style": "dashed", "penwidth": "1.8"}),
    "unwaited": ("arrow", {"style": "dotted", "arrowhead": "empty", "penwidth": "1.5"}),
    "untaken": ("arrow", {"style": "dotted", "arrowhead": "empty", "penwidth": "1.5"}),
}
_IDLE = ("skipped", "waiting")


def to_dot(picture: Picture, theme_name: str) -> str:
    return _Writer(picture, theme_name).source()


def _escaped(text: str) -> str:
    # Graphviz expands \N and its kin even in an HTML label.
    return html.escape(text).replace("\\", "\\\\") or " "


class _Writer:
    def __init__(self, picture: Picture, theme_name: str) -> None:
        self._picture = picture
        self._colours = palette(theme_name)

    def source(self) -> str:
        import graphviz

        picture, colours, font = self._picture, self._colours, theme()["font"]
        graph = graphviz.Digraph("flow")
        graph.attr(
            rankdir="LR" if picture.rightward else "TB", compound="true", bgcolor=colours["page"], fontname=font,
            pad="0.25", nodesep="0.3", ranksep="0.5" if picture.rightward else "0.42",
        )  # fmt: skip
        graph.attr("node", fontname=font, margin="0.16,0.08", penwidth="1.2", height="0.5", width="1.1")
        graph.attr("edge", fontname=font, arrowsize="0.7", penwidth="1.2")
        for box in picture.boxes:
            self._add(graph, box, 0)
        for arrow in picture.arrows:
            self._add_arrow(graph, arrow)
        if picture.rightward:
            self._keep_order(graph)
        if picture.caption:  # last, or the clusters would inherit it
            graph.attr(label=self._label("", picture.caption, "center", padding=8), labelloc="b")
        return str(graph.source)

    def _keep_order(self, graph: Any) -> None:
        """Across the page, Graphviz turns a route's arms upside down unless something follows. An unseen point does."""
        followed = {arrow.tail for arrow in self._picture.arrows}
        for box in self._picture.boxes:
            if box not in followed and len(last := ends(box, "last")) > 1:
                graph.node(f"after_{box.id}", label="", shape="point", width="0", height="0", style="invis")
                for end in last:
                    graph.edge(end.id, f"after_{box.id}", style="invis")

    def _label(self, title: str, lines: list[Line], align: str, title_colour: str = "text", padding: int = 0) -> str:
        def cell(text: str, colour: str, size: float) -> str:
            font = f'<font color="{self._colours[colour]}" point-size="{size}">{text}</font>'
            return f'<tr><td align="{align}">{font}</td></tr>'

        rows = [cell(f"<b>{_escaped(title)}</b>", title_colour, 13.5)] * bool(title)
        rows += [cell(_escaped(line.text), line.colour, 10.5) for line in lines]
        table = f'<table border="0" cellspacing="0" cellpadding="1">{"".join(rows) or cell(" ", "text", 10)}</table>'
        padded = f'<table border="0" cellspacing="0" cellpadding="{padding}"><tr><td>{table}</td></tr></table>'
        return f"<{padded if padding else table}>"

    def _add(self, graph: Any, box: Box, depth: int) -> None:
        if not isinstance(box, Cluster):
            graph.node(box.id, id=box.id, **self._look(box))
            return
        with graph.subgraph(name=f"cluster_{box.id}") as inner:
            inner.attr(
                id=box.id, label=self._label(box.title, box.lines, "left", "decision", 3), labeljust="l", labelloc="t",
                style="rounded,filled", margin="12", penwidth="1.2",
                color=self._colours["failed" if box.status == "failed" else "block"],
                fillcolor=self._colours["inner_block_fill" if depth % 2 else "block_fill"],
            )  # fmt: skip
            for child in box.children:
                self._add(inner, child, depth + 1)

    def _look(self, box: Box) -> dict[str, str]:
        shape, colours, idle = theme()["shapes"][box.shape], self._colours, box.status in _IDLE
        role = "failed" if box.status == "failed" else shape["colours"]
        listing = box.shape == "failures"
        title_colour = "failed" if listing else "muted" if idle else "text"
        look = {
            "label": self._label(box.title, box.lines, "left" if listing else "center", title_colour),
            "shape": shape["dot"],
            "style": ",".join(filter(None, ["filled", shape["style"], "dashed" * idle])),
            "color": colours["arrow" if idle else role],
            "fillcolor": colours["page" if idle else f"{role}_fill"],
        }
        if box.shape in ("decision", "junction"):
            size = "0.5" if box.shape == "decision" else "0.44"
            points = 13 if len(box.title) == 1 else 10
            label = f'<<font color="{colours["decision"]}" point-size="{points}">{_escaped(box.title)}</font>>'
            return look | {"label": label, "width": size, "height": size, "fixedsize": "shape", "margin": "0"}
        if box.shape == "approval":
            look["margin"] = "0.04,0"
        if box.critical or box.status == "running":
            look["penwidth"] = "2.2" if box.many else "3"
        return look | ({"peripheries": "2"} if box.many else {})

    def _add_arrow(self, graph: Any, arrow: Arrow) -> None:
        role, look = _ARROWS[arrow.kind]
        look = look | {"color": self._colours["critical" if arrow.critical else role]}
        if arrow.critical:
            look["penwidth"] = "2.6"
        if arrow.label.strip():
            texts = re.split(r"(?<=,) ", arrow.label) if arrow.kind == "back" else textwrap.wrap(arrow.label, 22)
            lines = [Line(text, "text" if role == "arrow" else role) for text in texts]
            look["label"] = self._label("", lines, "left", padding=3)
        before, after = (arrow.head, arrow.tail) if arrow.backward else (arrow.tail, arrow.head)
        if arrow.backward:
            look["dir"] = "back"
        elif arrow.kind == "failure" and self._picture.rightward:  # so that the list hangs below its step
            before, after = after, before
        # DOT joins only nodes: an arrow is cut at a cluster's border, and unseen ones keep all its steps in line.
        tails, heads = ends(before, "first" if arrow.kind == "back" else "last"), ends(after, "first")
        tail, head = tails[(len(tails) - 1) // 2], heads[(len(heads) - 1) // 2]
        for side, box in (("ltail", before), ("lhead", after)):
            if isinstance(box, Cluster):
                look[side] = f"cluster_{box.id}"
        reach = {"minlen": "2"} if "ltail" in look or "lhead" in look else {}
        for start, end in dict.fromkeys([*((end, head) for end in tails), *((tail, end) for end in heads)]):
            graph.edge(start.id, end.id, **(look if (start, end) == (tail, head) else {"style": "invis"}) | reach)
