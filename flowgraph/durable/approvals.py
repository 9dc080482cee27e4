"""Requests that wait for a person, and their answers."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from flowgraph.common.errors import StoreError
from flowgraph.durable.places import place_of, with_path
from flowgraph.runtime.outcome import Interrupt
from flowgraph.steps.ancestry import ancestry
from flowgraph.store.texts import Texts, sealed
from flowgraph.syntax.names import canonical
from flowgraph.values.digests import digest
from flowgraph.values.text import plain

if TYPE_CHECKING:
    from flowgraph.durable.journal import Journal
    from flowgraph.runtime.job import Job
    from flowgraph.store.store import Store, StoredRun

_MOST_LISTED = 20
NEEDS_STORE = "An approval waits for a person, so the run must be stored: pass store=True or store='runs.db'."


@dataclass(frozen=True, slots=True)
class Reject:
    """An answer that refuses a request, and says why."""

    reason: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.reason, str):
            raise TypeError(f"The reason for a refusal is text, not {type(self.reason).__name__}.")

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
    item: Any = None

    def __lt__(self, other: Pending) -> bool:
        """By place, whichever was reached first."""
        return (self.path, self.step) < (other.path, other.step)

    def to_dict(self) -> dict[str, Any]:
        return {name: plain(getattr(self, name)) for name in ("id", "step", "input", "tool", "path", "item")}


def ask(job: Job, value: Any, tool: str | None = None, call: str = "") -> Reject | None:
    """The refusal, or `None` for a yes. With no answer yet, the request is filed and the step pauses."""
    journal = job.run.journal
    if journal is None:
        raise StoreError(NEEDS_STORE)
    # The id covers all that came before, so an answer lapses when any of that changes.
    request_id = digest(place_of(job), journal.digests.of(value), call, _history(job, journal)).hex()[:12]
    store = journal.store
    for (answer,) in store.execute("SELECT answer FROM approvals WHERE run = ? AND id = ?", journal.number, request_id):
        if answer is not None:
            verdict = json.loads(store.unsealed(answer))
            return None if verdict["approved"] else Reject(verdict["reason"])
    request = Pending(request_id, job.node.name, value, tool, job.frame.path, job.item)
    insert = "INSERT OR REPLACE INTO approvals VALUES (?, ?, ?, 1, NULL)"
    store.execute(insert, journal.number, request_id, sealed(journal.texts.pack_fields(request.to_dict())))
    for run in job.run.sharing_journal():
        run.pending[request_id] = request
    raise Interrupt("paused")


def _history(job: Job, journal: Journal) -> list[str]:
    askers = filter(None, (job, *(run.parent for run in job.run.sharing_journal()[:-1])))
    sections = (section for asker in askers for section in ancestry(asker))
    return [part for section in sections for part in (section.name, journal.digests.of(section.value))]


def pending_in(store: Store, run: StoredRun) -> list[Pending]:
    return sorted(request for request, _ in _requests(store, run, "pending"))


def _requests(store: Store, run: StoredRun, where: str) -> list[tuple[Pending, str | None]]:
    texts = Texts(store, run.number)
    rows = store.execute(f"SELECT request, answer FROM approvals WHERE run = ? AND {where} ORDER BY rowid", run.number)
    requests = [(texts.loads(store.unsealed(packed)), answer and store.unsealed(answer)) for packed, answer in rows]
    return [(Pending(**request | {"path": tuple(request["path"])}), answer) for request, answer in requests]


def record_answers(store: Store, run: StoredRun, answers: Mapping[str, Any]) -> None:
    """Store all the answers, or none if any is wrong."""
    if not isinstance(answers, Mapping):
        raise TypeError(f"answers maps an id or a name to True, False or Reject. It is no {type(answers).__name__}.")
    # A call that stored its answers and was then cut short can be made again as it was.
    given = _requests(store, run, "answer IS NOT NULL") if run.status in ("running", "failed", "cancelled") else []
    index = RequestIndex([(run.id, request) for request in pending_in(store, run)])
    repeats = {(name, verdict) for request, verdict in given for name in _names(request)}
    verdicts: dict[str, str] = {}
    for key, answer in answers.items():
        if not isinstance(answer, bool | Reject):
            raise ValueError(f"The answer for '{key}' must be True, False or Reject(reason), not {answer!r}.")
        verdict = json.dumps({"approved": bool(answer), "reason": answer.reason if isinstance(answer, Reject) else ""})
        name = canonical(str(key))
        if name not in index.by_name and (name, verdict) in repeats:
            continue
        _, request = index.only(name)
        if verdicts.setdefault(request.id, verdict) != verdict:
            raise ValueError(f"The request {request.id} has two answers that differ.")
    with store.transaction():
        for request_id, verdict in verdicts.items():
            update = "UPDATE approvals SET answer = ?, pending = 0 WHERE run = ? AND id = ?"
            store.execute(update, sealed(verdict), run.number, request_id)


class RequestIndex:
    """Pending requests, each with its run's id, under every name that an answer may use."""

    def __init__(self, waiting: Sequence[tuple[str, Pending]]) -> None:
        self._waiting = waiting
        self.by_name: dict[str, list[tuple[str, Pending]]] = {}
        for run_id, request in waiting:
            for name in _names(request):
                self.by_name.setdefault(name, []).append((run_id, request))

    def only(self, key: str) -> tuple[str, Pending]:
        matches = self.by_name.get(canonical(key), [])
        if len(matches) == 1:
            return matches[0]
        if matches and matches[0][1].id == key:  # equal tasks of a batch make equal requests
            runs = ", ".join(run_id for run_id, _ in matches[:_MOST_LISTED])
            raise ValueError(f"Several tasks have the request {key}. Resume one: {runs}.")
        some = [request for _, request in (matches or self._waiting)[:_MOST_LISTED]]
        listed = ", ".join(f"{r.id} ({with_path(r.tool or r.step, r.path)})" for r in some) or "none"
        trouble = "names several requests, so answer by id" if matches else "is not waiting for approval. Pending"
        raise ValueError(f"'{key}' {trouble}: {listed}.")


def _names(request: Pending) -> set[str]:
    names = [request.step, canonical(request.tool or request.step)]
    return {request.id, *names, *(with_path(name, request.path) for name in names)}
