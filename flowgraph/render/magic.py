"""The `%%flow` cell magic."""

from collections.abc import Callable, Mapping
from typing import Any

from IPython.core.error import UsageError

from flowgraph.agents.agent import Agent
from flowgraph.render.drawable import DrawableFlow
from flowgraph.steps.approval import Approval
from flowgraph.steps.table import step_name
from flowgraph.syntax import FlowError, ast, parse
from flowgraph.syntax.names import canonical


def add_magic(shell: Any, make_flow: Callable[..., DrawableFlow]) -> None:
    def flow(line: str, cell: str) -> DrawableFlow:
        """%%flow [variable]

        Compile the cell against the notebook's agents and functions, keep it in the variable (`flow` if none is
        given), and show its diagram.
        """
        variable = line.strip() or "flow"
        if not variable.isidentifier():
            raise UsageError(f"%%flow takes the name of a variable, not {variable!r}.")
        # Not itself: the cell would then mean something else each time that it is run.
        others = {name: value for name, value in shell.user_ns.items() if name != variable}
        try:
            tree = parse(cell)
            made = make_flow(cell, _steps(others, set(ast.step_names(tree)), shell.user_ns_hidden), name=variable)
        except FlowError as error:
            raise UsageError(str(error)) from None
        shell.user_ns[variable] = made
        return made

    shell.register_magic_function(flow, "cell")


def _steps(variables: Mapping[str, Any], wanted: set[str], hidden: Mapping[str, Any]) -> dict[str, Any]:
    """A step goes by its variable, or else by its own name. Agents that the cell does not use serve as suggestions."""
    own = {name: value for name, value in variables.items() if name[0] != "_" and hidden.get(name) is not value}
    steps = {canonical(name): value for name, value in own.items() if canonical(name) in wanted and _is_step(value)}
    listed = [part for value in own.values() if isinstance(value, list | tuple) for part in value[:1000]]
    named = [(step_name(value), value) for value in (*own.values(), *listed) if isinstance(value, Agent | Approval)]
    for name, value in [(name, value) for name, value in named if name not in steps]:
        if steps.setdefault(name, value) is not value and name in wanted:
            raise UsageError(f"Two steps in the notebook are named '{name}'. Use the name of a variable.")
    return steps


def _is_step(value: Any) -> bool:
    return callable(value) or isinstance(value, Approval | DrawableFlow)
