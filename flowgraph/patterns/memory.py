"""`memory_system` as steps around a flow, so that a stored run recalls and remembers once."""

import json
from typing import Any

from flowgraph.compiler.graph import Step
from flowgraph.patterns.transcript import Row, as_text, calls_in, row_of
from flowgraph.runtime.executors import on_thread
from flowgraph.runtime.job import Job
from flowgraph.steps.ancestry import Section
from flowgraph.values.text import to_text

RECALL, REMEMBER = "(recall)", "(remember)"


class _MemoryStep(Step):
    """Hands its input on, so that the flow's own steps get and give what they would without it."""

    kind = "memory"
    shown = False

    def __init__(self, memory: Any) -> None:
        self._memory = memory

    @property
    def barrier(self) -> bool:
        return True

    async def _once(self, job: Job, method: Any, text: str) -> str:
        journal = job.run.journal
        if journal and (record := journal.begin_step(job, self.kind, text)):
            return str(json.loads(record[1]))
        found = await on_thread(method, text)
        answer = to_text(found) if found else ""
        if journal and job.key:
            journal.put(job.key, job.node.name, "json", json.dumps(answer))
        return answer


class Recall(_MemoryStep):
    async def run(self, job: Job) -> Any:
        job.detail = await self._once(job, self._memory.query, to_text(job.input))
        return job.input


class Remember(_MemoryStep):
    async def run(self, job: Job) -> Any:
        rows = [Row("User", job.frame.task), *map(row_of, calls_in(job.frame))]
        await self._once(job, self._memory.add, as_text(rows))
        return job.input


def recalled(job: Job) -> list[Section]:
    text = job.run.root.jobs[0].detail
    return [Section("memory", "memory", text)] if text else []
