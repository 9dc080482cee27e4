"""Front ends with the names that users of swarms and Strands know. Each builds a flow and formats its result."""

from flowgraph.patterns.phased import PhasedFanOutWorkflow, PhasedFanOutWorkflowError
from flowgraph.patterns.rearrange import AgentRearrange, BatchError
from flowgraph.patterns.swarm import Swarm

__all__ = ["AgentRearrange", "BatchError", "PhasedFanOutWorkflow", "PhasedFanOutWorkflowError", "Swarm"]
