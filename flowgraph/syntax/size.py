"""Refuses text that is plainly past a limit. Parsing it would take up to half a minute to come to the same end."""

import re
from itertools import pairwise

from flowgraph import limits
from flowgraph.syntax.errors import FlowError

_QUOTES = (('"', '"'), ("'", "'"), ("“”„", '“”"'), ("‘’", "‘’'"))
_QUOTE_OR_COMMENT = re.compile(
    "".join(rf"[{opens}](?:[^{ends}\\\n]|\\.)*+[{ends}]|" for opens, ends in _QUOTES) + r"""["'“”„‘’#][^\n]*"""
)
_CONTINUED = re.compile(r"(?<=[,>→])\s++|(?<!\s)\s++(?=,|->|→)")
_PLAIN_GROUP = re.compile(r"(?<![^,;>→\n{(])\(([^(){}>→]*+)\)")
_END_OF_GROUP = re.compile(r"[;\n(){}=]")


def refuse_oversized(source: str) -> None:
    if len(source) > limits.text_bytes or len(source.encode(errors="replace")) > limits.text_bytes:
        raise FlowError(limits.past("text_bytes", "The flow's text has too many bytes"))
    if len(source) <= limits.nodes and source.count(",") ** 2 <= limits.edges:
        return
    bare = _QUOTE_OR_COMMENT.sub(lambda found: "" if found[0][0] == "#" else "name", source.replace("\r", "\n"))
    if sum(map(bare.count, (",", ";", "->", "→"))) > limits.nodes:
        raise FlowError(limits.past("nodes", "The flow's text has too many steps"))
    if bare.count(",") ** 2 > limits.edges and _fewest_edges(bare) > limits.edges:
        raise FlowError(limits.past("edges", "The flow has too many edges"))


def _fewest_edges(bare: str) -> int:
    """Those between groups of names, as in `a, b -> (c, d)`. Lowering counts them all."""
    between_arrows = re.split("->|→", _PLAIN_GROUP.sub(r"\1", _CONTINUED.sub("", bare)))
    groups = [_END_OF_GROUP.split(part) for part in between_arrows]
    return sum((left[-1].count(",") + 1) * (right[0].count(",") + 1) for left, right in pairwise(groups))
