"""What a plan sets for its workers. It reaches each step inside one, so that a retry repeats no other step."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flowgraph.agents.agent import Agent


@dataclass(frozen=True)
class Terms:
    retries: int
    lender: Agent  # whose model, server and rate limit an agent takes if it names none

    @contextmanager
    def in_force(self) -> Iterator[None]:
        token = current_terms.set(self)
        try:
            yield
        finally:
            current_terms.reset(token)


current_terms: ContextVar[Terms | None] = ContextVar("flowgraph_terms", default=None)
