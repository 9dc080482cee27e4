"""Which steps may have effects, in a flow and in the runs that its functions and tools start."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from flowgraph.agents.agent_step import AgentStep
from flowgraph.agents.tool_calls import ToolUse
from flowgraph.agents.tools import FlowTool, FunctionTool, Tool
from flowgraph.blocks.plan import LeadTurn, PlanBlock
from flowgraph.compiler.graph import Step
from flowgraph.durable.work import Work
from flowgraph.steps.function import FunctionCall
from flowgraph.steps.marks import marks_of, name_of

Names = Iterator[tuple[str, bool]]  # of steps, each with whether it may have effects of its own


def has_effects(step: Step) -> bool:
    if isinstance(step, LeadTurn):
        return step.lead.barrier
    return step.barrier and step.kind in ("function", "agent", "memory")


def names_in(name: str, step: Step) -> Names:
    """The step, and all that its bodies and its tools may run."""
    yield name, has_effects(step)
    inner = [(node.name, node.step) for body in step.bodies for node in body.nodes]
    if isinstance(step, PlanBlock):
        inner += [(step.lead.agent.name, step.lead), *step.team.workers.items()]
    for pair in inner:
        yield from names_in(*pair)
    for tool in step.tools.values() if isinstance(step, AgentStep) else ():
        yield from _in_flow_tool(tool)


def _in_flow_tool(tool: Tool | None) -> Names:
    for node in tool.program.body.nodes if isinstance(tool, FlowTool) else ():
        yield from names_in(node.name, node.step)


def names_started_by(work: Work[Any]) -> Names:
    """For a function, these are the flows, the agents and the functions that its code names, or its helpers' code."""
    tool = work.tool if isinstance(work, ToolUse) else None
    yield from _in_flow_tool(tool)
    user = work.user if isinstance(work, FunctionCall) else tool.user if isinstance(tool, FunctionTool) else None
    functions = [user.defined] if user and inspect.isfunction(user.defined) else []
    found: list[tuple[str, bool]] = []
    runs_flows = False
    for function in functions:  # grows as it goes
        for thing in _named_by(function):
            runs_flows |= hasattr(thing if inspect.isclass(thing) else type(thing), "as_step")
            if hasattr(type(thing), "as_step"):
                found += names_in(getattr(thing, "name", ""), thing.as_step())
            elif inspect.isfunction(thing) and thing not in functions and thing.__globals__ is function.__globals__:
                functions.append(thing)
                found.append((name_of(thing), not marks_of(thing).pure))
    yield from found if runs_flows else ()


def _named_by(function: Any) -> list[Any]:
    with suppress(ValueError):  # a variable of the enclosing function is not yet set
        named = inspect.getclosurevars(function)
        return [*named.nonlocals.values(), *named.globals.values()]
    return []
