"""A step that waits for a person."""

from dataclasses import dataclass
from typing import Any, Literal

from flowgraph.common.errors import StoreError
from flowgraph.compiler.graph import Schema
from flowgraph.compiler.scope import Scope
from flowgraph.durable.requests import NEEDS_STORE, ask
from flowgraph.durable.work import keeper_of
from flowgraph.runtime.outcome import Interrupt
from flowgraph.runtime.reading import read
from flowgraph.runtime.run import Run
from flowgraph.runtime.scheduler import Job, Runnable
from flowgraph.steps.ancestry import ancestry
from flowgraph.syntax.names import canonical

_VERDICT = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}, "value": {}},
}


def require_store(run: Run) -> None:
    if not (keeper_of(run) or run.options.store):
        raise StoreError(NEEDS_STORE)


def came_before(job: Job) -> list[tuple[str, Any]]:
    """By name, all that came before a step in its stored run, through the flows and functions that it runs inside."""
    before: list[tuple[str, Any]] = []
    asker: Job | None = job
    while asker and keeper_of(asker.run) is keeper_of(job.run):
        before += [(section.name, section.value) for section in ancestry(asker)]
        first_frame = asker.frame
        while first_frame.outer:
            first_frame = first_frame.outer
        asker = first_frame.owner
    return before


@dataclass(frozen=True, eq=False)
class Approval(Runnable):
    """Passes its input on once a person agrees. A refusal stops the run, and nothing that follows the step starts.

    With `on_reject="continue"` its output is `{approved, reason, value}` for either answer. `of` is a reference to
    show and pass on in place of its input.
    """

    name: str
    on_reject: Literal["stop", "continue"] = "stop"
    of: str | None = None

    kind = "approval"
    takes_slot = False

    def __post_init__(self) -> None:
        if self.on_reject not in ("stop", "continue"):
            raise ValueError(f"on_reject must be 'stop' or 'continue', not {self.on_reject!r}.")
        object.__setattr__(self, "shown", self.on_reject == "continue")
        object.__setattr__(self, "hands_on", self.on_reject == "stop" and self.of is None)

    @property
    def schema(self) -> Schema | None:
        return _VERDICT if self.on_reject == "continue" else None

    @property
    def barrier(self) -> bool:
        return True

    def bind(self, scope: Scope) -> None:
        if self.of is None:
            scope.read_input()
        else:
            scope.resolve(canonical(self.of), f"The approval '{scope.node.name}'")

    def prepare(self, run: Run) -> None:
        require_store(run)

    async def run(self, job: Job) -> Any:
        value = job.input if self.of is None else read(job.node.references[canonical(self.of)], job.frame)
        refusal = await ask(job, value, came_before(job))
        reason = "" if refusal is None else refusal.reason
        job.note("approval", approved=refusal is None, reason=reason)
        if self.on_reject == "continue":
            return {"approved": refusal is None, "reason": reason, "value": value}
        if refusal is None:
            return value
        for run in job.run.outward():
            if keeper_of(run) is keeper_of(job.run):
                run.stop_reason = "rejected"
        raise Interrupt("stopped")
