"""Warnings: what compiles, but is likely to waste money."""

from collections.abc import Iterator

from flowgraph.compiler.graph import Body, Node, Reference
from flowgraph.compiler.scope import sources_of
from flowgraph.syntax.ast import Position

Advice = tuple[str, Position]


def advice(body: Body) -> list[Advice]:
    return sorted([*_unread(body, output_read=True, all_seen=False), *_repeated(body, [])], key=lambda found: found[1])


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


def _repeated(body: Body, fan_outs: list[Node]) -> Iterator[Advice]:
    for node in body.nodes:
        for arm in node.step.arms:
            yield from _repeated(arm, [*fan_outs, node] if node.step.fans_out else fan_outs)
        # A fan-out over a number is as wide as the user wrote, and is often meant to judge one large input.
        over_lists = [each for each in fan_outs if each.step.source]
        if node.step.kind != "agent" or not over_lists:
            continue
        own = {source for each in fan_outs for source in sources_of(each)}
        whole = [text for text, used in node.references.items() if _is_whole_list(used, over_lists, own)]
        if node.reads_all:
            others = (other for other in over_lists[0].ancestors() if other.step.source and other not in own)
            whole += [name for other in others for name in other.step.arms[0].exports]
        if whole:
            yield (
                f"'{node.name}' is sent all of {', '.join(whole)} for every item, so its tokens grow with the square "
                "of the list. Give it a context or a prompt that holds only what it needs.",
                node.position,
            )


def _is_whole_list(used: Reference, fan_outs: list[Node], own: set[Node]) -> bool:
    if used.node and used.node.step.fans_out:
        return used.node.step.source is not None and used.node not in own
    sources = filter(None, (each.step.source for each in fan_outs))
    return used.kind != "item" and any(
        (used.name, used.node) == (source.name, source.node) and source.fields[: len(used.fields)] == used.fields
        for source in sources
    )
