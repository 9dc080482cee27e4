"""An item goes from one `each` into the next without waiting for the other items.

each(files) { find } -> each(find.bugs) { verify }       as written
each(files) { find -> each(find.bugs) { verify } }       when the calls go out
"""

from dataclasses import replace

from flowgraph.compiler.graph import Body, Node, Timing, Wait
from flowgraph.compiler.passes.narrow import nearest_barriers
from flowgraph.compiler.scope import sources_of


def pipeline(body: Body, timing: Timing) -> Timing:
    if sum(node.step.fans_out for node in body.nodes) < 2:
        return timing
    waits = dict(timing.waits)
    movable = nearest_barriers(body)
    for node, barriers in movable.items():
        feed = next(sources_of(node), None)
        if feed not in movable or node.step.needs_whole_source or not node.reads[feed]:
            continue
        whole = {other for other, only_own in node.reads.items() if not only_own}
        settled = _all_but_sources(node, waits) if node.reads_all else set()
        waits[node] = Wait(barriers | whole, frozenset(settled), feed)
    return replace(timing, waits=waits)


def _all_but_sources(node: Node, waits: dict[Node, Wait]) -> set[Node]:
    """The nodes that, with their ancestors, cover what an agent in `node` sees besides its own item's origins."""
    sources, parents = set(), set(node.parents)
    for source in sources_of(node):
        if source.body is not node.body:
            break
        sources.add(source)
        if source not in waits:
            break  # it started only after all its ancestors
        if source.reads_all:
            # It started only after all that it sees, which is everything but its own sources.
            sources.update(parent for parent in parents - sources if parent in sources_of(source))
            break
        parents.update(source.parents)
    return parents - sources
