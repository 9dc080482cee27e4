"""What each node waits for, as the passes see it (`Timing`) and as the scheduler does (`Schedule`)."""

from __future__ import annotations

from dataclasses import dataclass, field

from flowgraph.compiler.graph import Body, Node


@dataclass(frozen=True, slots=True)
class Wait:
    """A node's waits, where they differ from "all its ancestors"."""

    done: frozenset[Node] = frozenset()  # these have finished
    settled: frozenset[Node] = frozenset()  # these and all their ancestors have finished
    feed: Node | None = None  # this `each` has started, and hands over its items one by one

    @property
    def nodes(self) -> list[Node]:
        return sorted({*self.done, *self.settled, *filter(None, [self.feed])}, key=lambda node: node.index)


@dataclass(frozen=True, slots=True)
class Timing:
    waits: dict[Node, Wait] = field(default_factory=dict)
    remaining: dict[Node, float] = field(default_factory=dict)  # the longest path from a node's start to the end
    length: float = 0.0

    def before(self, node: Node) -> list[Node]:
        return self.waits[node].nodes if node in self.waits else list(node.parents)


@dataclass(frozen=True, slots=True)
class Schedule:
    """A graph of counters. Vertices below `len(priorities)` are nodes; the rest are joins, which take no time.

    Joins keep it linear in the flow's size: "all ancestors" is one edge even after some of them were let go early.
    """

    counts: list[int]
    followers: list[list[int]]
    starts: list[int]
    priorities: list[float]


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
