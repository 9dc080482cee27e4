"""Warnings: what compiles, but is likely to waste money."""

from collections.abc import Iterator
from itertools import islice

from flowgraph.compiler.ancestry import fan_outs_behind, latest_ancestors
from flowgraph.compiler.explain.what_agents_see import MOST_NAMES, View, listed
from flowgraph.compiler.graph import Body, Node, Reference
from flowgraph.compiler.lists import Holder
from flowgraph.compiler.schemas import Shape
from flowgraph.syntax.ast import Position

Advice = tuple[str, Position]


def advice(body: Body) -> list[Advice]:
    own = ((message, node.position) for node in body.walk() for message in node.step.advice(node))
    found = [*_unread(body, output_read=True, all_seen=False), *_repeated(body, [], []), *own]
    return sorted(found, key=lambda warning: warning[1])


def input_of(node: Node) -> tuple[str, Shape]:
    """Where a node's input comes from, and what is known of it."""
    while len(node.parents) == 1 and node.parents[0].step.hands_on:
        node = node.parents[0]
    if len(node.parents) == 1:
        return f"'{node.parents[0].name}'", Shape.of(node.parents[0].step.schema)
    return "the steps before it", Shape.of({"type": "array"}) if node.parents else Shape()


def _unread(body: Body, output_read: bool, all_seen: bool) -> Iterator[Advice]:
    if body.owner and body.owner.step.repeats:  # the next round reads this one
        output_read, all_seen = True, all_seen or any(node.reads_all for node in body.nodes)
    seen: set[Node] = set()
    sinks = set(body.sinks if output_read else ())
    for node in reversed(body.order):
        if node.reads_all or node in seen:
            seen.update(node.parents)
        is_seen, is_read = all_seen or node in seen, node.is_read or node in sinks
        if node.step.exports:
            for arm in node.step.arms:
                yield from _unread(arm, is_read, is_seen)
        elif node.step.shown and not (is_seen or is_read or node.step.barrier):
            yield f"Nothing reads the output of '{node.name}', and it has no effects.", node.position


def _repeated(body: Body, around: list[Node], lists_before: list[Node]) -> Iterator[Advice]:
    """`around` holds the enclosing fan-outs, and `lists_before` the latest fan-outs over lists before the body."""
    before = latest_ancestors(body, MOST_NAMES, lambda node: next(_list_fan_outs(node), None))
    for node in body.nodes:
        if node.step.arms:
            # A fan-out over a number is as wide as the user wrote, and is often meant to judge one large input.
            inside = [*around, node] if node.step.fans_out else around
            earlier = [each for other in before[node] for each in islice(_list_fan_outs(other), MOST_NAMES)]
            for arm in node.step.arms:
                yield from _repeated(arm, inside, lists_before + earlier)
        over_lists = [each for each in around if each.step.source]
        if node.step.kind != "agent" or not over_lists:
            continue
        own = set(islice(fan_outs_behind(around), 4 * MOST_NAMES))
        whole = [text for text, used in node.references.items() if _is_whole_list(used, over_lists, own)]
        if node.reads_all:
            view = View(around)
            others = (each for each in lists_before if each not in own and not _is_inside(each, over_lists[-1]))
            steps = (inner for each in others for inner in islice(each.step.arms[0].exports.items(), MOST_NAMES))
            whole += [name for name, inner in steps if not view.hides(inner)]
            read = {holder for each in (*over_lists, *own) for holder in each.step.read_to_make}
            names = {_name_of(holder) for holder in read if _shows_lists_of(holder, view, [*around[:-1], *own])}
            if not whole and names:
                yield (
                    f"'{node.name}' is sent any list in {listed(sorted(names))} for every item, since a function "
                    "read that to make the items. If the lists are long, give it a context or a prompt that holds "
                    "only what it needs.",
                    node.position,
                )
        if whole:
            yield (
                f"'{node.name}' is sent all of {listed(whole)} for every item, so its tokens grow with the square "
                "of the list. Give it a context or a prompt that holds only what it needs.",
                node.position,
            )


def _shows_lists_of(holder: Holder, view: View, with_items: list[Node]) -> bool:
    if view.hides(holder):
        return False
    if isinstance(holder, Body):
        return holder.owner in with_items
    if isinstance(holder, Node) and holder.body.owner in with_items:  # one output is seen, and not the list of all
        return Shape.of(holder.step.schema).allows("array", "object")
    return True


def _name_of(holder: Holder) -> str:
    if isinstance(holder, Body):
        return f"its earlier {holder.item_name}"
    return holder.name if isinstance(holder, Node) else "the task"


def _list_fan_outs(node: Node) -> Iterator[Node]:
    if node.step.source:
        yield node
    elif node.step.exports:
        yield from (each for arm in node.step.arms for inner in arm.nodes for each in _list_fan_outs(inner))


def _is_inside(node: Node, block: Node) -> bool:
    owner = node.body.owner
    return owner is not None and (owner is block or _is_inside(owner, block))


def _is_whole_list(used: Reference, fan_outs: list[Node], own: set[Node]) -> bool:
    if used.node and used.node.step.fans_out:
        holder = used.node
        return holder.step.source is not None and holder not in own and not _is_inside(holder, fan_outs[-1])
    sources = filter(None, (each.step.source for each in (*fan_outs, *own)))
    return used.kind != "item" and any(
        (used.name, used.node) == (source.name, source.node)
        and source.fields[: len(used.fields)] == used.fields
        and not (used.node and any(_is_inside(each, used.node) for each in own))
        for source in sources
    )
