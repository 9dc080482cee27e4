"""What a run gives back."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

from flowgraph.common.errors import LimitError, describe
from flowgraph.compiler.scope import names_in
from flowgraph.durable.journal import Journal
from flowgraph.durable.refusals import EditError
from flowgraph.durable.requests import Pending, Requests
from flowgraph.durable.work import keeper_of
from flowgraph.runs.trace import Trace, entries_of, graph_of, trace_of
from flowgraph.runtime.events import Entry
from flowgraph.runtime.reading import Many, find_under, value_of
from flowgraph.runtime.run import Run
from flowgraph.runtime.scheduler import Frame
from flowgraph.values.text import brief, plain, to_text

if TYPE_CHECKING:
    import networkx as nx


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


class RunResult:
    """`status` is `completed`, `paused`, `stopped`, `failed` or `cancelled`. What is costly is built when asked for."""

    def __init__(self, root: Frame, resume_as: str = "resume") -> None:
        self.frame = root
        run = root.run
        self.flow = run.flow
        self._resume_as = resume_as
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
        self.failures = sorted(run.caught_failures, key=lambda failure: (failure.path, failure.step))
        self.failures += [self.failure] if self.failure else []
        requests, journal = run.find(Requests), keeper_of(run)
        self.pending: list[Pending] = requests.of(run) if requests else []
        own = journal if isinstance(journal, Journal) and journal.run is run else None
        self.kept: list[str] = sorted(own.kept.names) if own else []
        self.to_redo = own.kept.to_redo() if own else []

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
        messages = [*(self.frame.run.options.history or ()), {"role": "user", "content": to_text(self.frame.task)}]
        if self.frame.status == "completed":
            speaker = {"name": self._last_speaker} if self._last_speaker else {}
            messages.append({"role": "assistant", "content": to_text(self.output), **speaker})
        return messages

    @property
    def _last_speaker(self) -> str | None:
        """Who gave the output, where the next turn should go on with them."""
        return None

    @cached_property
    def trace(self) -> Trace:
        """Every step with its prompt, reply, times and usage, as plain data."""
        opening = {"type": "run_start", "flow": self.flow, "task": self.frame.task}
        return trace_of(self.run_id, [opening, *entries_of(self.frame), self.closing()])

    def closing(self) -> Entry:
        """The run's entry `run_end`."""
        cause = self.failure.exception if self.failure else self.frame.run.interruption
        return {
            "type": "run_end", "at": self.frame.run.clock(), "status": self.status, "seconds": self.seconds,
            "output": self.output, "error": self.error, "error_type": cause and type(cause).__name__,
            "usage": self.usage.to_dict(),
        }  # fmt: skip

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
            error.args = (f"{error}{self.hint()}",)
            raise error

    def hint(self, **options: Any) -> str:
        """A line that says how to carry the run on, if it is stored."""
        run = self.frame.run
        if self.failure and isinstance(self.failure.exception, EditError):
            return ""  # it lists the ways on, and a plain resume is not one of them
        return f"\n{how_to_resume(run, self._resume_as, **options)}" if run.options.store and keeper_of(run) else ""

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
                "kept": self.kept,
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


def how_to_resume(run: Run, resume_as: str, run_id: str | None = None, instead: str | None = None, **more: Any) -> str:
    """`instead` words a way to carry on other than `resume`."""
    options, name = run.options, run_id or run.id
    store = "True" if options.store is True else repr(str(options.store))
    more |= {"redo": list(options.redo)} if options.redo else {}  # it holds for one call
    store += "".join(f", {option}={value!r}" for option, value in more.items())
    how = f"{instead} run_id={name!r}, store={store}" if instead else f"{resume_as}({name!r}, store={store})"
    # An object is never stored.
    again = [*["model"] * (not isinstance(options.model, str | None)), *["deps"] * (options.deps is not None)]
    also = f"\nGive it {' and '.join(again)} again." if again and not instead else ""
    return f"The work so far is stored. To carry on: {how}{also}"


def _none_ran(many: Many) -> bool:
    """Whether a step inside an `each` has no place in `outputs`: no item reached it, though there were items."""
    frames = many.each.frames
    if many.each.status == "completed" and not any(frame.status == "completed" for frame in frames):
        return False
    return all(many.of(frame, {}) is None for frame in frames)
