"""Builds the flow that an `AgentRearrange` runs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from flowgraph.agents.prompt import Worded
from flowgraph.agents.prompted import Prompted
from flowgraph.compiler.graph import Step
from flowgraph.flow import Flow
from flowgraph.patterns.memory import RECALL, REMEMBER, Recall, Remember, recalled
from flowgraph.patterns.team import awareness, structure
from flowgraph.runtime.reading import One
from flowgraph.runtime.scheduler import Job
from flowgraph.steps.ancestry import Section
from flowgraph.steps.table import step_table
from flowgraph.syntax import ast, parse
from flowgraph.syntax.names import canonical


@dataclass(frozen=True)
class Arrangement:
    """All that the compiled flow depends on. An edit makes a new one, so a run in flight keeps its own."""

    text: str
    agents: tuple[tuple[str, Any], ...]
    max_loops: int
    team_awareness: bool
    memory: Any
    name: str
    description: str

    @cached_property
    def written(self) -> Flow:
        return Flow(self.text, dict(self.agents), name=self.name, description=self.description)

    @cached_property
    def flow(self) -> Flow:
        plain = self.max_loops == 1 and not self.team_awareness and self.memory is None
        return self.written if plain else self.build({})

    def build(self, custom_tasks: Mapping[str, Any]) -> Flow:
        layout = structure(self.written.body)
        steps: dict[str, Step] = {
            name: step.varied(notes=partial(self._notes, layout)) if isinstance(step, Prompted) else step
            for name, step in step_table(dict(self.agents)).items()
        }
        used = {node.step_name or node.name for node in self.written.body.walk()}
        for name, task in custom_tasks.items():
            step = steps.get(canonical(name))
            if canonical(name) not in used or not isinstance(step, Prompted):
                raise ValueError(f"custom_tasks names '{name}', which is not an agent in the flow.")
            steps[canonical(name)] = step.varied(task=One(task))
        tree = parse(self.text)
        if self.max_loops > 1 or self.memory is not None:
            rounds = ast.Block("loop", options=(ast.Option("max", ast.Word(str(self.max_loops))),), body=tree)
            tree = ast.Body((rounds,))
        if self.memory is not None:
            steps |= {RECALL: Recall(self.memory), REMEMBER: Remember(self.memory)}
            tree = ast.Body((ast.Chain((ast.Name(RECALL), rounds, ast.Name(REMEMBER))),))
        return Flow(tree, steps, name=self.name, description=self.description)

    def _notes(self, layout: str, job: Job) -> list[Section]:
        about = Worded(self.text, lambda: f"{awareness(job.node)}\n\n{layout}".strip())
        team = [Section("team", "team", about)] if self.team_awareness else []
        return team + (recalled(job) if self.memory is not None else [])
