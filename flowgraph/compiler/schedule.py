"""From what each node waits for, as the passes see it, to the counters that the scheduler runs."""

from __future__ import annotations

from flowgraph.compiler.graph import Body, Node, Schedule, Timing


def schedule(body: Body, timing: Timing) -> Schedule:
    needs: list[list[int]] = [[] for _ in body.nodes]
    settled: dict[Node, int] = {}
    started: dict[Node, int] = {}

    def join(vertices: list[int]) -> int:
        needs.append(vertices)
        return len(needs) - 1

    for node in body.order:
        ancestors = [settled[parent] for parent in node.parents]
        wait = timing.waits.get(node)
        if wait is None:
            needs[node.index], settled[node] = ancestors, node.index
            continue
        needs[node.index] = [other.index for other in wait.done] + [settled[other] for other in wait.settled]
        settled[node] = join([node.index, *ancestors])
        if feed := wait.feed:
            if feed not in started:
                started[feed] = join(needs[feed.index])
                needs[feed.index] = [started[feed]]
            needs[node.index].append(started[feed])
    followers: list[list[int]] = [[] for _ in needs]
    for vertex, needed in enumerate(needs):
        for other in needed:
            followers[other].append(vertex)
    return Schedule(
        [len(needed) for needed in needs],
        followers,
        [vertex for vertex, needed in enumerate(needs) if not needed],
        [timing.remaining.get(node, 0.0) for node in body.nodes],
    )
