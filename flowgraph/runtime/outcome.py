"""The ways in which a step or a run ends other than well."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from flowgraph.runtime.values import brief

if TYPE_CHECKING:
    from flowgraph.runtime.result import RunResult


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


class StepError(Exception):
    """A failure whose text says it all, so that its type is left out of messages."""


class LimitError(StepError):
    """`max_calls`, `max_cost` or a limit on input was reached. No `skip` or `try` catches it."""

    def __init__(self, message: str, limit: str = "limit") -> None:
        super().__init__(message)
        self.limit = limit


class StoreError(StepError):
    """The store cannot be opened, read or written."""


class FailedInside(Exception):
    """Carries a step's failure out through the blocks around it."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(str(failure))
        self.failure = failure


class Interrupt(BaseException):
    """A step can go no further in this run: it is `paused`, `stopped` or `cancelled`.

    Like a cancellation it is no `Exception`, so that it passes through users' handlers on its way out.
    """

    def __init__(self, status: str) -> None:
        super().__init__(status)
        self.status = status


def describe(error: BaseException) -> str:
    if isinstance(error, StepError):
        return str(error)
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
