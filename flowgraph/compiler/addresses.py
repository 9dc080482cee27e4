"""Gives each step the address by which a store finds its work again after the flow has been edited.

An address is the step's name, numbered from its second use. Blocks are no part of it, so wrapping a step in `try` or
adding an arm to a `route` leaves it as it was. Steps that run once for each item or round are numbered among
themselves, and the arms of a `route` share their numbers, since only one of them runs.

    a -> try { a -> b } else { b } -> each(b) { a }        a, a#2, b, b#2, and a for each item
"""

from collections import Counter

from flowgraph.compiler.graph import Body

_Uses = Counter[tuple[str, str]]  # by the repeating blocks around a step, and its name
_ESCAPES = {ord(mark): f"%{ord(mark):02X}" for mark in "%/#!:"}  # these join addresses into places


def escaped(name: str) -> str:
    return (name if name.isascii() else name.encode(errors="backslashreplace").decode()).translate(_ESCAPES)


def give_addresses(body: Body) -> None:
    _number(body, "", "", Counter())


def _number(body: Body, repeats: str, nesting: str, uses: _Uses) -> _Uses:
    """Gives the uses that it added."""
    added: _Uses = Counter()
    for node in body.nodes:
        step = node.step
        if not step.exports:
            use = (repeats, node.name)
            uses[use] += 1
            added[use] += 1
            node.address = escaped(node.name) + (f"#{uses[use]}" if uses[use] > 1 else "")
            node.nesting = nesting
            for arm in step.arms:  # their places lie under this step's own
                give_addresses(arm)
            continue
        inner = f"{repeats} {step.kind}" if step.fans_out or step.repeats else repeats
        most: _Uses = Counter()
        for arm in step.arms:
            in_arm = _number(arm, inner, f"{nesting}/{step.kind}", uses)
            if step.picks_one_arm:
                uses.subtract(in_arm)
                most.update({use: count - most[use] for use, count in in_arm.items() if count > most[use]})
            else:
                added.update(in_arm)
        uses.update(most)
        added.update(most)
    return added
