"""Which steps may have effects, in a flow and in the runs that its functions and tools start."""

import inspect
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from flowgraph.agents.agent_step import AgentStep
from flowgraph.agents.tool_calls import ToolUse
from flowgraph.agents.tools import FlowTool, FunctionTool, Tool
from flowgraph.blocks.plan import LeadTurn, PlanBlock
from flowgraph.compiler.graph import Step
from flowgraph.durable.work import Work
from flowgraph.steps.function import FunctionCall
from flowgraph.steps.marks import marks_of, name_of

_LIBRARIES = tuple(map(sysconfig.get_path, ("stdlib", "purelib")))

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
    things: list[Any] = [user.function, user.defined] if user else []
    seen: set[int] = set()
    found: list[tuple[str, bool]] = []
    runs_flows = False
    for thing in things:  # grows as it goes
        if id(thing) in seen:
            continue
        seen.add(id(thing))
        runs_flows |= hasattr(thing if inspect.isclass(thing) else type(thing), "as_step")
        if hasattr(type(thing), "as_step"):
            found += names_in(getattr(thing, "name", ""), thing.as_step())
        elif inspect.ismethod(thing):
            things += [thing.__func__, thing.__self__, *getattr(thing.__self__, "__dict__", {}).values()]
        elif isinstance(thing, partial):
            things += [thing.func, *thing.args, *thing.keywords.values()]
        elif inspect.isfunction(thing):
            things.append(inspect.unwrap(thing))
            things += () if thing.__code__.co_filename.startswith(_LIBRARIES) else _named_by(thing)
            found += [(name_of(thing), not marks_of(thing).pure)] * (name_of(thing) != work.name)
    yield from found if runs_flows else ()


def _named_by(function: FunctionType) -> Iterator[Any]:
    """What its closure holds, and the globals that it names, with the attributes that it names of modules."""
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable of the enclosing function is not yet set
            yield cell.cell_contents
    codes = [function.__code__]
    for code in codes:  # grows as it goes
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    names = {name for code in codes for name in code.co_names}
    for thing in (function.__globals__[name] for name in names & function.__globals__.keys()):
        yield thing
        yield from (vars(thing)[name] for name in names & vars(thing).keys()) if inspect.ismodule(thing) else ()
