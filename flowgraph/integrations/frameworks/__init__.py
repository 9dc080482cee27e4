"""Other frameworks' agents and tools. They are known by their classes' names, so no framework is imported to ask."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from flowgraph.agents.tools import FlowTool, Tool
from flowgraph.compiler.compile import compile_step
from flowgraph.integrations.frameworks.base import Adapter, ForeignStep, derives_from
from flowgraph.runs.launch import Program
from flowgraph.runs.result import RunResult

# A framework's package, which is also the name of its module here, and the base class of its agents or tools.
_AGENTS = {"swarms": "Agent", "strands": "Agent", "langchain_core": "Runnable", "pydantic_ai": "AbstractAgent"}
_TOOLS = {"strands": "AgentTool", "langchain_core": "BaseTool"}


def _module_for(thing: Any, classes: dict[str, str]) -> Any:
    loaded = [package for package in classes if package in sys.modules]
    package = next((package for package in loaded if derives_from(thing, package, classes[package])), None)
    return package and import_module(f"{__name__}.{package}")


def foreign_step(thing: Any) -> ForeignStep | None:
    module = _module_for(thing, _AGENTS)
    if not module:
        return None
    step = ForeignStep(module.AgentAdapter(thing))
    return step.varied(context="input") if _module_for(thing, _TOOLS) else step  # a tool wants its argument alone


def foreign_tool(thing: Any) -> Tool | None:
    if module := _module_for(thing, _TOOLS):
        tool: Tool = module.ToolAdapter(thing)
        return tool
    step = foreign_step(thing)
    return _as_tool(step) if step else None


def _as_tool(step: ForeignStep) -> FlowTool:
    name = step.adapter.name
    program = Program(compile_step("agent" if name == "task" else name, step), name, RunResult)
    return FlowTool(program, name, step.description)


class PerCall:
    """Another framework's agent that `build` makes anew for each call, so that calls never wait for each other."""

    def __init__(self, build: Callable[[], Any]) -> None:
        sample = build()
        if not (module := _module_for(sample, _AGENTS)):
            raise TypeError(f"PerCall takes a function that gives another framework's agent, not {type(sample)}.")
        adapter: Adapter = module.AgentAdapter(sample)
        self.name = adapter.name
        self._step = ForeignStep(adapter, lambda: module.AgentAdapter(build()))

    def as_step(self) -> ForeignStep:
        return self._step

    def as_tool(self) -> FlowTool:
        return _as_tool(self._step)
