"""For testing flows with no provider."""

from flowgraph.testing.scripted import ScriptedModel, call_tool, handoff

__all__ = ["ScriptedModel", "call_tool", "handoff"]
