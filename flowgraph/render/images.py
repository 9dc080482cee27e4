"""Has Graphviz lay a picture out, as SVG, PNG or PDF."""

import importlib.util
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

from flowgraph.render import DrawError
from flowgraph.render.dot import to_dot
from flowgraph.render.picture import Cluster, Picture
from flowgraph.render.theme import palette, recolouring, theme

_SVG = "http://www.w3.org/2000/svg"
_LAYOUT_SECONDS = 120
# In a process of its own, since Graphviz is not thread-safe, cannot be interrupted and writes to standard error.
_BUNDLED_DOT = """
import sys, pygraphviz
graph = pygraphviz.AGraph(string=sys.stdin.buffer.read().decode())
sys.stdout.buffer.write(graph.draw(format=sys.argv[1], prog="dot"))
"""


def _command(file_type: str) -> list[str]:
    if dot := shutil.which("dot"):
        return [dot, f"-T{file_type}"]
    if importlib.util.find_spec("pygraphviz"):
        return [sys.executable, "-P", "-c", _BUNDLED_DOT, file_type]
    raise DrawError(
        "Drawing needs Graphviz: pip install 'flowgraph-agents[viz]', or install your system's graphviz package. "
        "DOT and Mermaid text need neither."
    )


def _laid_out(source: str, file_type: str) -> bytes:
    try:
        done = subprocess.run(_command(file_type), input=source.encode(), capture_output=True, timeout=_LAYOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise DrawError(f"Graphviz found no layout in {_LAYOUT_SECONDS} s. A folded diagram is quicker.") from None
    except OSError as error:
        raise DrawError(f"Graphviz cannot be started: {error}") from error
    if not done.stdout:
        raise DrawError(f"Graphviz failed with status {done.returncode}: {done.stderr.decode(errors='replace')[-500:]}")
    return done.stdout


def to_image(picture: Picture, theme_name: str, file_type: str) -> bytes:
    source = to_dot(picture, theme_name)
    if file_type == "png":
        source = source.rstrip().removesuffix("}") + "\tdpi=144\n}\n"
    return _laid_out(source, file_type)


def to_svg(picture: Picture, theme_name: str) -> str:
    """One element, with no prologue, so that it can also stand in a page."""
    root = ElementTree.fromstring(to_image(picture, theme_name, "svg"))
    for element in root.iter():
        element.tag = element.tag.removeprefix(f"{{{_SVG}}}")
        element.attrib.pop("font-family", None)
    boxes = {box.id: box for box in picture.walk()}
    for group in list(root.iter("g")):
        box = boxes.get(group.get("id", ""))
        for title in group.findall("title"):  # Graphviz's tooltip is the name in the DOT
            if box:
                title.text = box.tooltip
            else:
                group.remove(title)
        if box and box.shape != "failures" and not isinstance(box, Cluster):
            _centre_text(group)
    root.attrib |= {"xmlns": _SVG, "class": f"flowgraph-{theme_name}", "font-family": theme()["font"]}
    if theme_name == "auto":
        style = ElementTree.Element("style")
        style.text = f"@media (prefers-color-scheme:dark){{{recolouring('.flowgraph-auto', palette('dark'))}}}"
        root.insert(0, style)
    return ElementTree.tostring(root, encoding="unicode") + "\n"


def _centre_text(node: ElementTree.Element) -> None:
    """Graphviz centres a line by its width in its own font, which is not the reader's."""
    for shape in [child for child in node if child.tag in ("path", "polygon")][:1]:
        xs = [float(x) for x in re.findall(r"(-?[\d.]+),", shape.get("d") or shape.get("points", ""))]
        for text in node.findall("text"):
            text.attrib |= {"text-anchor": "middle", "x": f"{(min(xs) + max(xs)) / 2:.1f}"}
