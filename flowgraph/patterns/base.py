"""What the three patterns share."""

from abc import ABC, abstractmethod

from flowgraph.agents.nested import NestedFlow
from flowgraph.agents.tools import FlowTool
from flowgraph.compiler.graph import Body
from flowgraph.flow import Flow
from flowgraph.render.drawable import DrawableFlow
from flowgraph.runtime.outcome import RunError
from flowgraph.runtime.result import RunResult


class Pattern(DrawableFlow, ABC):
    """As a step, a tool or a swarm member, a pattern gives its final answer."""

    name: str
    description: str

    @abstractmethod
    def to_flow(self) -> Flow: ...

    @property
    def drawn_body(self) -> Body:
        return self.to_flow().body

    def as_step(self) -> NestedFlow:
        return self.to_flow().as_step()

    def as_tool(self, name: str | None = None, description: str | None = None) -> FlowTool:
        return self.to_flow().as_tool(name, description)


def require_answer(result: RunResult) -> None:
    """For a pattern that returns a bare answer, which has no way to say that the run is paused or was refused."""
    result.raise_for_status()
    if result.status == "paused":
        waiting = ", ".join(f"{request.tool or request.step} ({request.id})" for request in result.pending)
        advice = f"{result.frame.run.how_to_resume}, with answers={{id: True}}."
        raise RunError(f"The run waits for approval of {waiting}.{advice}", result)
    if result.status == "stopped":
        raise RunError(f"The run was stopped: {result.stop_reason}.", result)
