"""What a provider does wrong, as replies for a script."""

import asyncio
import math
from dataclasses import dataclass, field
from typing import Any

from flowgraph.models import ModelError
from flowgraph.models.failures import http_error


@dataclass(frozen=True)
class Fault:
    """Made by the functions below. After `seconds` it raises, unless it has `text` to send."""

    made_by: str
    text: str | None = None
    finish_reason: str | None = "stop"
    extras: dict[str, Any] = field(default_factory=dict)
    status: int | None = None
    retry_after: float | None = None
    seconds: float = 0.0

    async def strike(self) -> str:
        if self.seconds:
            await (asyncio.Event().wait() if self.seconds == math.inf else asyncio.sleep(self.seconds))
        if self.status:
            headers = {} if self.retry_after is None else {"retry-after": str(self.retry_after)}
            raise http_error(self.status, "a scripted fault", headers)
        if self.text is None:
            raise ModelError("the connection was lost", retryable=True)
        return self.text

    def __repr__(self) -> str:
        return self.made_by


def http_status(status: int, retry_after: float | None = None) -> Fault:
    """An HTTP error, which is retried or not as a real one of that status is."""
    if not 400 <= status < 600:
        raise ValueError(f"An HTTP error has a status from 400 to 599, not {status}.")
    wait = "" if retry_after is None else f", retry_after={retry_after}"
    return Fault(f"http_status({status}{wait})", status=status, retry_after=retry_after)


def hang(seconds: float = math.inf) -> Fault:
    """Silence, and after `seconds` a lost connection."""
    return Fault(f"hang({seconds:g})", seconds=seconds)


def dropped() -> Fault:
    """A connection that is lost at once."""
    return Fault("dropped()")


def cut(text: str = "The first half of") -> Fault:
    """A stream that breaks off after `text`."""
    return Fault(f"cut({text!r})", text, finish_reason=None)


def broken_json() -> Fault:
    """A whole reply that is not JSON. An agent with no output schema takes it as text."""
    return Fault("broken_json()", '{"answer": [not JSON')


def empty() -> Fault:
    """A reply with no text."""
    return Fault("empty()", "")


def refusal(text: str = "I cannot help with that.") -> Fault:
    """The model declines, which is not retried."""
    return Fault("refusal()", "", extras={"refusal": text})
