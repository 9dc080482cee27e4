"""What 0.1 told an agent of an `AgentRearrange` about its team."""

from collections.abc import Iterator

from flowgraph.compiler.explain.report import stages, title
from flowgraph.compiler.graph import Body, Node
from flowgraph.runtime.scheduler import Job
from flowgraph.syntax import ast, parse


def team_note(job: Job, text: str) -> str:
    """`text` is the flow as the user wrote it."""
    frame = job.frame
    while frame.outer:
        frame = frame.outer
    return f"{_awareness(job.node)}\n\n{_structure(_as_written(frame.body, parse(text)))}".strip()


def _as_written(body: Body, tree: ast.Body) -> Body:
    """`max_loops` and a memory put one more loop around the user's flow."""
    if body.nodes[0].step.kind == "memory":
        return body.nodes[1].step.arms[0]
    inner = body
    while len(inner.nodes) == 1 and inner.nodes[0].step.repeats:
        first = tree.statements[0]
        if not (len(tree.statements) == 1 and isinstance(first, ast.Block) and first.kind == "loop" and first.body):
            return body.nodes[0].step.arms[0]
        inner, tree = inner.nodes[0].step.arms[0], first.body
    return body


def _structure(body: Body) -> str:
    steps = [", ".join(map(_name, stage)) for stage in stages(body)]
    lines = ["Sequential Flow Structure:"]
    for index, names in enumerate(steps):
        follows = f" (follows: {steps[index - 1]})" if index else ""
        leads = f" (leads to: {steps[index + 1]})" if index + 1 < len(steps) else ""
        lines.append(f"Step {index + 1}: {names}{follows}{leads}")
    return "\n".join(lines)


def _awareness(node: Node) -> str:
    sides = {"ahead": _neighbours(node, earlier=True), "behind": _neighbours(node, earlier=False)}
    told = [f"Agent {side}: {names}" for side, found in sides.items() if (names := ", ".join(dict.fromkeys(found)))]
    return "Sequential awareness: " + " | ".join(told) if told else ""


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
