"""A flow's events in the forms that `AgentRearrange` streams."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from flowgraph.agents.bare_answer import require_answer
from flowgraph.runs.stream import Event

_EVENT_NAMES = {"step_start": "agent_start", "token": "token", "retry": "retry", "step_end": "agent_end"}


@dataclass
class _Said:
    """Bare tokens cannot be taken back, so after a retry only what is new is sent."""

    tokens: list[str] = field(default_factory=list)
    sent_before: str = ""  # by an attempt that failed, for as long as this one repeats it
    repeated: int = 0

    def retry(self) -> None:
        self.sent_before = self.sent_before or "".join(self.tokens)
        self.tokens, self.repeated = [], 0

    def news_in(self, token: str) -> str:
        self.tokens.append(token)
        if not self.sent_before:
            return token
        if self.sent_before.startswith(token, self.repeated):
            self.repeated += len(token)
            return ""
        text, before, self.sent_before = "".join(self.tokens), self.sent_before, ""
        return text[len(before) :] if text.startswith(before) else "\n" + text


class StreamReader:
    def __init__(self, with_events: bool) -> None:
        self._with_events = with_events
        self._said: dict[int | None, _Said] = {}

    def read(self, event: Event) -> Iterator[Any]:
        job = event.number
        if event.result:
            require_answer(event.result)
        if event.type == "tool_call" and job in self._said:  # what follows is another reply
            self._said[job] = _Said()
        if event.type not in _EVENT_NAMES or not event.is_shown:
            return
        if self._with_events:
            details = {"token": {"token": event.text}, "step_end": {"output": event.output}}.get(event.type, {})
            yield {"type": _EVENT_NAMES[event.type], "agent": event.step, **details}
        elif event.type == "step_start":
            self._said[job] = _Said()
        elif event.type == "step_end":
            self._said.pop(job, None)
        elif event.type == "retry":
            self._said[job].retry()
        elif news := self._said[job].news_in(event.text or ""):
            yield event.step, news
