"""`memory_system` as steps around a flow, so that a stored run recalls and remembers once."""

from collections.abc import Callable
from typing import Any

from flowgraph.durable.work import Work, once
from flowgraph.patterns.transcript import Row, as_text, calls_in, row_of
from flowgraph.runtime.executors import left_behind, on_thread
from flowgraph.runtime.scheduler import Job, Runnable
from flowgraph.steps.ancestry import Section
from flowgraph.values.digests import Digests
from flowgraph.values.shown import shown_text
from flowgraph.values.text import to_text

RECALL, REMEMBER = "(recall)", "(remember)"


class _MemoryStep(Runnable):
    """Hands its input on, so that the flow's own steps get and give what they would without it."""

    kind = "memory"
    shown = False

    def __init__(self, memory: Any) -> None:
        self._memory = memory

    @property
    def barrier(self) -> bool:
        return True


class MemoryCall(Work[str]):
    kind = "memory"

    def __init__(self, job: Job, method: Callable[[str], Any], text: str, *, effect: bool) -> None:
        super().__init__(job)
        self.text, self.effect = text, effect
        self._method = method

    def definition(self) -> str:
        return ""

    def given(self, digests: Digests) -> str:
        return digests.of(self.text)

    async def perform(self) -> str:
        left_behind.set(self.on_left_behind)
        return self.from_function(await on_thread(self._method, self.text))

    def from_function(self, returned: Any) -> str:
        return shown_text(returned, "What the memory gave") if returned and not self.effect else ""


class _Recalled(str):
    """Attached to the job that recalled it."""


class Recall(_MemoryStep):
    async def run(self, job: Job) -> Any:
        job.attach(_Recalled(await once(MemoryCall(job, self._memory.query, to_text(job.input), effect=False))))
        return job.input


class Remember(_MemoryStep):
    async def run(self, job: Job) -> Any:
        rows = [Row("User", job.frame.task), *map(row_of, calls_in(job.frame))]
        await once(MemoryCall(job, self._memory.add, as_text(rows), effect=True))
        return job.input


def recalled(job: Job) -> list[Section]:
    frame = job.frame
    while frame.outer:
        frame = frame.outer
    text = frame.jobs[0].find(_Recalled)
    return [Section("memory", "memory", str(text))] if text else []
