"""What the three patterns share."""

from abc import ABC, abstractmethod

from flowgraph.agents.nested import NestedFlow
from flowgraph.agents.tools import FlowTool
from flowgraph.compiler.graph import Body
from flowgraph.flow import Flow
from flowgraph.render.drawable import DrawableFlow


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
