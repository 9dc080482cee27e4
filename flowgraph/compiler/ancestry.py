"""Questions about ancestors, answered without an ancestor set for each node, which would be quadratic."""

from collections.abc import Callable, Iterable, Iterator

from flowgraph.compiler.graph import Body, Node


class SpanningTree:
    """A depth-first walk of a body. In chains, lanes and chains of groups it shows every ancestor at once."""

    def __init__(self, body: Body) -> None:
        self._children: dict[Node, list[Node]] = {node: [] for node in body.nodes}
        for node in body.nodes:
            for parent in node.parents:
                self._children[parent].append(node)
        self._entered: dict[Node, int] = {}
        self._left: dict[Node, int] = {}
        stack = [(node, False) for node in reversed(body.nodes) if not node.parents]
        while stack:
            node, is_leaving = stack.pop()
            if is_leaving:
                self._left[node] = len(self._entered)
            elif node not in self._entered:
                self._entered[node] = len(self._entered)
                stack += [(node, True), *((child, False) for child in reversed(self._children[node]))]

    def shows(self, ancestor: Node, node: Node) -> bool:
        """True only of an ancestor, but not of every one. Of a group, only the first gets what follows under it."""
        place = self._entered.get(node, -1)
        tops = (ancestor, *self._children[ancestor][:1])
        return node is not ancestor and any(self._entered[top] <= place < self._left[top] for top in tops)


def latest_ancestors(body: Body, most: int, wanted: Callable[[Node], object]) -> dict[Node, list[Node]]:
    """For each node, the last-written few of its wanted ancestors."""
    before: dict[Node, list[Node]] = {}
    handed_on: dict[Node, list[Node]] = {}
    for node in body.order:
        found = {other for parent in node.parents for other in handed_on[parent]}
        before[node] = sorted(found, key=lambda other: other.index)[-most:]
        handed_on[node] = [*before[node], node] if wanted(node) else before[node]
    return before


def fan_outs_behind(nodes: Iterable[Node]) -> Iterator[Node]:
    """The fan-outs that the items of `nodes` came through, nearest first. There, a step means one output, not all."""
    found = list(dict.fromkeys(other for node in nodes for other in node.step.through))
    seen = set(found)
    for node in found:
        yield node
        found += [other for other in node.step.through if other not in seen]
        seen.update(node.step.through)
