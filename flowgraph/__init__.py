"""A compiler and runtime for multi-agent LLM workflows."""

from flowgraph import limits
from flowgraph.agents.agent import Agent
from flowgraph.agents.approval import Approval
from flowgraph.agents.marks import step, tool
from flowgraph.agents.tools import ToolError
from flowgraph.flow import Flow
from flowgraph.models import Model, ModelError, RateLimit
from flowgraph.patterns import AgentRearrange, BatchError, PhasedFanOutWorkflow, PhasedFanOutWorkflowError, Swarm
from flowgraph.result import Result
from flowgraph.runtime.approvals import Pending, Reject
from flowgraph.runtime.context import Context
from flowgraph.runtime.events import Event
from flowgraph.runtime.outcome import Failure, LimitError, RunError, SetupError, StoreError
from flowgraph.runtime.usage import Usage
from flowgraph.syntax import FlowError

__version__ = "0.1.0"

__all__ = [
    "Agent", "AgentRearrange", "Approval", "BatchError", "Context", "Event", "Failure", "Flow", "FlowError",
    "LimitError", "Model", "ModelError", "Pending", "PhasedFanOutWorkflow", "PhasedFanOutWorkflowError", "RateLimit",
    "Reject", "Result", "RunError", "SetupError", "StoreError", "Swarm", "ToolError", "Usage", "limits", "step", "tool",
]  # fmt: skip
