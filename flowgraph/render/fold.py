"""Makes a large body small enough to read. Steps that failed or wait keep a part of their own."""

import networkx as nx

from flowgraph.render.outline import Facts, Part
from flowgraph.render.text import counted

_MOST_SIDE_BY_SIDE = 12
_MOST_PARTS = 60
_MOST_ARROWS = 300
_MOST_TROUBLED = 6


def folded(parts: list[Part]) -> list[Part]:
    """The parts that are kept are changed in place."""
    if len(parts) <= _MOST_SIDE_BY_SIDE:
        return parts
    parts = _merge(parts, _side_by_side(parts))
    if len(parts) > _MOST_PARTS or sum(len(part.parents) for part in parts) > _MOST_ARROWS:
        parts = _merge(parts, _middle(parts))
    return parts


def _troubled(parts: list[Part]) -> set[Part]:
    return set([part for part in parts if part.facts and part.facts.troubled][:_MOST_TROUBLED])


def _side_by_side(parts: list[Part]) -> list[list[Part]]:
    """Wide groups of steps that have the same parents and the same children."""
    children: dict[Part, list[Part]] = {part: [] for part in parts}
    for part in parts:
        for parent in part.parents:
            children[parent].append(part)
    twins: dict[object, list[Part]] = {}
    for part in parts:
        twins.setdefault((frozenset(part.parents), *children[part]), []).append(part)
    wide = [(group, _troubled(group)) for group in twins.values() if len(group) > _MOST_SIDE_BY_SIDE]
    return [[part for part in group if part not in kept] for group, kept in wide]


def _middle(parts: list[Part]) -> list[list[Part]]:
    """Stretches between the first and last steps. They are unbroken in topological order, so merging makes no cycle."""
    graph: nx.DiGraph[int] = nx.DiGraph()
    numbers = {part: number for number, part in enumerate(parts)}
    graph.add_nodes_from(numbers.values())
    graph.add_edges_from((numbers[parent], numbers[part]) for part in parts for parent in part.parents)
    order = [parts[number] for number in nx.lexicographical_topological_sort(graph)]
    kept = {*order[:6], *order[-3:], *_troubled(order)}
    stretches: list[list[Part]] = [[]]
    for part in order:
        if part in kept:
            stretches.append([])
        else:
            stretches[-1].append(part)
    return [stretch for stretch in stretches if len(stretch) > 1]


def _merge(parts: list[Part], groups: list[list[Part]]) -> list[Part]:
    stand_ins = {part: stand_in for group in groups for stand_in in [_stand_in(group)] for part in group}
    parents: dict[Part, dict[Part, None]] = {}
    for part in parts:
        merged = stand_ins.get(part, part)
        parents.setdefault(merged, {}).update((stand_ins.get(parent, parent), None) for parent in part.parents)
        if part.waits:
            part.waits = {stand_ins.get(other, other): how for other, how in part.waits.items()}
    for part, before in parents.items():
        part.parents = [parent for parent in before if parent is not part]
    return list(parents)


def _stand_in(group: list[Part]) -> Part:
    first, last = group[0], group[-1]
    alike = all(part.kind == first.kind and not part.inside for part in group)
    size = sum(part.size for part in group)
    name = first.name if all(part.name == first.name for part in group) else f"{first.name} … {last.name}"
    merged = Part(name, first.kind if alike else "step", notes=[counted(size, "step")], many=True, size=size)
    for part in group:
        if part.facts:
            merged.facts = merged.facts or Facts()
            merged.facts.add(part.facts)
    return merged
