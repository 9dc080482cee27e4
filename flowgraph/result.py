"""A run's result, with the ways to see it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from flowgraph.blocks.handoff import Handoff
from flowgraph.render.drawable import DrawableRun
from flowgraph.runs.result import RunResult
from flowgraph.runtime.scheduler import Frame, Job


@dataclass(frozen=True, slots=True)
class Turn:
    node_id: str
    output: Any


def _swarm_turns(frame: Frame) -> Iterator[Job]:
    for job in frame.jobs:
        for inner in job.frames if not job.node.step.takes_slot else ():
            yield from inner.jobs if job.node.step.takes_turns else _swarm_turns(inner)


class Result(RunResult, DrawableRun):
    """What a run gave and did: `output`, `outputs`, `status`, `failures`, `pending`, `history`, `usage`, `graph`.

    `draw`, `view` and `rows` show what ran as a diagram, a page and a table.
    """

    @cached_property
    def node_history(self) -> list[Turn]:
        """The turns of the flow's swarms."""
        return [Turn(job.node.name, job.value) for job in _swarm_turns(self.frame)]

    @cached_property
    def handoffs(self) -> list[Handoff]:
        """The handoffs that the flow's swarms carried out."""
        return [
            Handoff(job.node.name, entry["target"], entry["message"], entry["context"])
            for job in _swarm_turns(self.frame)
            for entry in job.log
            if entry["type"] == "handoff"
        ]

    @property
    def _last_speaker(self) -> str | None:
        return self.node_history[-1].node_id if self.node_history else None

    def _repr_html_(self) -> str:
        from flowgraph.render.notebook import result_html

        return result_html(self, self)
