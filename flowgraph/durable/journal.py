"""One stored run's records. Each is committed before anything builds on it, and replayed in place of the work."""

from __future__ import annotations

import json
import time
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from flowgraph.common.errors import StoreError
from flowgraph.common.usage import Usage
from flowgraph.durable.places import place_of
from flowgraph.runtime.outcome import FailedInside, Failure
from flowgraph.runtime.redaction import Redaction
from flowgraph.store.database import checksum
from flowgraph.store.texts import Texts, sealed, stored_json
from flowgraph.values.codec import Codec, obstacle_in
from flowgraph.values.digests import Digests, digest
from flowgraph.values.text import brief

if TYPE_CHECKING:
    from flowgraph.runtime.frame import Frame
    from flowgraph.runtime.job import Job
    from flowgraph.store.store import Store

Record = tuple[str, str]  # kind and JSON text
_INSIDE = b"!"


class Journal:
    number: int
    batch: str | None
    texts: Texts

    def __init__(self, store: Store, run_id: str, task: Any, redaction: Redaction) -> None:
        """Read what the run has so far, and write nothing yet. The caller holds the run's claim."""
        self.store = store
        self.redaction = redaction
        self.digests = Digests()
        self._id = run_id
        self._records: dict[bytes, Record] = {}
        self._used = 0  # the sum of the keys that the run has met, which changes with any edit that matters
        self._changed = False
        self._task_text, self.task = _as_json(task)
        self._known = known = next(iter(store.runs("id = ?", run_id)), None)
        self._spent_before = store.usage(known) if known else Usage()
        if known:
            if json.dumps(known.task, sort_keys=True) != json.dumps(self.task, sort_keys=True):
                raise StoreError(
                    f"The run '{run_id}' was started with another task: {brief(known.task)}. Use a new run_id."
                )
            self.number, self.task, self.batch = known.number, known.task, known.batch
            self.texts = Texts(store, self.number)
            for key, kind, packed in store.records(known):
                self.texts.check(packed)
                self._records[key] = (kind, packed)

    def begin(self, flow: str, settings: dict[str, Any], withheld: list[str], batch: str | None) -> None:
        """Mark the run as running. `withheld` names the options that it has and that cannot be stored."""
        store, known, now = self.store, self._known, time.time()
        self._used += int.from_bytes(digest(flow, settings["targets"]))
        if known:
            settings = settings | {"origin": settings["origin"] or known.settings["origin"]}
            withheld = sorted({*withheld, *{"deps"}.intersection(known.withheld)})
        described = [sealed(stored_json(part)) for part in (self.redaction.text(flow), settings, withheld)]
        if known:
            update = "UPDATE runs SET flow = ?, settings = ?, withheld = ?, updated = ?, status = 'running'"
            store.execute(f"{update} WHERE number = ?", *described, now, self.number)
            return
        insert = "INSERT INTO runs (flow, settings, withheld, id, batch, created, updated, task, status)"
        values = "VALUES (?, ?, ?, ?, ?, ?, ?, '', 'running') RETURNING number"
        with store.transaction():
            ((self.number,),) = store.execute(f"{insert} {values}", *described, self._id, batch, now, now)
            self.batch, self.texts = batch, Texts(store, self.number)
            task = sealed(self.texts.pack(self._task_text))
            store.execute("UPDATE runs SET task = ? WHERE number = ?", task, self.number)

    def require_deps(self, job: Job) -> None:
        """For a call that takes `Context`. Without this its failure could be stored for good."""
        if job.run.deps is None and self._known and "deps" in self._known.withheld:
            raise StoreError("The run had deps, which are never stored. Pass them again.")

    def begin_step(self, job: Job, definition: Any, received: Any) -> Record | None:
        """Give the job its key, and the record under it. A stored failure is raised again, if it is still caught."""
        job.key = digest(place_of(job), definition, received)
        record = self._record(job.key)
        if record is None or record[0] != "failure":
            return record
        if not _is_caught(job.frame):
            self.store.execute("DELETE FROM records WHERE run = ? AND key = ?", self.number, job.key)
            del self._records[job.key]
            return None
        job.replayed = True
        raise FailedInside(_failure_at(job, json.loads(record[1])))

    def _record(self, key: bytes) -> Record | None:
        self._used += int.from_bytes(key)
        record = self._records.get(key)
        return record and (record[0], self.texts.unpack(record[1]))

    def get(self, key: bytes) -> Any:
        record = self._record(key)
        return json.loads(record[1]) if record else None

    def put(self, key: bytes, step: str, kind: str, text: str) -> None:
        """`text` is JSON in ASCII."""
        self._changed = True
        packed = self.texts.pack(text)
        insert = "INSERT OR REPLACE INTO records VALUES (?, ?, ?, ?, ?, ?)"
        name = step if step.isascii() else step.encode(errors="replace").decode()
        self.store.execute(insert, self.number, key, name, kind, packed, checksum(key, kind, packed))

    def put_turn(self, key: bytes, step: str, turn: dict[str, Any]) -> None:
        """`calls_before` tells the turns that no ending has counted, should this process be killed."""
        self.put(key, step, "turn", json.dumps(turn | {"calls_before": self._spent_before.calls}))

    def pin(self, key: bytes, job: Job, codec: Codec, value: Any) -> Any:
        """What was read from the reply under `key` the first time, since a type may fill in a new id or the time."""
        key = digest(key.hex(), "output")
        with suppress(ValueError):
            if record := self._record(key):
                return codec.load(*record)
        try:
            kind, text, value = codec.round_trip(value)
        except StoreError:
            return value  # the reply is stored, and is read again
        self.put(key, job.node.name, kind, text)
        return value

    def keep_failure(self, key: bytes, failure: Failure, job: Job) -> None:
        if not (job.replayed and self._records.get(key, ("",))[0] == "failure"):
            self.put(key, failure.step, "failure", stored_json(self._described(failure, job)))

    def _described(self, failure: Failure, job: Job) -> dict[str, Any]:
        # Items move when their list is edited, so the path is kept from the job down.
        path = failure.path[len(job.frame.path) :]
        item = {} if failure.item is job.item else {"item": failure.item}
        return {"step": failure.step, "error": self.redaction.error(failure.error), "path": path, **item}

    def keep_inside(self, key: bytes, job: Job, frames: Iterable[Frame]) -> None:
        """A call that is replayed starts no runs, so what those of `frames` caught and cost is kept by its record."""
        own = [frame for frame in frames if frame.run.journal is self]
        caught = [self._described(failure, job) for frame in own for failure in frame.run.caught]
        usage = sum((inner.usage for frame in own for inner in frame.walk()), Usage())
        if caught or usage.calls or key + _INSIDE in self._records:
            self.put(key + _INSIDE, job.node.name, "inside", stored_json([caught, usage.to_dict()]))

    def replay_inside(self, key: bytes, job: Job) -> None:
        if record := self._records.get(key + _INSIDE):
            caught, usage = self.texts.loads(record[1])
            job.usage += Usage.from_dict(usage)
            failures = [_failure_at(job, described) for described in caught]
            for run in job.run.outward():
                run.caught += failures

    def forget_failures(self) -> None:
        self.store.execute("DELETE FROM records WHERE run = ? AND kind = 'failure'", self.number)
        self._records = {key: record for key, record in self._records.items() if record[0] != "failure"}

    def finish(self, status: str, pending: list[str], ending: Callable[[], tuple[Any, Any]]) -> None:
        """Write how the run ended. A pure replay of a completed run keeps the trace that has its real times."""
        store, number, used = self.store, self.number, f"{self._used:x}"
        unchanged = self._known and self._known.status == status == "completed" and not self._changed
        row = None
        if not (unchanged and store.execute("SELECT 1 FROM endings WHERE run = ? AND used = ?", number, used)):
            summary, trace = map(self.redaction.report, ending())
            total = self._spent_before + Usage.from_dict(summary["usage"])
            summary_text = sealed(self.texts.pack_fields(summary | {"total_usage": total.to_dict()}))
            row = (number, summary_text, zlib.compress(self.texts.pack_trace(trace).encode(), 1), used)
        with store.transaction():
            store.execute("UPDATE runs SET status = ?, updated = ? WHERE number = ?", status, time.time(), number)
            if status not in ("failed", "cancelled"):  # those may not have got as far as a request that still stands
                stale = "UPDATE approvals SET pending = 0 WHERE run = ? AND id NOT IN (SELECT value FROM json_each(?))"
                store.execute(stale, number, json.dumps(pending))
            if row:
                store.execute("INSERT OR REPLACE INTO endings VALUES (?, ?, ?, ?)", *row)


def _as_json(task: Any) -> tuple[str, Any]:
    try:
        return Codec(Any).round_trip(task)[1:]
    except StoreError:
        raise StoreError(f"A stored run's task must be JSON, but {obstacle_in(task)}.") from None


def _failure_at(job: Job, described: dict[str, Any]) -> Failure:
    item = described.get("item", job.item)
    return Failure(described["step"], item, described["error"], (*job.frame.path, *described["path"]))


def _is_caught(frame: Frame) -> bool:
    while not frame.catches and frame.owner:
        frame = frame.owner.frame
    return frame.catches
