"""The ways in which a step or a run ends other than well."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from flowgraph.values.text import brief

Ending = Literal["completed", "failed", "cancelled", "paused", "stopped"]
"""How a step, a frame or a run ended. `paused` waits for a person, and `stopped` was refused or met a swarm's limit."""

Status = Ending | Literal["waiting", "queued", "running", "skipped"]
"""A step goes from `waiting` through `queued` and `running` to its ending. `skipped` is outside the run's targets."""


@dataclass(frozen=True, slots=True)
class Failure:
    """A step that failed for good. `item` is the item it ran for, and `error` the cause as text."""

    step: str
    item: Any
    error: str
    path: tuple[int, ...] = ()
    exception: BaseException | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        for_item = "" if self.item is None else f" for the item {brief(self.item)}"
        return f"Step '{self.step}' failed{for_item}: {self.error}"


class FailedInside(Exception):
    """Carries a step's failure out through the blocks around it."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(str(failure))
        self.failure = failure


class Interrupt(BaseException):
    """A step can go no further in this run: it is `paused`, `stopped` or `cancelled`.

    Like a cancellation it is no `Exception`, so that it passes through users' handlers on its way out.
    """

    def __init__(self, status: Ending) -> None:
        super().__init__(status)
        self.status = status
