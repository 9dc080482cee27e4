"""A Pydantic AI agent. It keeps no conversation, so calls can share it."""

from typing import Any, get_origin

from flowgraph.integrations.frameworks.base import Adapter
from flowgraph.integrations.frameworks.meter import Meter
from flowgraph.runtime.scheduler import Job
from flowgraph.runtime.usage import Usage


class AgentAdapter(Adapter):
    def __init__(self, agent: Any) -> None:
        self._agent = agent
        self.name = agent.name or "agent"
        self.description = agent.description or ""
        # Markers such as `NativeOutput` hold the type.
        given = getattr(agent.output_type, "outputs", None) or getattr(agent.output_type, "output", agent.output_type)
        if isinstance(given, type) or get_origin(given):
            self.output_type = given

    @property
    def settings(self) -> Any:
        agent = self._agent
        prompts = [*getattr(agent, "_system_prompts", ()), *getattr(agent, "_instructions", ())]
        texts = [getattr(prompt, "instruction", prompt) for prompt in prompts]
        model = getattr(agent.model, "model_name", agent.model)
        return [[text for text in texts if isinstance(text, str)], model, repr(self.output_type)]

    async def answer(self, text: str, job: Job, meter: Meter) -> Any:
        agent = self._agent
        async with agent.iter(text, deps=job.run.options.deps, infer_name=False) as run:
            node = run.next_node
            while not agent.is_end_node(node):
                if agent.is_model_request_node(node):
                    meter.begin()
                elif agent.is_call_tools_node(node):
                    meter.end(_usage(node.model_response.usage))
                node = await run.next(node)
        return run.result.output


def _usage(used: Any) -> Usage:
    cost = None if used.cost is None else float(used.cost)
    return Usage(1, used.input_tokens, used.output_tokens, used.cache_read_tokens, used.output_reasoning_tokens, cost)
