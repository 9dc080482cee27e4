"""Ranks nodes by their longest remaining path, which decides who gets a scarce slot.

a, (b -> c -> d)       with one slot free, `b` goes before `a`
"""

from dataclasses import replace

from flowgraph.compiler.graph import Body, Node, Timing


def prioritize(body: Body, timing: Timing) -> Timing:
    remaining: dict[Node, float] = {}
    after_done = dict.fromkeys(body.nodes, 0.0)
    after_settled = dict.fromkeys(body.nodes, 0.0)
    for node in reversed(body.order):
        length = remaining[node] = node.step.weight + max(after_done[node], after_settled[node])
        wait = timing.waits.get(node)
        for parent in node.parents:
            after_settled[parent] = max(after_settled[parent], after_settled[node] if wait else length)
        if wait:
            for other in wait.nodes:
                after = after_settled if other in wait.settled else after_done
                after[other] = max(after[other], length)
    return replace(timing, remaining=remaining, length=max(remaining.values(), default=0.0))
