"""Makes steps of what a user hands to a flow."""

from collections.abc import Iterable, Mapping
from typing import Any

from flowgraph.common import plugins
from flowgraph.compiler.graph import Step
from flowgraph.steps.function import FunctionStep
from flowgraph.steps.marks import name_of
from flowgraph.syntax import FlowError
from flowgraph.syntax.names import canonical

Steps = Mapping[str, Any] | Iterable[Any]


def as_step(thing: Any) -> Step:
    if isinstance(thing, Step):
        return thing
    if hasattr(type(thing), "as_step"):
        step: Step = thing.as_step()
        return step
    if isinstance(foreign := plugins.foreign_step(thing), Step):
        return foreign
    if callable(thing):
        return FunctionStep(thing)
    raise TypeError(f"A step is an agent, a function, an Approval or a flow, not {type(thing).__name__}.")


def step_name(thing: Any) -> str:
    foreign = plugins.foreign_step(thing)
    name = foreign.adapter.name if foreign else getattr(thing, "agent_name", None) or getattr(thing, "name", None)
    name = name if isinstance(name, str) else name_of(thing)
    if name == "<lambda>":
        raise ValueError("A lambda has no name. Give the steps as a dict from name to step.")
    return canonical(name)


def by_name(steps: Steps) -> dict[str, Any]:
    """The user's steps under their names."""
    if isinstance(steps, Mapping):
        pairs = [(canonical(str(name)), thing) for name, thing in steps.items()]
    elif isinstance(steps, str) or not isinstance(steps, Iterable) or hasattr(steps, "as_step"):
        raise TypeError("The steps are a list, or a dict from name to step.")
    else:
        pairs = [(step_name(thing), thing) for thing in steps]
    named: dict[str, Any] = {}
    for name, thing in pairs:
        if named.setdefault(name, thing) is not thing:
            raise FlowError(f"Two steps are named '{name}'. Rename one, or give the steps as a dict.")
    return named


def step_table(steps: Steps) -> dict[str, Step]:
    made: dict[int, Step] = {}
    named = by_name(steps)
    for thing in named.values():
        if id(thing) not in made:
            made[id(thing)] = as_step(thing)
    return {name: made[id(thing)] for name, thing in named.items()}
