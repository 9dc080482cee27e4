"""Where the list of a fan-out comes from, as far as the text of the flow says."""

from collections.abc import Container, Iterator
from typing import Literal

from flowgraph.compiler.graph import Body, Node, Reference
from flowgraph.compiler.schemas import Shape

Holder = Node | Body | Literal["task"]  # what a value is, or is a field of: an output, a body's item, or the task
Place = tuple[Holder, tuple[str, ...]]


def holders_of(reference: Reference, reader: Node, entered: Container[Node] | None = None) -> Iterator[Holder]:
    """What a reference may read. With `entered`, the steps inside all other fan-outs are left out."""
    if reference.node:
        yield from _steps_named(reference.name, reference.node, entered)
    elif reference.kind == "task":
        yield "task"
    else:
        body = reader.body
        for _ in range(reference.up):
            assert body.owner
            body = body.owner.body
        yield body


def _steps_named(name: str, node: Node, entered: Container[Node] | None) -> Iterator[Node]:
    if node.step.fans_out and entered is not None and node not in entered:
        return
    if not (node.named and node.name == name):
        for arm in node.step.arms:
            yield from _steps_named(name, arm.exports[name], entered) if name in arm.exports else ()
    elif not node.step.fans_out:
        yield node
    elif entered is None or len(node.step.arms[0].sinks) == 1:
        yield from node.step.arms[0].sinks


def places_shown(holder: Holder, fields: tuple[str, ...], entered: Container[Node]) -> Iterator[Place]:
    """Where a prompt would show that value. A block, an approval and `pass` are not shown, but stand for another."""
    while isinstance(holder, Node) and holder.step.hands_on and len(holder.parents) == 1:
        holder = holder.parents[0]
    if not isinstance(holder, Node) or (holder.step.shown and not holder.step.exports):
        yield holder, fields
    elif holder.step.fans_out:
        sinks = holder.step.arms[0].sinks
        if len(sinks) == 1 and not (fields or sinks[0].step.exports or holder in entered):
            yield sinks[0], ()
    elif holder.step.exports:
        for arm in holder.step.arms:
            yield from places_shown(arm.sinks[0], fields, entered) if len(arm.sinks) == 1 else ()
    elif holder.step.hands_on:
        if not holder.parents and (holder.body.item_name or not holder.body.owner):
            yield holder.body if holder.body.item_name else "task", fields
    else:
        for reference in holder.references.values():
            for other in holders_of(reference, holder, entered) if reference.kind != "previous" else ():
                yield from places_shown(other, reference.fields + fields, entered)


def read_to_make(source: Reference, each: Node) -> frozenset[Holder]:
    """What functions read to make the list `source` of the fan-out `each`, if it can be or hold a list.

    The search goes back through functions and blocks, and stops at an agent: what an agent chose from is context.
    """
    pending = [(holder, False) for holder in holders_of(source, each)]
    seen = set(pending)
    for holder, was_read in pending:  # grows as it goes
        if isinstance(holder, Node):
            new = [entry for entry in dict.fromkeys(_behind(holder, was_read)) if entry not in seen]
            seen.update(new)
            pending += new
    return frozenset(holder for holder, was_read in seen if was_read and _may_hold_lists(holder))


def _behind(node: Node, was_read: bool) -> Iterator[tuple[Holder, bool]]:
    step = node.step
    if step.exports:
        yield from ((sink, was_read) for arm in step.arms for sink in arm.sinks)
        if step.source and was_read:  # to read all the outputs of a fan-out is to read a row for each of its items
            yield from ((holder, True) for holder in holders_of(step.source, node))
    # A step whose code was not imported reads everything, since it may turn out to be an agent.
    elif step.kind in ("function", "pass", "approval") and not node.reads_all:
        reads = was_read or step.kind == "function"
        if node.reads_input:
            takes_lists = reads and Shape.of(step.input_schema).allows("array", "object")
            yield from ((holder, takes_lists) for holder in _inputs(node))
        for reference in node.references.values():
            yield from ((holder, reads) for holder in holders_of(reference, node))
            if reads and reference.node and reference.node.step.fans_out:
                yield reference.node, True


def _inputs(node: Node) -> Iterator[Holder]:
    block = node.body.owner
    if node.parents:
        yield from node.parents
    elif not block:
        yield "task"
    elif node.body.item_name:
        yield node.body
    else:
        yield from node.body.sinks if block.step.repeats else ()
        yield from _inputs(block)


def _may_hold_lists(holder: Holder) -> bool:
    if not isinstance(holder, Node):
        return True
    if holder.step.exports or not holder.step.shown:
        return False
    block = holder.body.owner
    while block and not block.step.fans_out:
        block = block.body.owner
    # From outside a fan-out, a step of it is a list, whatever it gives.
    return bool(block) or Shape.of(holder.step.schema).allows("array", "object")
