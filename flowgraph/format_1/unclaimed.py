"""The old records that no work has claimed, and what can be told of them without their keys.

They are of three sorts that look alike: records of work that has been edited since, leftovers of edits that were made
under 0.1, and records from inside a function or a tool call, which a survey does not enter.
"""

import json
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from typing import Any

from flowgraph.agents.model_calls import ModelTurn
from flowgraph.agents.tool_calls import ToolUse
from flowgraph.durable.work import Work
from flowgraph.format_1.trace import Traced, logged
from flowgraph.store.rows import OldRecord


def sort_of(kind: str) -> str:
    """A record's or a work's kind, as far as the two formats agree."""
    return kind if kind in ("turn", "tool", "failure", "inside") else "value"


class Unclaimed:
    def __init__(self, records: Iterable[OldRecord], text_of: Callable[[str], str]) -> None:
        self._text_of = text_of
        self._all = list(records)
        self._left: dict[tuple[str, str], dict[bytes, OldRecord]] = {}
        for record in self._all:
            self._left.setdefault((record.step, sort_of(record.kind)), {})[record.key] = record

    def of(self, name: str, sort: str) -> dict[bytes, OldRecord]:
        return self._left.get((name, sort), {})

    def names(self, *sorts: str) -> set[str]:
        return {name for (name, sort), left in self._left.items() if left and sort in sorts}

    def keep_only(self, names: set[str]) -> None:
        self._left = {(name, sort): left for (name, sort), left in self._left.items() if name in names}

    def claim(self, record: OldRecord) -> None:
        """If the record was taken for an equal one, that one is claimed in its place."""
        left = self.of(record.step, sort_of(record.kind))
        if left and not left.pop(record.key, None) and (twin := self._saying(record.step, *self._gist(record))):
            del left[twin.key]

    def traced(self, work: Work[Any], step: Traced) -> OldRecord | None:
        """The record that holds what the trace says the work gave. Equal records can stand in for each other."""
        name = step["name"]
        if isinstance(work, ToolUse):
            calls = [c for c in logged(step, "tool_call") if (c["tool"], c["arguments"]) == (work.name, work.arguments)]
            return self._saying(name, "tool", calls[work.number - 1]["output"]) if work.number <= len(calls) else None
        if isinstance(work, ModelTurn):
            replies = (_reply(reply["text"], reply["tool_calls"]) for reply in logged(step, "reply"))
            accepted = [reply for reply in replies if (name, "turn", reply) in self._by_gist]
            return self._saying(name, "turn", accepted[work.number]) if work.number < len(accepted) else None
        if step["status"] != "completed":
            return None
        if work.kind == "memory":  # its step hands its input on, so the trace does not have what it stored
            return next(iter(left.values())) if len(left := self.of(name, "value")) == 1 else None
        output = step.get("output")
        # A trace has a set in sorted order, and a typed record in any.
        return self._saying(name, "value", _spelled(output)) or self._saying(name, "value", _in_any_order(output))

    def traced_failure(self, step: Traced) -> OldRecord | None:
        return self._saying(step["name"], "failure", step.get("error")) if step["status"] == "failed" else None

    def _saying(self, name: str, sort: str, gist: Hashable) -> OldRecord | None:
        alike, left = self._by_gist.get((name, sort, gist), []), self.of(name, sort)
        while alike and alike[-1].key not in left:
            alike.pop()
        return alike[-1] if alike else None

    @cached_property
    def _by_gist(self) -> dict[tuple[str, str, Hashable], list[OldRecord]]:
        by_gist: dict[tuple[str, str, Hashable], list[OldRecord]] = {}
        for record in self._all:
            by_gist.setdefault((record.step, *self._gist(record)), []).append(record)
            if record.kind == "typed":
                loosely = _in_any_order(json.loads(self._text_of(record.value)))
                by_gist.setdefault((record.step, "value", loosely), []).append(record)
        return by_gist

    def _gist(self, record: OldRecord) -> tuple[str, Hashable]:
        """Its sort, and the part of its value that a trace has too."""
        value, sort = json.loads(self._text_of(record.value)), sort_of(record.kind)
        if sort == "turn":
            message = value["message"]
            return sort, _reply(message.get("content"), (call["function"] for call in message.get("tool_calls") or ()))
        if sort == "value":
            return sort, _spelled(value)
        return sort, value["error"] if sort == "failure" else value[0] if sort == "tool" else None


def _spelled(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def _in_any_order(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((name, _in_any_order(field)) for name, field in value.items())
    return frozenset(Counter(map(_in_any_order, value)).items()) if isinstance(value, list) else (_spelled(value),)


def _reply(text: str | None, calls: Iterable[dict[str, Any]]) -> Hashable:
    return text or "", tuple((call["name"], call["arguments"]) for call in calls)
