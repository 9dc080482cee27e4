"""A swarms `Agent`. It keeps its conversation in itself, so each call works on a copy."""

import copy
import re
from enum import Enum
from types import MethodType
from typing import Any

from flowgraph.integrations.frameworks.base import Adapter, derives_from
from flowgraph.integrations.frameworks.meter import UNREPORTED, Meter
from flowgraph.runtime.executors import on_thread
from flowgraph.runtime.scheduler import Job
from flowgraph.runtime.usage import Usage

_COUNTS = ("input_tokens", "output_tokens", "cached_tokens", "reasoning_tokens")


class AgentAdapter(Adapter):
    def __init__(self, agent: Any) -> None:
        self._agent = agent
        self.name = agent.agent_name
        self.description = agent.agent_description or ""
        if not hasattr(agent, "usage"):  # those also return the task as their answer when the model fails
            raise ValueError("This version of swarms is too old. docs/other-frameworks.md says how to install 16.")
        if agent.persistent_memory:
            raise ValueError(
                f"The swarms agent '{self.name}' has persistent_memory, which would carry one run's conversation into "
                "the next. Turn it off, or call the agent from a function step."
            )

    @property
    def settings(self) -> Any:
        agent = self._agent
        prompt = re.sub(r"Time: Current date and time: .*", "", agent.system_prompt or "")  # swarms adds this line
        return [prompt, agent.model_name, agent.max_loops, agent.temperature]

    async def answer(self, text: str, job: Job, meter: Meter) -> Any:
        return await on_thread(self._answer, text, meter)

    def _answer(self, text: str, meter: Meter) -> Any:
        copies: dict[int, Any] = {}
        agent = _copy(self._agent, copies)
        agent.output_type = "final"  # the default is the whole transcript
        agent.autosave = False
        for twin in copies.values():  # itself, and those that it can hand off to
            if derives_from(twin, "swarms", "Agent"):
                _count_calls(twin, meter)
        return agent.run(text)


def _count_calls(agent: Any, meter: Meter) -> None:
    call_llm = agent.call_llm
    reported = 0

    def add_usage(counts: dict[str, int]) -> None:
        nonlocal reported
        reported += 1
        meter.end(Usage(1, cost=None, **{name: counts.get(name, 0) for name in _COUNTS}))

    def counted(*args: Any, **kwargs: Any) -> Any:
        meter.begin()
        before = reported
        try:
            return call_llm(*args, **kwargs)
        finally:
            if reported == before:
                meter.end(UNREPORTED)

    agent.call_llm, agent._add_usage = counted, add_usage
    if derives_from(agent.llm, "swarms"):
        agent.llm.usage_hook = add_usage


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    """A deep copy of swarms' own objects and of plain containers. Tools, clients and locks are shared."""
    if id(value) in copies:
        return copies[id(value)]
    if type(value) is list:
        items: list[Any] = copies.setdefault(id(value), [])
        items += (_copy(item, copies) for item in value)
    elif type(value) is dict:
        entries: dict[Any, Any] = copies.setdefault(id(value), {})
        entries.update((key, _copy(item, copies)) for key, item in list(value.items()))
    elif type(value) is set:
        return set(value)
    elif isinstance(value, MethodType) and derives_from(value.__self__, "swarms"):
        return MethodType(value.__func__, _copy(value.__self__, copies))
    elif derives_from(value, "swarms") and hasattr(value, "__dict__") and not isinstance(value, Enum):
        copies[id(value)] = twin = copy.copy(value)
        vars(twin).update({name: _copy(part, copies) for name, part in list(vars(value).items())})
    return copies.get(id(value), value)
