"""An `AgentRearrange` flow as numbered steps, in the layouts that swarms' users know."""

from collections.abc import Iterator

from flowgraph.compiler.explain.report import stages, title
from flowgraph.compiler.graph import Body, Node


def explain_steps(body: Body, source: str, loops: int) -> str:
    rows = [(", ".join(map(_name, stage)), len(stage)) for stage in stages(body)]
    labels = [f"Step {number}: {names}" for number, (names, _) in enumerate(rows, 1)]
    width = max(map(len, labels)) + 2
    lines = [
        label.ljust(width) + ("[sequential]" if count == 1 else f"[parallel, {count} agents]")
        for label, (_, count) in zip(labels, rows, strict=True)
    ]
    calls = sum(_invocations(node) for node in body.nodes) * loops
    total = f"{len(rows)} steps, {calls} agent invocations across {loops} loop(s)."
    return "\n".join([f"Flow: {source}", "", *lines, "", total])


def structure(body: Body) -> str:
    steps = [", ".join(map(_name, stage)) for stage in stages(body)]
    lines = ["Sequential Flow Structure:"]
    for index, names in enumerate(steps):
        follows = f" (follows: {steps[index - 1]})" if index else ""
        leads = f" (leads to: {steps[index + 1]})" if index + 1 < len(steps) else ""
        lines.append(f"Step {index + 1}: {names}{follows}{leads}")
    return "\n".join(lines)


def awareness(node: Node) -> str:
    sides = {"ahead": _neighbours(node, earlier=True), "behind": _neighbours(node, earlier=False)}
    told = [f"Agent {side}: {names}" for side, found in sides.items() if (names := ", ".join(dict.fromkeys(found)))]
    return "Sequential awareness: " + " | ".join(told) if told else ""


def _invocations(node: Node) -> int:
    """For a block, the calls that it is sure to make."""
    return node.step.bounds(node).min_calls if node.step.head else node.step.shown


def _name(node: Node) -> str:
    return title(node) if node.step.head else node.name


def _neighbours(node: Node, earlier: bool) -> Iterator[str]:
    """The nearest steps on one side, looking through the edges of blocks."""
    body = node.body
    beside = node.parents if earlier else node.children
    if not beside and body.owner:
        yield from _neighbours(body.owner, earlier)
    for other in beside:
        yield from _facing(other, earlier)


def _facing(node: Node, earlier: bool) -> Iterator[str]:
    if node.step.exports:
        for arm in node.step.arms:
            for inner in arm.sinks if earlier else [first for first in arm.nodes if not first.parents]:
                yield from _facing(inner, earlier)
    elif node.step.shown:
        yield node.name
