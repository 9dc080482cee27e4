"""One stored run's records. Each is committed before anything builds on it, and replayed in place of the work."""

from __future__ import annotations

import json
import time
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from flowgraph.runtime.codec import Codec, obstacle_in
from flowgraph.runtime.database import checksum
from flowgraph.runtime.outcome import FailedInside, Failure, StoreError
from flowgraph.runtime.places import place_of
from flowgraph.runtime.redaction import Redaction
from flowgraph.runtime.snapshots import Snapshots
from flowgraph.runtime.texts import Texts, stored_json
from flowgraph.runtime.values import brief, digest

if TYPE_CHECKING:
    from flowgraph.runtime.frame import Frame
    from flowgraph.runtime.job import Job
    from flowgraph.runtime.store import Store

Record = tuple[str, str]  # kind and JSON text


class Journal:
    def __init__(
        self,
        store: Store,
        run_id: str,
        task: Any,
        flow: str,
        settings: dict[str, Any],
        batch: str | None,
        withheld: Sequence[str] = (),
        redaction: Redaction | None = None,
        before_writing: Callable[[], None] | None = None,
    ) -> None:
        """Read what the run has so far, or begin it. The caller holds the run's claim.

        `withheld` names the options that the run has and that cannot be stored.
        """
        self.store = store
        self.redaction = redaction or Redaction(set())
        self.snapshots = Snapshots()
        self._records: dict[bytes, Record] = {}
        self._used = int.from_bytes(digest(flow, settings.get("targets")))  # and the sum of the keys that it meets
        self._changed = False
        task_text, self.task = _as_json(task)
        flow_text, now = json.dumps(self.redaction.text(flow)), time.time()
        if known := next(iter(store.runs("id = ?", run_id)), None):
            if json.dumps(known.task, sort_keys=True) != json.dumps(self.task, sort_keys=True):
                raise StoreError(
                    f"The run '{run_id}' was started with another task: {brief(known.task)}. Use a new run_id."
                )
            self.number, self.task, self.batch = known.number, known.task, known.batch
            self.texts = Texts(store, self.number)
            self._load()
            settings = settings | {"origin": settings.get("origin") or known.settings.get("origin")}
            withheld = sorted({*withheld, *{"deps"}.intersection(known.withheld)})
        if before_writing:
            before_writing()
        self._had_deps = "deps" in withheld
        self._was_completed = known is not None and known.status == "completed"
        described = (flow_text, json.dumps(settings), json.dumps(withheld), now)
        if known:
            update = "UPDATE runs SET flow = ?, settings = ?, withheld = ?, updated = ?, status = 'running'"
            store.execute(f"{update} WHERE number = ?", *described, self.number)
        else:
            insert = "INSERT INTO runs (flow, settings, withheld, updated, created, id, batch, task, status)"
            values = "VALUES (?, ?, ?, ?, ?, ?, ?, ?, 'running') RETURNING number"
            self.number = store.execute(f"{insert} {values}", *described, now, run_id, batch, task_text)[0][0]
            self.batch, self.texts = batch, Texts(store, self.number)

    def _load(self) -> None:
        query = "SELECT key, kind, value, checksum FROM records WHERE run = ?"
        for key, kind, packed, written in self.store.execute(query, self.number):
            if checksum(key, kind, packed) != written:
                raise self.store.damaged()
            self.texts.check(packed)
            self._records[key] = (kind, packed)

    def require_deps(self, job: Job) -> None:
        """For a call that takes `Context`. Without this its failure could be stored for good."""
        if self._had_deps and job.run.deps is None:
            raise StoreError("The run had deps, which are never stored. Pass them again.")

    def begin_step(self, job: Job, definition: Any, received: Any) -> Record | None:
        """Give the job its key, and the record under it. A stored failure is raised again, if it is still caught."""
        job.key = digest(place_of(job), definition, received)
        record = self._record(job.key)
        if record is None or record[0] != "failure":
            return record
        if not _is_caught(job.frame):
            return None
        job.replayed = True
        stored, here = json.loads(record[1]), job.blame(Exception())
        item = stored.get("item", here.item)
        raise FailedInside(Failure(stored["step"], item, stored["error"], (*here.path, *stored["path"])))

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

    def keep_failure(self, key: bytes, failure: Failure, job: Job | None = None) -> None:
        if self._records.get(key, ("",))[0] == "failure" and (job is None or job.replayed):
            return
        # Items move when their list is edited, so the path is kept from the job down.
        below = failure.path[len(job.frame.path) :] if job else ()
        record = {"step": failure.step, "error": self.redaction.error(failure.error), "path": below}
        if job and failure.item is not job.blame(Exception()).item:
            record["item"] = failure.item
        self.put(key, failure.step, "failure", stored_json(record))

    def forget_failures(self) -> None:
        self.store.execute("DELETE FROM records WHERE run = ? AND kind = 'failure'", self.number)
        self._records = {key: record for key, record in self._records.items() if record[0] != "failure"}

    def finish(self, status: str, pending: list[str], ending: Callable[[], tuple[Any, Any]]) -> None:
        """Write how the run ended. A pure replay of a completed run keeps the trace that has its real times."""
        store, number, used = self.store, self.number, f"{self._used:x}"
        unchanged = self._was_completed and status == "completed" and not self._changed
        row = None
        if not (unchanged and store.execute("SELECT 1 FROM endings WHERE run = ? AND used = ?", number, used)):
            summary, trace = map(self.redaction.report, ending())
            packed = zlib.compress(self.texts.pack_trace(trace).encode(), 1)
            summary_text = stored_json(summary | {"output": None})
            row = (number, self.texts.pack(summary_text), self.texts.pack(stored_json(summary["output"])), packed, used)
        with store.transaction():
            store.execute("UPDATE runs SET status = ?, updated = ? WHERE number = ?", status, time.time(), number)
            if status not in ("failed", "cancelled"):  # those may not have got as far as a request that still stands
                stale = "UPDATE approvals SET pending = 0 WHERE run = ? AND id NOT IN (SELECT value FROM json_each(?))"
                store.execute(stale, number, json.dumps(pending))
            if row:
                store.execute("INSERT OR REPLACE INTO endings VALUES (?, ?, ?, ?, ?)", *row)


def _as_json(task: Any) -> tuple[str, Any]:
    try:
        return Codec(Any).round_trip(task)[1:]
    except StoreError:
        raise StoreError(f"A stored run's task must be JSON, but {obstacle_in(task)}.") from None


def _is_caught(frame: Frame) -> bool:
    while not frame.catches and frame.owner:
        frame = frame.owner.frame
    return frame.catches
