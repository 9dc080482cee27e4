"""`Swarm`: agents that hand a task to one another."""

import math
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping
from typing import Any

from flowgraph.flow import Flow
from flowgraph.patterns.base import Pattern
from flowgraph.result import Result
from flowgraph.runs.stream import Event
from flowgraph.steps.table import by_name
from flowgraph.syntax import ast
from flowgraph.syntax.names import canonical, is_plain


class Swarm(Pattern):
    """At a limit, a run has the status `stopped`, a `stop_reason`, and what was found. As a step, that is a failure."""

    def __init__(
        self,
        agents: Iterable[Any] | Mapping[str, Any],
        entry_point: Any = None,
        max_handoffs: int = 20,
        max_iterations: int | None = None,
        execution_timeout: float | None = 900.0,
        node_timeout: float | None = 300.0,
        repetitive_handoff_detection_window: int = 0,
        repetitive_handoff_min_unique_agents: int = 0,
        name: str = "Swarm",
        description: str = "",
    ) -> None:
        self.agents = by_name(agents)
        self.name = name
        self.description = description
        if entry_point is not None and not isinstance(entry_point, str):
            entry_point = next((name for name, agent in self.agents.items() if agent is entry_point), None)
            if entry_point is None:
                raise ValueError("entry_point must be one of the swarm's agents, or the name of one.")
        given = {
            "max_handoffs": (max_handoffs, 20),
            "max_iterations": (max_iterations, None),
            "execution_timeout": (execution_timeout, 900.0),
            "node_timeout": (node_timeout, 300.0),
            "repetitive_handoff_detection_window": (repetitive_handoff_detection_window, 0),
            "repetitive_handoff_min_unique_agents": (repetitive_handoff_min_unique_agents, 0),
        }
        changed = {name: value for name, (value, default) in given.items() if value != default}
        changed |= {name: None for name in changed if name.endswith("timeout") and changed[name] == math.inf}
        options = {name: ast.Word(str(value)) for name, value in changed.items()}
        if entry_point is not None:
            options["entry_point"] = ast.Word(canonical(entry_point), quoted=True)
        self._as_step = self._flow(options)
        self._alone = self._flow(options | {"on_limit": ast.Word("stop")})

    def _flow(self, options: dict[str, ast.Word]) -> Flow:
        members = tuple(ast.Word(name, not is_plain(name)) for name in self.agents)
        block = ast.Block("swarm", members, tuple(ast.Option(name, value) for name, value in options.items()))
        return Flow(ast.Body((block,)), self.agents, name=self.name, description=self.description)

    def to_flow(self) -> Flow:
        return self._as_step

    def run(self, task: Any, **options: Any) -> Result:
        """Takes a flow's run options."""
        return self._alone.run(task, **options)

    __call__ = run

    async def arun(self, task: Any, **options: Any) -> Result:
        return await self._alone.arun(task, **options)

    def stream(self, task: Any, **options: Any) -> Generator[Event]:
        return self._alone.stream(task, **options)

    def astream(self, task: Any, **options: Any) -> AsyncGenerator[Event]:
        return self._alone.astream(task, **options)

    def resume(self, run_id: str, *args: Any, **options: Any) -> Result:
        """As `Flow.resume`."""
        return self._alone.resume(run_id, *args, **options)

    async def aresume(self, run_id: str, *args: Any, **options: Any) -> Result:
        return await self._alone.aresume(run_id, *args, **options)
