"""What happens in a run, as a sequence of plain data.

An entry is a dict with a `type` and `at`, the seconds since the call began. Streams, progress, spans, the store and
traces all read entries, and none of them sees the scheduler's own objects.

| type | has |
|---|---|
| `frame_start` | `frame`, `owner` (a step's number), `arm` (which of the owner's bodies it runs, if one as written), `path`, `steps` (see `Body.layout`), and where they apply `title`, `item`, `sources` and `previous` |
| `frame_end` | `frame`, `status` |
| `step_start` | `cause`, the step whose end let it start |
| `step_end`, `step_cut` | `status`, and where they apply `output`, `error`, `error_type`, `usage`, `truncated` and `replayed`. A step that was cancelled is cut |
| `prompt`, `reply`, `approval`, `usage`, and the rest of a stream's events | what the step noted |
| `run_start`, `run_end` | `flow` and `task`; `status`, `output` and `error` |

Steps are numbered through all nesting, and a frame has the number of its first step. A step's entries have `number`,
`frame`, `step`, `kind` and `path`. The types that a stream shows have `seq` too, which counts them from 1.
"""  # noqa: E501

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

Entry = dict[str, Any]
EventType = Literal["step_start", "token", "tool_call", "handoff", "retry", "step_end", "run_end"]

_IN_STREAMS = frozenset(get_args(EventType))


def with_path(name: str, path: Sequence[int]) -> str:
    """`find[3]`: a step and its item, round or turn."""
    return name + "".join(f"[{number}]" for number in path)


class Listener(ABC):
    @abstractmethod
    def hear(self, entry: Entry, feed: "Feed") -> None:
        """Called on the run's loop, in the task of the step that the entry is about. It must not change the entry."""


class Reader(Listener):
    """A listener that a person or a program reads as the run goes on. Models stream their tokens only for one."""

    @abstractmethod
    def is_behind(self, *, starting: bool) -> bool:
        """Whether a step should wait: before it starts new work, or else before it sends another token."""

    @abstractmethod
    def has_read(self) -> Awaitable[Any]:
        """Ends when the reader next comes back for more, counted from this call and not from the await."""


@dataclass(slots=True)
class Feed:
    """The entries of one run, and of the runs inside it, on their way to the listeners that were given for that run."""

    run_id: str
    began: float  # the Unix time at which `at` is zero
    listeners: Sequence[Listener]
    seq: int = 0

    def send(self, entry: Entry) -> None:
        if entry["type"] in _IN_STREAMS:
            entry["seq"] = self.seq = self.seq + 1
        for listener in self.listeners:
            listener.hear(entry, self)
