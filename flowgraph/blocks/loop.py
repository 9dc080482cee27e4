"""`loop(until=step.field, max=3) { body }` runs its body in rounds."""

from collections.abc import Iterator
from typing import Any

from flowgraph.blocks.form import Block, Form
from flowgraph.common.errors import StepError
from flowgraph.compiler.bounds import Bounds
from flowgraph.compiler.graph import Node, Reference, Schema
from flowgraph.compiler.lower import Lowering
from flowgraph.compiler.scope import Scope
from flowgraph.runtime.reading import read
from flowgraph.runtime.scheduler import Job
from flowgraph.syntax import ast
from flowgraph.values.text import brief


class Loop(Block):
    kind = "loop"
    repeats = True

    def __init__(self, written: ast.Block, lowering: Lowering, node: Node) -> None:
        form = Form(written, lowering, node, "loop(until=critic.approved, max=3) { writer -> critic }")
        self._until = form.word("until")
        self.condition: Reference | None = None
        if form.word("max") is None:
            form.misshapen("needs max, so that it is sure to end")
        self._max: int = form.number("max", 1, 1)
        self._fails_at_limit = form.choice("on_limit", "fail", "continue") == "fail"
        self.arms = [form.body()]
        self.head = form.done()

    @property
    def schema(self) -> Schema | None:
        return self.arms[0].schema

    @property
    def barrier(self) -> bool:
        return True

    @property
    def weight(self) -> float:
        return super().weight * (min(self._max, 2) if self._until else self._max)

    def bind(self, scope: Scope) -> None:
        end, until = scope.enter(self.arms[0]), self._until
        if until and (resolved := end.resolve(until.text, "until", until.position)):
            self.condition, shape = resolved.reference, resolved.seen_shape
            if not shape.allows("boolean"):
                flags = [name for name in shape.fields or () if str(shape.field(name)) == "true or false"]
                near = f"{until.text}.{flags[0]}" if flags else None
                scope.error(f"until needs true or false, but '{until.text}' gives {shape}.", until.position, near)

    def advice(self, node: Node) -> Iterator[str]:
        judge = self.condition.node if self.condition else None
        # With a function for a judge, the loop may be meant to sample until a reply passes.
        if judge and judge.step.kind in ("agent", "approval") and self._max > 1 and judge.body is self.arms[0]:
            makers = judge.ancestors()
            agent = next((maker for maker in makers if maker.step.kind == "agent"), None)
            # What follows the judge may act on its word, and steps with effects may find another world each round.
            if agent and not (judge.children or any(maker.step.barrier or _looks_back(maker) for maker in makers)):
                yield (
                    f"'{agent.name}' never sees what '{judge.name}' said in the round before. "
                    f"Name '{judge.name}' in its prompt or context."
                )

    def bounds(self, node: Node) -> Bounds:
        return self.arms[0].bounds.times(1 if self._until else self._max, self._max)

    async def run(self, job: Job) -> Any:
        value, condition = job.input, self.condition
        for _ in range(self._max):
            frame = job.open(self.arms[0], value)
            value = await frame.outcome()
            if condition:
                holds = read(condition, frame)
                if holds not in (True, False, None):
                    raise StepError(f"until needs true or false, but '{condition.text}' is {brief(holds)}.")
                if holds:
                    return value
        if condition and self._fails_at_limit:
            raise StepError(
                f"'{condition.text}' did not hold in max={self._max} rounds. "
                "To pass the last round on all the same, add on_limit=continue."
            )
        return value


def _looks_back(node: Node) -> bool:
    """Whether it may read something of the round before."""
    reads_round = node.reads_all or (node.reads_input and not node.parents) or bool(node.step.arms)
    return reads_round or any(reference.kind == "previous" for reference in node.references.values())
