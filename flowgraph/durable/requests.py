"""Waiting on something outside the run: a request is filed, and the step pauses until it is answered."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from flowgraph.common.errors import StoreError
from flowgraph.durable.journal import Journal
from flowgraph.durable.records import APPROVAL, Stamp
from flowgraph.durable.work import Work, keeper_of, once
from flowgraph.runtime.events import with_path
from flowgraph.runtime.outcome import Interrupt
from flowgraph.runtime.run import Run
from flowgraph.runtime.scheduler import Job
from flowgraph.store import rows
from flowgraph.store.interface import Store
from flowgraph.store.rows import Record, StoredBatch, StoredRequest, StoredRun
from flowgraph.store.texts import Packer, Unpacker, sealed, unsealed
from flowgraph.syntax.names import canonical
from flowgraph.values.digests import Digests, digest
from flowgraph.values.text import plain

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


class Requests(dict[str, tuple[Run, Pending]]):
    """By id, the requests that one call has filed, each with the run that asks."""

    def of(self, run: Run) -> list[Pending]:
        return sorted(request for asker, request in self.values() if run in asker.outward())


class Question(Work[Reject | None]):
    """Gives the refusal, or `None` for a yes. A change to `before`, the earlier work by name, lapses the answer."""

    kind = "answer"

    def __init__(self, job: Job, shown: Any, before: Sequence[tuple[str, Any]], about: Work[Any] | None = None) -> None:
        """`about` is the tool call that waits for the answer, if it is not the step itself."""
        super().__init__(job)
        self.shown = shown
        self.about = about
        self._before = before
        self.suffix = about.suffix + APPROVAL if about else ""

    @property
    def name(self) -> str:
        return self.about.name if self.about else super().name

    def definition(self) -> str:
        return self.about.definition() if self.about else ""

    def given(self, digests: Digests) -> str:
        return digest(digests.of(self.shown), [(name, digests.of(value)) for name, value in self._before]).hex()

    async def perform(self) -> Reject | None:
        job, journal = self.job, keeper_of(self.job.run)
        if not isinstance(journal, Journal):
            raise StoreError(NEEDS_STORE)
        records = journal.records
        record = Stamp.of(self, records.digests).record(self, self.place, self.kind, "")
        if records.format_1 and not self.generation:
            request_id = records.format_1.request_id(self)
        else:
            request_id = digest(self.place, record.definition, record.given, self.generation).hex()[:12]
        request = Pending(
            request_id, job.node.name, self.shown, self.about.name if self.about else None, job.frame.path, job.item
        )
        packer = Packer()
        row = rows.PutRequest(
            records.run, request_id, sealed(packer.fields(request.to_dict())), sealed(json.dumps(record))
        )
        if written := journal.commit([*packer.changes(journal.run.id), row]):
            await written
        job.run.attached[Requests][request_id] = job.run, request
        raise Interrupt("paused")

    def decode(self, text: str) -> Reject | None:
        verdict = json.loads(text)
        return None if verdict["approved"] else Reject(verdict["reason"])

    def replayed(self, value: Reject | None) -> None:
        """An answer always comes from the store, which does not make its step a replay."""

    async def assume(self) -> Reject | None:
        return None


async def ask(job: Job, shown: Any, before: Sequence[tuple[str, Any]], about: Work[Any] | None = None) -> Reject | None:
    return await once(Question(job, shown, before, about))


def pending_in(store: Store, of: StoredRun | StoredBatch) -> list[tuple[str, Pending]]:
    """Each request that waits, with the id of its run. This blocks, as does `record_answers`."""
    return [(row.run_id, request) for row, request in _read(store, of) if row.pending]


def _read(store: Store, of: StoredRun | StoredBatch) -> list[tuple[StoredRequest, Pending]]:
    texts = Unpacker(store)
    found = [(row, texts.column(row.request)) for row in store.requests(of)]
    requests = [(row, Pending(**request | {"path": tuple(request["path"])})) for row, request in found]
    order = {run: number for number, run in enumerate(dict.fromkeys(row.run for row, _ in requests))}
    return sorted(requests, key=lambda pair: (order[pair[0].run], pair[1].path, pair[1].step))


def record_answers(store: Store, of: StoredRun | StoredBatch, answers: Mapping[str, Any]) -> None:
    """Store and flush all the answers, or none if any is wrong. The caller holds the run or the batch."""
    if not isinstance(answers, Mapping):
        raise TypeError(f"answers maps an id or a name to True, False or Reject. It is no {type(answers).__name__}.")
    requests = _read(store, of)
    index = RequestIndex([(row.run_id, request) for row, request in requests if row.pending])
    # A call that stored its answers and was then cut short can be made again as it was.
    was_cut = isinstance(of, StoredBatch) or of.answered or of.status in ("running", "failed", "cancelled")
    given = [(request, unsealed(row.answer, store)) for row, request in requests if row.answer and was_cut]
    repeats = {(name, verdict) for request, verdict in given for name in _names(request)}
    verdicts: dict[tuple[str, str], bool | Reject] = {}
    for key, answer in answers.items():
        if not isinstance(answer, bool | Reject):
            raise ValueError(f"The answer for '{key}' must be True, False or Reject(reason), not {answer!r}.")
        name = canonical(str(key))
        if name in index.by_name or (name, _as_json(answer)) not in repeats:
            run_id, request = index.only(name)
            if _as_json(verdicts.setdefault((run_id, request.id), answer)) != _as_json(answer):
                raise ValueError(f"The request {request.id} has two answers that differ.")
    _write(store, [row for row, _ in requests], verdicts)


def write_answers(store: Store, answers: Mapping[tuple[str, str], bool | Reject]) -> None:
    """For a caller that holds no run. `answers` is by the id of a run and the id of a request that waits in it."""
    found: list[StoredRequest] = []
    with store.lease() as lease:
        for run_id in dict.fromkeys(run_id for run_id, _ in answers):
            _, run = store.claim(run_id, lease, ())
            assert run
            found += store.requests(run)
        _write(store, found, answers)


def _write(store: Store, found: list[StoredRequest], answers: Mapping[tuple[str, str], bool | Reject]) -> None:
    changes: list[rows.Change] = []
    for row in found:
        if (answer := answers.get((row.run_id, row.id))) is not None and row.pending:
            changes += [
                rows.PutAnswer(row.run, row.id, sealed(_as_json(answer))),
                rows.MarkAnswered(row.run, time.time()),
            ]
            if row.record:
                record = Record._make(json.loads(unsealed(row.record, store)))
                changes.append(rows.PutRecord(row.run, record._replace(value=_as_json(answer))))
    if changes:
        store.write(changes, flush=True)


def _as_json(answer: bool | Reject) -> str:
    return json.dumps({"approved": bool(answer), "reason": answer.reason if isinstance(answer, Reject) else ""})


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
