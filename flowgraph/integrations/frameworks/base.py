"""The step that runs another framework's agent, and what it needs from each framework."""

import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import Any

from flowgraph.agents.prompt import Prompt, note_prompt, showable
from flowgraph.agents.prompted import Prompted
from flowgraph.compiler.bounds import Bounds
from flowgraph.compiler.graph import Node
from flowgraph.durable.work import Work, once
from flowgraph.integrations.frameworks.meter import Meter
from flowgraph.models import ModelError, Request, resolve_model
from flowgraph.runtime.executors import Pretender, on_thread
from flowgraph.runtime.run import Run
from flowgraph.runtime.scheduler import Job
from flowgraph.values.codec import decode, encode
from flowgraph.values.digests import Digests, digest
from flowgraph.values.text import to_text


def derives_from(thing: Any, package: str, name: str | None = None) -> bool:
    """Whether one of its classes is from `package`, and has that `name` if one is given."""
    return any(
        str(base.__module__).partition(".")[0] == package and name in (None, base.__name__)
        for base in type(thing).__mro__
    )


class Adapter(ABC):
    name: str
    description: str
    output_type: Any = Any  # restores a stored output

    @property
    @abstractmethod
    def settings(self) -> Any:
        """What a stored output depends on. It must be the same in another process."""

    @abstractmethod
    async def answer(self, text: str, job: Job, meter: Meter) -> Any:
        """The agent's answer. Nothing of the exchange may reach another call."""


class ForeignStep(Prompted):
    """It is stored as a whole, since its turns and tool calls happen out of sight."""

    def __init__(self, adapter: Adapter, anew: Callable[[], Adapter] | None = None) -> None:
        super().__init__()
        self.adapter = adapter
        self.description = adapter.description
        self._anew = anew

    @property
    def barrier(self) -> bool:
        return True  # its tools may have effects

    @cached_property
    def definition(self) -> str:
        return digest(self.adapter.name, self.adapter.settings).hex()

    def bounds(self, node: Node) -> Bounds:
        return Bounds.between(0, math.inf)

    def prepare(self, run: Run) -> None:
        if run.max_cost is not None:
            raise ModelError("max_cost cannot be kept, as another framework's prices are unknown. Use max_calls.")

    async def run(self, job: Job) -> Any:
        prompt = self.prompt(job)
        note_prompt(job, showable(job, prompt))
        value = await once(ForeignAnswer(job, self, prompt))
        job.note("reply", text=to_text(value), tool_calls=[], finish_reason="stop")
        if job.run.readers and isinstance(value, str):
            job.tell("token", text=value)
        return value

    async def answer(self, job: Job, text: str) -> Any:
        if isinstance(job.run.executor, Pretender):
            asked = Request([{"role": "user", "content": text}], agent=self.adapter.name, step=job.node.name)
            return (await resolve_model(job.run.options.model).complete(asked, None)).text
        adapter = await on_thread(self._anew) if self._anew else self.adapter
        with Meter(job) as meter:
            return await adapter.answer(text if text.strip() else "(empty)", job, meter)


class ForeignAnswer(Work[Any]):
    kind = "agent"
    effect = True  # its tools may have had effects

    def __init__(self, job: Job, step: ForeignStep, prompt: Prompt) -> None:
        super().__init__(job)
        self.step = step
        self._prompt = prompt

    def definition(self) -> str:
        return self.step.definition

    def given(self, digests: Digests) -> str:
        return digest([(name, digests.of(value)) for name, value in self._prompt.given]).hex()

    def perform(self) -> Awaitable[Any]:
        return self.step.answer(self.job, self._prompt.text)

    def encode(self, value: Any) -> str:
        return encode(value, self.step.adapter.output_type)

    def decode(self, text: str) -> Any:
        return decode(text, self.step.adapter.output_type)
