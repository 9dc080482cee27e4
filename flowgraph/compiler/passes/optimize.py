"""Runs the passes over each body, innermost first.

A pass changes only what a node waits for and when it goes. Inputs, scope and prompts come from the graph as written.
"""

from collections.abc import Callable

from flowgraph.compiler.graph import Body, Timing
from flowgraph.compiler.passes.narrow import narrow
from flowgraph.compiler.passes.pipeline import pipeline
from flowgraph.compiler.passes.prioritize import prioritize
from flowgraph.compiler.schedule import schedule

PASSES: list[Callable[[Body, Timing], Timing]] = [narrow, pipeline, prioritize]


def optimize(body: Body) -> None:
    timing = Timing()
    for apply in PASSES:
        timing = apply(body, timing)
        if fault := _fault_in(timing):
            raise AssertionError(f"The pass '{apply.__name__}' broke the flow: {fault}")
    body.timing = timing
    body.optimized = schedule(body, timing)
    body.written = schedule(body, Timing())


def _fault_in(timing: Timing) -> str | None:
    for node, wait in timing.waits.items():
        if node.step.barrier:
            return f"it moved '{node.id}', which has effects"
        if any(other.rank >= node.rank for other in wait.nodes):
            return f"'{node.id}' waits for a later node"
        if any(other not in wait.done and not (only_own and wait.feed) for other, only_own in node.reads.items()):
            return f"'{node.id}' does not wait for what it reads"
        if node.reads_all and not wait.feed and not wait.settled.issuperset(node.parents):
            return f"'{node.id}' does not wait for all that it sees"
    return None
