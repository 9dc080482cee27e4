"""Reads diagrams back through Graphviz, so that tests see what a reader would."""

import html
import re
from xml.etree import ElementTree

import pygraphviz

from flowgraph import RunError
from flowgraph.testing import virtual_time

SVG = "{http://www.w3.org/2000/svg}"
AWKWARD = [
    "<img src=x onerror=alert(1)>", "</script><b>x", 'a"b|c]d)', "&amp; &lt; &#60;", r"\N \G \l \n \\", "a -> b [x=y]",
    "研究员", "مراجع", "Ünï 😀", "**x** `y` $$z$$", "{{script}}", "[bold red]x",
]  # fmt: skip


def quoted(name):
    return '"' + name.replace("\\", "\\\\").replace('"', '\\"') + '"'


def ran(flow, task="task", **options):
    """The result of a run in virtual time, however it ended."""
    with virtual_time():
        try:
            return flow.run(task, **options)
        except RunError as error:
            return error.result


def shown(drawable, part="node", **options):
    """The lines of text in each `node`, `cluster` or `edge` of the SVG."""
    groups = ElementTree.fromstring(drawable.to_svg(**options)).iter(f"{SVG}g")
    return [[text.text for text in group.iter(f"{SVG}text")] for group in groups if group.get("class") == part]


def boxes(drawable, part="node", **options):
    return {title: lines for title, *lines in shown(drawable, part, **options)}


def _texts(label):
    return [html.unescape(text) for text in re.findall(r">([^<>]+)</", label or "")]


def nodes(drawable, **options):
    """Each node's DOT attributes, by its title."""
    graph = pygraphviz.AGraph(string=drawable.to_dot(**options))
    return {_texts(node.attr["label"])[0]: dict(node.attr) for node in graph}


def arrows(drawable, **options):
    """Each visible arrow's DOT attributes, by the titles of the nodes that it points from and to."""
    graph = pygraphviz.AGraph(string=drawable.to_dot(**options))
    found = {}
    for edge in graph.edges():
        look = dict(edge.attr) | {"label": " ".join(_texts(edge.attr.get("label")))}
        if look.get("style") != "invis":
            ends = tuple(_texts(graph.get_node(end).attr["label"])[0] for end in edge)
            found[ends[::-1] if look.get("dir") == "back" else ends] = look
    return found
