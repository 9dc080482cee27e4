"""Requests that wait for a person, and their answers."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from flowgraph.runtime.outcome import Interrupt, StoreError
from flowgraph.runtime.places import place_of
from flowgraph.runtime.values import digest, plain
from flowgraph.runtime.view import ancestry

if TYPE_CHECKING:
    from flowgraph.runtime.job import Job
    from flowgraph.runtime.store import Store, StoredRun

NEEDS_STORE = "An approval waits for a person, so the run must be stored: pass store=True or store='runs.db'."


@dataclass(frozen=True, slots=True)
class Reject:
    """An answer that refuses a request, and says why."""

    reason: str = ""

    def __bool__(self) -> bool:
        return False


@dataclass(frozen=True, slots=True)
class Pending:
    """A request for approval. For a tool call, `step` is the agent, `tool` the tool and `input` its arguments."""

    id: str
    step: str
    input: Any
    tool: str | None = None
    path: tuple[int, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return {"id": self.id, "step": self.step, "input": plain(self.input), "tool": self.tool, "path": [*self.path]}


def ask(job: Job, value: Any, tool: str | None = None, call: str = "") -> Reject | None:
    """The refusal, or `None` for a yes. With no answer yet, the request is filed and the step pauses."""
    journal = job.run.journal
    if journal is None:
        raise StoreError(NEEDS_STORE)
    # The id covers all that came before, so an answer lapses when any of that changes.
    request_id = digest(place_of(job), value, call, _history(job)).hex()[:12]
    store = journal.store
    for (answer,) in store.execute("SELECT answer FROM approvals WHERE run = ? AND id = ?", journal.number, request_id):
        if answer is not None:
            verdict = store.loads(answer)
            return None if verdict["approved"] else Reject(verdict["reason"])
    request = Pending(request_id, job.node.name, value, tool, job.frame.path)
    insert = "INSERT OR REPLACE INTO approvals VALUES (?, ?, ?, 1, NULL)"
    store.execute(insert, journal.number, request_id, json.dumps(request.to_dict()))
    for run in job.run.sharing_journal():
        run.pending[request_id] = request
    raise Interrupt("paused")


def _history(job: Job) -> list[str]:
    digests = job.run.top.digests
    history = []
    for asker in filter(None, (job, *(run.parent for run in job.run.sharing_journal()[:-1]))):
        for section in ancestry(asker):
            # Each item of a fan-out has the whole list among its ancestors, so a value is hashed once.
            if id(section.value) not in digests:
                digests[id(section.value)] = (section.value, digest(section.value).hex())
            history += [section.name, digests[id(section.value)][1]]
    return history


def pending_in(store: Store, run: StoredRun) -> list[Pending]:
    rows = store.execute("SELECT request FROM approvals WHERE run = ? AND pending ORDER BY rowid", run.number)
    return [Pending(**request | {"path": tuple(request["path"])}) for request in (store.loads(r[0]) for r in rows)]


def record_answers(store: Store, run: StoredRun, answers: Mapping[str, Any]) -> None:
    """Store all the answers, or none if any is wrong."""
    pending = pending_in(store, run)
    by_id = {request.id: request for request in pending}
    verdicts: dict[str, str] = {}
    for key, answer in answers.items():
        if not isinstance(answer, bool | Reject):
            raise ValueError(f"The answer for '{key}' must be True, False or Reject(reason), not {answer!r}.")
        matches = [by_id[key]] if key in by_id else [r for r in pending if key in (r.step, r.tool)]
        if len(matches) != 1:
            listed = ", ".join(f"{r.id} ({r.tool or r.step})" for r in (matches or pending)[:20]) or "none"
            trouble = "names several requests, so answer by id" if matches else "is not waiting for approval. Pending"
            raise ValueError(f"'{key}' {trouble}: {listed}.")
        verdict = json.dumps({"approved": bool(answer), "reason": answer.reason if isinstance(answer, Reject) else ""})
        if verdicts.setdefault(matches[0].id, verdict) != verdict:
            raise ValueError(f"The request {matches[0].id} has two answers that differ.")
    with store.transaction():
        for request_id, verdict in verdicts.items():
            update = "UPDATE approvals SET answer = ?, pending = 0 WHERE run = ? AND id = ?"
            store.execute(update, verdict, run.number, request_id)
