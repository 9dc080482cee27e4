"""One stored run's records. Each is committed before anything builds on it, and replayed in place of the work."""

from __future__ import annotations

import json
import time
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from flowgraph.runtime.outcome import FailedInside, Failure, StoreError
from flowgraph.runtime.places import place_of
from flowgraph.runtime.values import brief, digest, plain, to_json

if TYPE_CHECKING:
    from flowgraph.runtime.job import Job
    from flowgraph.runtime.store import Store

Record = tuple[str, str]  # kind and JSON text


class Journal:
    def __init__(self, store: Store, run_id: str, task: Any, flow: str, settings: dict[str, Any], batch: str | None):
        """Read what the run has so far, or begin it. The caller holds the run's claim."""
        self.store = store
        self.changed = False
        self._records: dict[bytes, Record] = {}
        now = time.time()
        try:
            described = [json.dumps(part, allow_nan=False) for part in (flow, plain(task), settings)]
        except ValueError as error:
            raise StoreError(f"A stored run's task must be JSON: {error}.") from error
        if known := store.runs("id = ?", run_id):
            self.number, self._status = known[0].number, known[0].status
            if known[0].task != json.loads(described[1]):
                raise StoreError(
                    f"The run '{run_id}' was started with another task: {brief(known[0].task)}. Use a new run_id."
                )
            self._load()
            merged = json.dumps(known[0].settings | {name: v for name, v in settings.items() if v is not None})
            update = "UPDATE runs SET flow = ?, settings = ?, status = 'running', updated = ? WHERE number = ?"
            store.execute(update, described[0], merged, now, self.number)
        else:
            insert = "INSERT INTO runs VALUES (NULL, ?, ?, ?, ?, ?, 'running', ?, ?) RETURNING number"
            self.number, self._status = store.execute(insert, run_id, batch, *described, now, now)[0][0], "running"

    def _load(self) -> None:
        query = "SELECT key, kind, value, checksum FROM records WHERE run = ?"
        for key, kind, text, checksum in self.store.execute(query, self.number):
            if zlib.crc32(text.encode(), zlib.crc32(key)) != checksum:
                raise self.store.damaged()
            self._records[key] = (kind, text)

    def begin_step(self, job: Job, definition: Any, received: Any) -> Record | None:
        """Give the job its key, and the record under it. A stored failure is raised again."""
        job.key = digest(place_of(job), definition, received)
        record = self._records.get(job.key)
        if record and record[0] == "failure":
            job.replayed = True
            stored = json.loads(record[1])
            item = stored["item"] if stored["step"] != job.node.name else job.blame(Exception()).item
            raise FailedInside(Failure(stored["step"], item, stored["error"], job.frame.path))
        return record

    def get(self, key: bytes) -> Any:
        record = self._records.get(key)
        return json.loads(record[1]) if record else None

    def put(self, key: bytes, step: str, kind: str, text: str) -> None:
        self.changed = True
        checksum = zlib.crc32(text.encode(), zlib.crc32(key))
        insert = "INSERT OR REPLACE INTO records VALUES (?, ?, ?, ?, ?, ?)"
        self.store.execute(insert, self.number, key, step, kind, text, checksum)

    def keep_failure(self, key: bytes, failure: Failure) -> None:
        if self._records.get(key, ("",))[0] != "failure":
            record = {"step": failure.step, "item": plain(failure.item), "error": failure.error}
            self.put(key, failure.step, "failure", json.dumps(record))

    def forget_failures(self) -> None:
        self.store.execute("DELETE FROM records WHERE run = ? AND kind = 'failure'", self.number)
        self._records = {key: record for key, record in self._records.items() if record[0] != "failure"}

    def finish(self, status: str, pending: list[str], ending: Callable[[], tuple[Any, Any]]) -> None:
        """Write how the run ended. A pure replay of a completed run keeps the trace that has its real times."""
        store, number = self.store, self.number
        if replay := not self.changed and status == self._status == "completed":
            summary = trace = None
        else:
            summary, trace = ending()
            trace = zlib.compress(to_json(trace).encode(errors="backslashreplace"), 1)
        with store.transaction():
            store.execute("UPDATE runs SET status = ?, updated = ? WHERE number = ?", status, time.time(), number)
            if status not in ("failed", "cancelled"):  # those may not have got as far as a request that still stands
                stale = "UPDATE approvals SET pending = 0 WHERE run = ? AND id NOT IN (SELECT value FROM json_each(?))"
                store.execute(stale, number, json.dumps(pending))
            if not replay:
                store.execute("INSERT OR REPLACE INTO endings VALUES (?, ?, ?)", number, json.dumps(summary), trace)
