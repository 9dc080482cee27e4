"""Refuses text that is plainly past a limit. Parsing it would take up to half a minute to come to the same end."""

import re
from itertools import pairwise

from flowgraph import limits
from flowgraph.syntax.errors import FlowError

_QUOTE_OR_COMMENT = re.compile(r"""["'“”„‘’#][^\r\n]*""")
_END_OF_GROUP = re.compile(r"[;\r\n(){}=]")


def refuse_oversized(source: str) -> None:
    if len(source) > limits.text_bytes or len(source.encode(errors="replace")) > limits.text_bytes:
        raise FlowError(limits.past("text_bytes", "The flow's text has too many bytes"))
    commas = source.count(",")
    if commas + sum(map(source.count, (";", "->", "→"))) > limits.nodes:
        raise FlowError(limits.past("nodes", "The flow's text has too many steps"))
    if commas**2 > limits.edges and _fewest_edges(source) > limits.edges:
        raise FlowError(limits.past("edges", "The flow has too many edges"))


def _fewest_edges(source: str) -> int:
    """Those between plain groups on one line, as in `a, b -> c, d`. Lowering counts them all."""
    between_arrows = re.split("->|→", _QUOTE_OR_COMMENT.sub("", source))
    groups = [_END_OF_GROUP.split(part) for part in between_arrows]
    return sum((left[-1].count(",") + 1) * (right[0].count(",") + 1) for left, right in pairwise(groups))
