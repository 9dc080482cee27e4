"""`try { body } else { fallback }` runs the second body if the first fails."""

from dataclasses import replace
from typing import Any

from flowgraph.blocks.form import Block, Form
from flowgraph.compiler.bounds import Bounds
from flowgraph.compiler.graph import Node
from flowgraph.compiler.lower import Lowering
from flowgraph.compiler.scope import Scope
from flowgraph.runtime.scheduler import Job
from flowgraph.syntax import ast


class Try(Block):
    kind = "try"

    def __init__(self, written: ast.Block, lowering: Lowering, node: Node) -> None:
        form = Form(written, lowering, node, "try { search } else { recall }")
        self.arms = [form.body(title="try", caught=True), form.body("fallback", title="else")]
        self.head = form.done()

    def bind(self, scope: Scope) -> None:
        for arm in self.arms:
            scope.enter(arm)

    def bounds(self, node: Node) -> Bounds:
        first, second = self.arms
        both = Bounds.total([first.bounds, second.bounds])
        least = min(first.bounds.min_calls, first.sure_calls + second.bounds.min_calls)
        return replace(both, min_calls=least, fixed=(least, both.fixed[1]))

    async def run(self, job: Job) -> Any:
        for arm in self.arms:
            frame = job.open(arm, job.input)
            value = await frame.outcome()
            if frame.status == "completed":
                break
        return value
