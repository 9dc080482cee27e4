"""The step that runs another framework's agent, and what it needs from each framework."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

from flowgraph.agents.prompted import Prompted
from flowgraph.compiler.bounds import Bounds
from flowgraph.compiler.graph import Node
from flowgraph.integrations.frameworks.meter import Meter
from flowgraph.models import ModelError, Request, resolve_model
from flowgraph.runtime.executors import on_thread
from flowgraph.runtime.job import Job
from flowgraph.runtime.run import Run
from flowgraph.values.codec import Codec
from flowgraph.values.digests import digest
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

    @cached_property
    def _codec(self) -> Codec:
        return Codec(self.adapter.output_type)

    def bounds(self, node: Node) -> Bounds:
        return Bounds.between(0, math.inf)

    def prepare(self, run: Run) -> None:
        if run.max_cost is not None:
            raise ModelError("max_cost cannot be kept, as another framework's prices are unknown. Use max_calls.")

    async def run(self, job: Job) -> Any:
        journal, shared, prompt = job.run.journal, job.run.texts, self.prompt(job)
        text = prompt.text
        job.note("prompt", model="", system="", user=[shared.setdefault(part, part) for part in map(str, prompt.parts)])
        if job.run.dry:
            asked = Request([{"role": "user", "content": text}], agent=self.adapter.name, step=job.node.name)
            value = (await resolve_model(job.run.model).complete(asked, None)).text
        elif journal and (record := journal.begin_step(job, self.definition, text)):
            job.replayed = True
            value = self._codec.load(*record)
        else:
            adapter = await on_thread(self._anew) if self._anew else self.adapter
            with Meter(job) as meter:
                value = await adapter.answer(text if text.strip() else "(empty)", job, meter)
            if journal and job.key:
                kind, stored, value = self._codec.round_trip(value)
                journal.put(job.key, job.node.name, kind, stored)
        job.note("reply", text=to_text(value), tool_calls=[], finish_reason="stop")
        if job.run.streams and isinstance(value, str):
            await job.emit("token", text=value)
        return value
