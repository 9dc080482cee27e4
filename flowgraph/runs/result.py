"""What a run gives back."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from flowgraph.common.errors import LimitError, describe
from flowgraph.compiler.scope import names_in
from flowgraph.runs.trace import Trace, graph_of, trace_of
from flowgraph.runtime.frame import Frame
from flowgraph.runtime.job import Job
from flowgraph.runtime.reading import Many, find_under, value_of
from flowgraph.values.text import brief, plain, to_text

if TYPE_CHECKING:
    import networkx as nx

    from flowgraph.runtime.run import Run


class RunError(RuntimeError):
    """A run did not finish. `result` holds all that it did, and `step` and `cause` say what ended it."""

    def __init__(self, message: str, result: RunResult, step: str | None = None, cause: BaseException | None = None):
        super().__init__(message)
        self.result = result
        self.step = step
        self.cause = self.__cause__ = cause

    def __reduce__(self) -> tuple[Any, ...]:
        # Sent to another process, it keeps its message and step. A result holds live objects, and stays behind.
        return RunError, (str(self), None, self.step)


class SetupError(RunError, ValueError):
    """A run was refused before any step started, as for a missing key."""


@dataclass(frozen=True, slots=True)
class Handoff:
    source: str
    target: str
    message: str
    context: Any = None


@dataclass(frozen=True, slots=True)
class Turn:
    node_id: str
    output: Any


class RunResult:
    """`status` is `completed`, `paused`, `stopped`, `failed` or `cancelled`. What is costly is built when asked for."""

    def __init__(self, run: Run, flow: str) -> None:
        root = self.frame = run.root
        self.flow = flow
        self.run_id = run.id
        self.usage = run.usage
        self.seconds = run.loop.time() - run.started
        self.failure = run.failure or (root.failure if root.status == "failed" else None)
        self.stop_reason = run.stop_reason
        if root.status == "completed" and not self.failure:
            self.status = "stopped" if run.stop_reason else "completed"
        else:
            cut = run.interruption or root.status == "running"
            stopped = "stopped" if run.stop_reason else root.status
            self.status = "failed" if self.failure else "cancelled" if cut else stopped
        if self.failure and isinstance(self.failure.exception, LimitError):
            self.stop_reason = self.failure.exception.limit
        self.output: Any = root.output if root.status == "completed" else None
        self.failures = sorted(run.caught, key=lambda failure: (failure.path, failure.step))
        self.failures += [self.failure] if self.failure else []
        self.pending = sorted(run.pending.values())

    @cached_property
    def outputs(self) -> dict[str, Any]:
        """Each name's value, as a reference from the flow's end would read it."""
        outputs = {}
        for job in self.frame.jobs:
            for name in names_in(job.node) if job.started is not None else ():
                found = find_under(job, name, {})
                if found is not None and not (isinstance(found, Many) and _none_ran(found)):
                    outputs[name] = value_of(found, {})
        return outputs

    @cached_property
    def history(self) -> list[dict[str, Any]]:
        """The conversation as JSON messages, to pass as `history` for its next turn."""
        messages = [*self.frame.run.history, {"role": "user", "content": to_text(self.frame.task)}]
        if self.frame.status == "completed":
            speaker = {"name": self.node_history[-1].node_id} if self.node_history else {}
            messages.append({"role": "assistant", "content": to_text(self.output), **speaker})
        return messages

    def _swarm_turns(self) -> Iterator[Job]:
        def turns(frame: Frame) -> Iterator[Job]:
            for job in frame.jobs:
                for inner in job.frames if not job.node.step.takes_slot else ():
                    yield from inner.jobs if job.node.step.kind == "swarm" else turns(inner)

        return turns(self.frame)

    @cached_property
    def node_history(self) -> list[Turn]:
        """The turns of the flow's swarms."""
        return [Turn(job.node.name, job.value) for job in self._swarm_turns()]

    @cached_property
    def handoffs(self) -> list[Handoff]:
        """The handoffs that the flow's swarms carried out."""
        return [
            Handoff(job.node.name, entry["target"], entry["message"], entry["context"])
            for job in self._swarm_turns()
            for entry in job.log
            if entry["type"] == "handoff"
        ]

    @cached_property
    def trace(self) -> Trace:
        """Every step with its prompt, reply, times and usage, as plain data."""
        facts = ("run_id", "status", "flow", "seconds", "output", "error")
        return trace_of(self.frame, **{name: getattr(self, name) for name in facts})

    @cached_property
    def graph(self) -> nx.DiGraph[str]:
        """The DAG that ran, with status, times and usage on each node."""
        return graph_of(self.trace)

    @property
    def truncated(self) -> list[str]:
        """The steps whose output was cut at their own `max_tokens`."""
        return [job.node.name for job in self.frame.walk() if job.truncated]

    @property
    def error(self) -> str | None:
        """Why the run failed or was cancelled."""
        if self.failure:
            return str(self.failure)
        interruption = self.frame.run.interruption
        return (
            f"The run was cancelled: {describe(interruption)}" if interruption and self.status == "cancelled" else None
        )

    def raise_for_status(self) -> None:
        """Raise `RunError` if the run failed or was cancelled, as `run` does and `map` does not."""
        if self.status in ("failed", "cancelled"):
            run, failure = self.frame.run, self.failure
            cause = failure.exception if failure else run.interruption
            error = RunError(self.error or "The run was cancelled.", self, failure.step if failure else None, cause)
            error.args = (f"{error}{run.how_to_resume}",)
            raise error

    def to_dict(self, *, outputs: bool = True) -> dict[str, Any]:
        """The result as JSON values."""
        failures = [{"step": f.step, "item": f.item, "error": f.error, "path": f.path} for f in self.failures]
        described: dict[str, Any] = plain(
            {
                "run_id": self.run_id,
                "status": self.status,
                "output": self.output,
                **({"outputs": self.outputs, "history": self.history} if outputs else {}),
                "truncated": self.truncated,
                "error": self.error,
                "stop_reason": self.stop_reason,
                "failures": failures,
                "pending": [request.to_dict() for request in self.pending],
                "usage": self.usage.to_dict(),
                "seconds": round(self.seconds, 3),
            }
        )
        return described

    def __str__(self) -> str:
        return "" if self.output is None else to_text(self.output)

    def __repr__(self) -> str:
        return f"<Result {self.status}: {brief(self.output) if self.error is None else self.error}>"


def _none_ran(many: Many) -> bool:
    """Whether a step inside an `each` has no place in `outputs`: no item reached it, though there were items."""
    frames = many.each.frames
    if many.each.status == "completed" and not any(frame.status == "completed" for frame in frames):
        return False
    return all(many.of(frame, {}) is None for frame in frames)
