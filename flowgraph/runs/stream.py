"""A run's events as a stream gives them, and the channel that carries them to its reader."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from dataclasses import dataclass, field, fields
from typing import Any

from flowgraph.runs.result import RunResult
from flowgraph.runtime.events import Entry, EventType, Feed, Reader
from flowgraph.values.text import plain

_MOST_UNREAD = 1024


@dataclass(slots=True)
class Event:
    """`path` has a number for each enclosing item, round and turn. `kind` is the step's: `agent`, `each`, ..."""

    type: EventType
    step: str | None = None
    path: tuple[int, ...] = ()
    kind: str | None = None
    run_id: str = ""
    seq: int = 0  # counts a run's events from 1, on through its resumes
    time: float = 0.0  # Unix time
    number: int | None = None  # tells the step from all others in this call of the run
    text: str | None = None  # token; a handoff's message
    output: Any = None  # step_end, tool_call
    status: str | None = None  # step_end, run_end
    error: str | None = None  # step_end, tool_call, retry
    truncated: bool = False  # step_end: the output was cut at the agent's `max_tokens`
    tool: str | None = None  # tool_call
    arguments: Any = None  # tool_call
    target: str | None = None  # handoff
    result: RunResult | None = None  # run_end
    is_shown: bool = field(default=True, repr=False)  # step_start, step_end: agents see the step's output

    @classmethod
    def of(cls, entry: Entry, run_id: str, began: float) -> "Event":
        kind = entry["type"]
        event = cls(
            kind, entry.get("step"), tuple(entry.get("path", ())), entry.get("kind"), run_id, entry["seq"],
            began + entry["at"], entry.get("number"), entry.get("message" if kind == "handoff" else "text"),
        )  # fmt: skip
        if kind == "run_end":
            event.status, event.error = entry["status"], entry["error"]
        elif kind != "token":
            for name in _DETAILS.intersection(entry):
                setattr(event, name, entry[name])
        return event

    def to_dict(self) -> dict[str, Any]:
        """The event as JSON values, without the fields that its type does not have."""
        described = {name: getattr(self, name) for name in _PUBLIC}
        described["result"] = self.result and self.result.to_dict()
        kept = {name: value for name, value in described.items() if value is not None}
        if self.type == "step_end":
            kept["output"] = self.output
        else:
            del kept["truncated"]
        return dict(plain(kept))


_DETAILS = frozenset({"output", "status", "error", "truncated", "tool", "arguments", "target", "is_shown"})
_PUBLIC = [field.name for field in fields(Event) if field.repr]


class _Channel(Reader):
    """The reader is behind until it comes back for more, having read of all the work that has ended."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.events: list[Event] = []
        self.last: Event | None = None
        self.filled = asyncio.Event()
        self._came_back = asyncio.Event()
        self._work_unread = self._work_being_read = False

    def hear(self, entry: Entry, feed: Feed) -> None:
        if "seq" not in entry:
            return
        event = Event.of(entry, feed.run_id, feed.began)
        if event.type == "run_end":
            self.last = event
            return
        self._work_unread |= event.type in ("step_end", "tool_call", "retry")
        self.events.append(event)
        self.filled.set()

    def is_behind(self, *, starting: bool) -> bool:
        is_behind = len(self.events) >= _MOST_UNREAD or (starting and (self._work_unread or self._work_being_read))
        # A step that blocks this loop with a sync `run` reports from another, and waiting there would never end.
        return is_behind and asyncio.get_running_loop() is self._loop

    def has_read(self) -> Awaitable[Any]:
        return self._came_back.wait()

    async def take(self) -> list[Event]:
        self._work_being_read = False
        self._release_waiters()
        await self.filled.wait()
        self.filled.clear()
        self._work_being_read, self._work_unread = self._work_unread, False
        events, self.events = self.events, []
        if len(events) >= _MOST_UNREAD:
            self._release_waiters()
        return events

    def _release_waiters(self) -> None:
        self._came_back.set()
        self._came_back = asyncio.Event()


async def batches(start: Callable[[Reader], Coroutine[Any, Any, RunResult]]) -> AsyncGenerator[list[Event]]:
    """The events of a run, as many at a time as are ready, ending in `run_end`. Closing it cancels the run."""
    channel = _Channel()
    running = asyncio.create_task(start(channel))
    running.add_done_callback(lambda _: channel.filled.set())
    try:
        while channel.events or not running.done():
            yield await channel.take()
        result = running.result()
        assert channel.last
        channel.last.result = result
        yield [channel.last]
    except asyncio.CancelledError as cancellation:
        running.cancel(*cancellation.args[:1])  # its message may say that this is Ctrl-C
        await asyncio.wait([running])
        try:
            running.result()
        except BaseException as ending:
            for note in getattr(ending, "__notes__", ()):
                cancellation.add_note(note)
        raise
    finally:
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)
