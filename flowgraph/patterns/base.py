"""What the three patterns share."""

from abc import ABC, abstractmethod
from contextvars import ContextVar

from flowgraph import limits
from flowgraph.agents.tools import FlowTool
from flowgraph.compiler.graph import Body
from flowgraph.flow import Flow
from flowgraph.render.drawable import DrawableFlow
from flowgraph.steps.nested import NestedFlow
from flowgraph.syntax import FlowError

_depth = ContextVar("flowgraph_pattern_depth", default=0)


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
        # A pattern compiles when it is first used, and so do all those inside it.
        if _depth.get() >= limits.nesting:
            raise FlowError(limits.past("nesting", f"'{self.name}' holds itself, or patterns are nested too deeply"))
        token = _depth.set(_depth.get() + 1)
        try:
            return self.to_flow().as_step()
        finally:
            _depth.reset(token)

    def as_tool(self, name: str | None = None, description: str | None = None) -> FlowTool:
        return self.to_flow().as_tool(name, description)
