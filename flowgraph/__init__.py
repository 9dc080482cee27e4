"""A compiler and runtime for multi-agent LLM workflows."""

from flowgraph.common.collector import loading_a_library

with loading_a_library():
    from flowgraph import limits, wiring
    from flowgraph.agents.agent import Agent
    from flowgraph.agents.tools import ToolError
    from flowgraph.common.errors import LimitError, StoreError
    from flowgraph.durable.requests import Pending, Reject
    from flowgraph.flow import Flow
    from flowgraph.integrations.frameworks import PerCall
    from flowgraph.integrations.mcp.client import MCPServer
    from flowgraph.integrations.mcp.server import serve_mcp
    from flowgraph.models import Model, ModelError, RateLimit
    from flowgraph.patterns import AgentRearrange, BatchError, PhasedFanOutWorkflow, PhasedFanOutWorkflowError, Swarm
    from flowgraph.result import Result
    from flowgraph.runs.result import RunError, SetupError
    from flowgraph.runs.stream import Event
    from flowgraph.runtime.outcome import Failure
    from flowgraph.runtime.usage import Usage
    from flowgraph.steps.approval import Approval
    from flowgraph.steps.context import Context
    from flowgraph.steps.marks import step, tool
    from flowgraph.syntax import FlowError
    from flowgraph.values.file import File

__version__ = "0.2.0.dev0"

__all__ = [
    "Agent", "AgentRearrange", "Approval", "BatchError", "Context", "Event", "Failure", "File", "Flow", "FlowError",
    "LimitError", "MCPServer", "Model", "ModelError", "Pending", "PerCall", "PhasedFanOutWorkflow",
    "PhasedFanOutWorkflowError", "RateLimit", "Reject", "Result", "RunError", "SetupError", "StoreError", "Swarm",
    "ToolError", "Usage", "limits", "serve_mcp", "step", "tool",
]  # fmt: skip


wiring.plug_in()


def load_ipython_extension(shell: object) -> None:
    """`%load_ext flowgraph` adds the `%%flow` cell magic."""
    from flowgraph.render.magic import add_magic

    add_magic(shell, Flow)
