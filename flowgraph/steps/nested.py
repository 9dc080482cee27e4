"""A flow as a step of another."""

from collections.abc import Callable
from typing import Any

from flowgraph.compiler.graph import Body, Schema, Step
from flowgraph.runs.launch import Program
from flowgraph.runtime.options import Options
from flowgraph.runtime.scheduler import Job, Runnable

Change = Callable[[Step], Step]


class NestedFlow(Runnable):
    """A flow as a step: the input is its task."""

    kind = "flow"
    takes_slot = False
    inner: Body

    def __init__(self, program: Program[Any], description: str, rebuilt: Callable[[Change], "NestedFlow"]) -> None:
        """`rebuilt` gives the same flow with a change made to each of its steps."""
        self.rebuilt = rebuilt
        self.inner = program.body
        self.description = description
        self._program = program

    @property
    def schema(self) -> Schema | None:
        return self.inner.schema

    async def run(self, job: Job) -> Any:
        return (await self._program.run_as_step(job, job.input, Options())).output
