"""For testing flows with no provider. Virtual time and the strategies need the extra `testing`; the rest does not."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from flowgraph.compiler.examples import example_of
from flowgraph.testing.cases import FlowCase, Spec
from flowgraph.testing.faults import broken_json, cut, dropped, empty, hang, http_status, refusal
from flowgraph.testing.random_flows import random_flow
from flowgraph.testing.scenario import Scenario
from flowgraph.testing.scripted import ScriptedModel, call_tool, handoff

if TYPE_CHECKING:
    from flowgraph.testing.clock import run_in_virtual_time as run_in_virtual_time
    from flowgraph.testing.clock import virtual_time as virtual_time
    from flowgraph.testing.strategies import flows as flows
    from flowgraph.testing.strategies import runs as runs
    from flowgraph.testing.strategies import values as values

__all__ = [
    "FlowCase", "Scenario", "ScriptedModel", "Spec", "broken_json", "call_tool", "cut", "dropped", "empty",
    "example_of", "handoff", "hang", "http_status", "random_flow", "refusal",
]  # fmt: skip

_IN_THE_EXTRA = {
    "virtual_time": "clock",
    "run_in_virtual_time": "clock",
    "flows": "strategies",
    "runs": "strategies",
    "values": "strategies",
}


def __getattr__(name: str) -> Any:
    if name not in _IN_THE_EXTRA:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    try:
        return getattr(import_module(f"{__name__}.{_IN_THE_EXTRA[name]}"), name)
    except ModuleNotFoundError as error:
        raise ImportError(f"{name} needs {error.name}: pip install 'flowgraph-agents[testing]'") from error
