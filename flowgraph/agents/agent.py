"""The definition of an agent."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

from pydantic import ValidationError

from flowgraph.agents.agent_step import AgentStep
from flowgraph.agents.bare_answer import require_answer
from flowgraph.agents.output import complaints
from flowgraph.agents.settings import AgentSettings
from flowgraph.agents.tools import FlowTool
from flowgraph.compiler.compile import compile_step
from flowgraph.models import Model
from flowgraph.models.resolve import name_without_address
from flowgraph.runs.launch import Program
from flowgraph.runs.result import RunResult
from flowgraph.runtime.bridge import run_sync
from flowgraph.runtime.options import Options
from flowgraph.syntax import did_you_mean, nearest

SPELLINGS = {"agent_name": "name", "agent_description": "description", "model_name": "model"}


class AgentError(TypeError, ValueError):
    """An agent's definition is wrong."""


class Agent(AgentSettings):
    """A model with instructions, tools and an output schema. It holds no run state, so any runs may share it."""

    def __init__(self, name: str | None = None, **settings: Any) -> None:
        settings = _respelled(settings if name is None else {"name": name, **settings})
        if isinstance(context := settings.get("context"), str) and context != "input":
            raise AgentError(f"context is 'input' or a list of references, such as [{context!r}].")
        if settings.get("prompt") is not None and context is not None:
            raise AgentError("An agent with a prompt sees exactly that, so it cannot have a context as well.")
        try:
            super().__init__(**settings)
            self.as_step()
        except ValidationError as error:
            raise AgentError(f"Agent {settings.get('name', '')!r}: {'; '.join(complaints(error))}") from None
        except (ValueError, TypeError) as error:
            raise AgentError(f"Agent {self.name!r}: {error}") from error

    @property
    def agent_name(self) -> str:
        return self.name

    @property
    def agent_description(self) -> str:
        return self.description

    @property
    def model_name(self) -> str | Model | None:
        return self.model

    def replace(self, **changes: Any) -> Self:
        """A copy with some settings changed."""
        return type(self)(**{name: getattr(self, name) for name in self.model_fields_set} | _respelled(changes))

    def model_copy(self, *, update: Any = None, deep: bool = False) -> Self:
        return self.replace(**update or {})  # pydantic's own would keep the step that was built for the original

    @cached_property
    def _step(self) -> AgentStep:
        return AgentStep(self)

    @cached_property
    def _program(self) -> Program[RunResult]:
        name = "agent" if self.name == "task" else self.name
        return Program(compile_step(name, self._step), name, RunResult, f"Flow({self.name!r}, [agent]).resume")

    def as_step(self) -> AgentStep:
        return self._step

    def as_tool(self, name: str | None = None, description: str | None = None) -> FlowTool:
        """The agent as a tool for another. It sees only the request put to it."""
        return FlowTool(self._program, name or self.name, description or self.description)

    async def arun(self, task: Any, **options: Any) -> Any:
        result = await self._program.run(task, Options.of(options))
        require_answer(result)
        return result.output

    def run(self, task: Any, **options: Any) -> Any:
        """The agent's output for `task`. Takes a flow's run options, and raises `RunError`."""
        return run_sync(self.arun(task, **options))

    __call__ = run

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    def __repr_args__(self) -> Sequence[tuple[str, Any]]:
        # Keys hide in `options` and in addresses as well as in `api_key`.
        return [("name", self.name), ("model", self.model and name_without_address(self.model))]


def _respelled(settings: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for spelling, value in settings.items():
        name = SPELLINGS.get(spelling, spelling)
        if name not in Agent.model_fields:
            near = nearest(name, [*Agent.model_fields, *SPELLINGS])
            advice = did_you_mean(near, f"Its settings are {', '.join(Agent.model_fields)}.")
            raise AgentError(f"An agent has no setting '{spelling}'." + advice)
        if fields.setdefault(name, value) != value:
            raise AgentError(f"The setting '{name}' is given twice, under two spellings.")
    return fields
