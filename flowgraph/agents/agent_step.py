"""An `Agent` as a step."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import filterfalse
from typing import Any

from flowgraph.agents.conversation import Brief, Conversation, images_of
from flowgraph.agents.output import Output
from flowgraph.agents.prompt import Prompt
from flowgraph.agents.prompted import Prompted
from flowgraph.agents.settings import AgentSettings
from flowgraph.agents.tools import Tool, ToolSource, as_tool, by_wire_name
from flowgraph.common.secrets import is_credential, secrets_in
from flowgraph.compiler.bounds import Bounds
from flowgraph.compiler.graph import Node, Schema
from flowgraph.models import Model, ModelError, resolve_model
from flowgraph.models.resolve import says_where_it_runs
from flowgraph.runtime.run import Run
from flowgraph.runtime.scheduler import Job
from flowgraph.values.digests import digest


class AgentStep(Prompted):
    def __init__(self, agent: AgentSettings) -> None:
        super().__init__(agent.prompt, agent.context)
        self.agent = agent
        self.system_prompt = agent.system_prompt
        self.description = agent.description
        self.output = None if agent.output in (None, str) else Output(agent.output)
        self.tools = by_wire_name(as_tool(thing) for thing in agent.tools if not isinstance(thing, ToolSource))
        self._sources = [thing for thing in agent.tools if isinstance(thing, ToolSource)]
        self._equipment: list[Tool | ToolSource] = [*self.tools.values(), *self._sources]

    @property
    def schema(self) -> Schema | None:
        return self.output.fields if self.output else {"type": "string"}

    @property
    def barrier(self) -> bool:
        return not all(tool.pure for tool in self._equipment)

    @property
    def weight(self) -> float:
        return self.agent.max_loops * (2.0 if self._equipment else 1.0)

    @property
    def definition(self) -> Any:
        agent = self.agent
        settings = agent.model_dump(
            include={"system_prompt", "prompt", "context", "temperature", "max_tokens", "options"}
        )
        tools = [(tool.name, tool.definition, tool.version) for tool in self.tools.values()]
        tools += [("", source.definition, "") for source in self._sources]
        return digest(settings, getattr(agent.model, "name", agent.model), agent.max_loops, self.schema, tools).hex()

    @property
    def constants(self) -> Any:
        return [tool.constants for tool in self.tools.values()]

    @property
    def tool_names(self) -> Iterable[str]:
        return [name for tool in self.tools.values() for name in tool.names()]

    def bounds(self, node: Node) -> Bounds:
        loops = self.agent.max_loops
        if any(tool.calls_models for tool in self.tools.values()):
            return Bounds.between(loops, math.inf)  # nothing limits how many calls one reply holds
        return Bounds.between(loops, loops * (self.agent.max_turns if self._equipment else 1))

    def sure_calls(self, node: Node) -> int:
        return not any(reference.fields for reference in node.references.values())  # a field may be missing

    @property
    def lacks_model(self) -> bool:
        """Whether nothing ties it to a model or a server, so that it may be given another's."""
        agent = self.agent
        return not (agent.model or agent.base_url or agent.api_key or any(map(is_credential, agent.options.items())))

    def model_in(self, run: Run) -> Model:
        agent, chosen = self.agent, run.options.model
        if chosen is None or chosen == agent.model:
            return resolve_model(agent.model, base_url=agent.base_url, api_key=agent.api_key)
        return resolve_model(chosen, **self.endpoint_for(chosen))

    def endpoint_for(self, other: str | Model) -> dict[str, Any]:
        """What carries over to another model. The agent's key was given for its own server, and goes to no other."""
        if self.agent.base_url and not says_where_it_runs(other):
            return {"base_url": self.agent.base_url, "api_key": self.agent.api_key}
        return {}

    def options_in(self, run: Run) -> Mapping[str, Any]:
        """Like the key, headers and other credentials in `options` do not follow a run's `model` elsewhere."""
        options, chosen = self.agent.options, run.options.model
        if not options or chosen is None or chosen == self.agent.model or self.endpoint_for(chosen):
            return options
        return dict(filterfalse(is_credential, options.items()))

    def prepare(self, run: Run) -> None:
        run.redaction.keys.update(secrets_in({"api_key": self.agent.api_key, **self.agent.options}))
        model = self.model_in(run)
        model.check()
        if run.max_cost is not None and not model.priced:
            raise ModelError(f"max_cost cannot be kept, because the price of {model.name} is unknown. Use max_calls.")
        images_of(run)
        for tool in self._equipment:
            tool.prepare(run)

    def converse(self, job: Job, prompt: Prompt, more_tools: Sequence[Tool] = ()) -> Conversation:
        tools = by_wire_name([*self.tools.values(), *more_tools]) if more_tools else self.tools
        brief = Brief(
            self.model_in(job.run), self.system(job), self.options_in(job.run), tools, self._sources, self.output
        )
        return Conversation(job, self.agent, brief, prompt)

    async def run(self, job: Job) -> Any:
        return await self.converse(job, self.prompt(job)).answer()
