"""A step without effects stops waiting for ancestors that it does not read and that have none.

outline -> draft -> title        where `title` has context=["outline"]
outline -> draft, title          what the scheduler runs
"""

from dataclasses import replace

from flowgraph.compiler.graph import Body, Node, Timing, Wait

# Past this many, a node is left as written and stands in for its barriers, which keeps the pass linear.
_MOST_BARRIERS = 32


def nearest_barriers(body: Body) -> dict[Node, frozenset[Node]]:
    """For each node that may be moved, the nodes whose end means that every barrier before it has ended."""
    barriers: dict[Node, frozenset[Node]] = {}
    for node in body.order:
        if not node.step.barrier:
            before = frozenset[Node]().union(*(barriers.get(parent, (parent,)) for parent in node.parents))
            if len(before) <= _MOST_BARRIERS:
                barriers[node] = before
    return barriers


def narrow(body: Body, timing: Timing) -> Timing:
    waits = dict(timing.waits)
    for node, barriers in nearest_barriers(body).items():
        needed = barriers.union(node.reads)
        if not node.reads_all and any(parent not in needed or parent in waits for parent in node.parents):
            waits[node] = Wait(done=needed)
    return replace(timing, waits=waits)
