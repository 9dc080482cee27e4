"""What a run reports as it goes, and the bounded channel that carries it to a reader."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flowgraph.runs.result import RunResult
    from flowgraph.runtime.job import Job

_BUFFERED_EVENTS = 1024


@dataclass(slots=True)
class Event:
    """`path` has a number for each enclosing item, round and turn. `kind` is the step's: `agent`, `each`, ..."""

    type: str  # step_start, token, tool_call, handoff, retry, step_end or run_end
    step: str | None = None
    path: tuple[int, ...] = ()
    kind: str | None = None
    text: str | None = None  # token; a handoff's message
    output: Any = None  # step_end, tool_call
    status: str | None = None  # step_end
    error: str | None = None  # step_end, tool_call, retry
    truncated: bool = False  # step_end: the output was cut at the agent's `max_tokens`
    tool: str | None = None  # tool_call
    arguments: Any = None  # tool_call
    target: str | None = None  # handoff
    result: RunResult | None = None  # run_end
    job: Job | None = field(default=None, repr=False, compare=False)


Listener = Callable[[Event], Awaitable[None]]
"""Models are asked to stream only if a listener has `wants_tokens = True`."""


class _Channel:
    """Steps wait here when the reader falls behind, which bounds memory."""

    wants_tokens = True

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.events: list[Event] = []
        self.filled = asyncio.Event()
        self.drained = asyncio.Event()

    async def __call__(self, event: Event) -> None:
        # A step that blocks this loop with a sync `run` reports from another, and waiting there would never end.
        while len(self.events) >= _BUFFERED_EVENTS and asyncio.get_running_loop() is self.loop:
            self.drained.clear()
            with event.job.off_the_clock() if event.job else nullcontext():
                await self.drained.wait()
        self.events.append(event)
        self.filled.set()

    async def take(self) -> list[Event]:
        await self.filled.wait()
        self.filled.clear()
        self.drained.set()
        events, self.events = self.events, []
        return events


async def batches(start: Callable[[Listener], Coroutine[Any, Any, RunResult]]) -> AsyncGenerator[list[Event]]:
    """The events of a run, as many at a time as are ready, ending in `run_end`. Closing it cancels the run."""
    channel = _Channel()
    running = asyncio.create_task(start(channel))
    running.add_done_callback(lambda _: channel.filled.set())
    try:
        while channel.events or not running.done():
            yield await channel.take()
        yield [Event("run_end", result=running.result())]
    finally:
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)
