"""A batch's own row in the store, and the survey of all its tasks that comes before a call of it."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from flowgraph.common.errors import StoreError
from flowgraph.durable import left_behind
from flowgraph.durable.edits import Verdict
from flowgraph.durable.requests import record_answers
from flowgraph.durable.run_rows import RunColumns, Seat, stored_origin, task_of
from flowgraph.durable.stored_call import Past, check_redo, survey
from flowgraph.runs.batch_tasks import Key, Task, is_named_by
from flowgraph.runtime.run import Run
from flowgraph.runtime.scheduler import Frame
from flowgraph.store import rows
from flowgraph.store.interface import Store
from flowgraph.store.opening import Lease
from flowgraph.store.rows import StoredBatch
from flowgraph.store.texts import Unpacker, sealed, unsealed

_PAGE = 200
_A_FUNCTION = ["function"]  # what is stored of a key that is one


def settings_of(store: Store, batch: StoredBatch) -> dict[str, Any]:
    """`origin`, `key`, and `listed`, which is false where format 1 kept only the tasks that had started."""
    return dict(json.loads(unsealed(batch.settings, store)))


def stored_tasks(store: Store, batch: StoredBatch) -> Iterator[Task]:
    """This blocks."""
    for run in store.runs_of(batch):
        texts = Unpacker(store)
        yield Task(run.id, task_of(run, texts), texts.column(run.settings).get("images") or (), is_stored=True)


class BatchRecord:
    def __init__(self, lease: Lease, batch_id: str, like: Run) -> None:
        self._lease, self._store, self._id, self._like = lease, lease.store, batch_id, like
        self._before: StoredBatch | None = None
        self._settings: dict[str, Any] = {}
        self._size: int | None = None
        self._is_held = self.has_begun = False

    @property
    def is_of_format_1(self) -> bool:
        return bool(self._before and self._before.format == 1)

    async def claim(self, key: Key | None, *, are_stored: bool) -> Key | None:
        """Hold the batch, and give the key that its tasks go by. Tasks that `are_stored` have their names already."""
        store, options = self._store, self._like.options
        await left_behind.wait_for(store, self._id, options.timeout)
        named = _A_FUNCTION if callable(key) else key
        self._settings = {"origin": stored_origin(options.origin, self._like.redaction), "key": named, "listed": True}
        if await store.call(store.run, self._id):
            raise StoreError(f"A single run has the id '{self._id}'. Give the batch another.")
        before = self._before = await store.call(store.claim_batch, self._id, self._lease.name, [self._row(0, 0)])
        self._is_held = True
        self._edition, self._settled = (before.edition + 1, before.settled) if before else (1, 0)
        if not before or not (before.settled or await store.call(next, store.runs_of(before), None)):
            return key  # no task has a name yet
        settings = settings_of(store, before)
        self._settings |= {"origin": self._settings["origin"] or settings["origin"], "key": settings["key"]}
        is_same = named == settings["key"] and (not callable(key) or await self._gives_the_same_names(key, before))
        if are_stored or is_same or (key is None and isinstance(settings["key"], str)):
            return key or settings["key"]
        had = (
            "no key"
            if settings["key"] is None
            else f"{'another' if callable(key) else 'a'} function as its key"
            if settings["key"] == _A_FUNCTION
            else f"the key '{settings['key']}'"
        )
        raise StoreError(
            f"The batch '{self._id}' began with {had}. Under another, every task would be new and would run again, "
            "effects included. Give it the same, or start a new batch under another run id."
        )

    async def _gives_the_same_names(self, key: Callable[[Any], Any], before: StoredBatch) -> bool:
        tasks = stored_tasks(self._store, before)
        while page := await self._store.call(lambda: list(islice(tasks, _PAGE))):
            if not all(is_named_by(key, task) for task in page):
                return False
        return True

    def _row(self, edition: int, settled: int) -> rows.PutBatch:
        return rows.PutBatch(self._id, time.time(), edition, settled, self._size, sealed(json.dumps(self._settings)))

    async def survey(
        self,
        tasks: Iterator[Task] | None,
        frame_for: Callable[[Task], Frame],
        trial: Frame,
        answers: Mapping[str, Any] | None,
    ) -> Seat:
        """Raises `EditError`. Where the tasks can be read only once, those that are stored stand in for them."""
        store, before = self._store, self._before
        whole, names = Verdict(), set[str]()
        is_finishing, is_plain = False, True
        if before:
            if answers:
                await store.call(record_answers, store, before, answers)
            source = tasks or stored_tasks(store, before)
            # The caller's tasks are read here, and the store's on its thread.
            while page := await store.call(
                self._pasts, list(islice(source, _PAGE)) if tasks else islice(source, _PAGE)
            ):
                for task, past in page:
                    if past:
                        past.restore_task(root := frame_for(task))
                        verdict = await survey(past, root)
                        whole.add_troubles(verdict)
                        is_plain &= verdict.is_plain
                        is_finishing |= past.is_unfinished
                        names |= past.names if trial.run.options.redo else set()
        check_redo(trial, names)
        if refusal := whole.refusal(keep=trial.run.options.keep, finishing=is_finishing):
            raise refusal
        return Seat(
            self._id,
            position=0,
            edition=self._edition,
            is_keyed=self._settings["key"] is not None,
            is_finishing=is_finishing,
            is_new=before is None,
            is_unedited=is_plain and tasks is not None,
        )

    def _pasts(self, tasks: Iterable[Task]) -> list[tuple[Task, Past | None]]:
        found = [(task, self._store.run(task.run_id)) for task in tasks]
        return [(task, Past.read(self._store, run) if run else None) for task, run in found]

    async def begin(self, size: int | None, frames: Iterator[Frame] | None) -> None:
        """`frames` has a run for each task, if all are to be stored now, so that `resume` knows those yet to start."""
        self._size = size
        changes: list[rows.Change] = []
        for position, frame in enumerate(frames or ()):
            try:
                columns = RunColumns.of(frame.run, frame.task, in_batch=True)
            except StoreError:  # its own run says so
                continue
            changes += columns.adding(frame.run.id, Seat(self._id, position, self._edition), "waiting")
            if len(changes) >= 5 * _PAGE:
                await self._store.call(self._store.write, changes)
                changes = []
        self._settled = self._settled if frames is None else self._edition
        await self._store.call(self._store.write, [*changes, self._row(self._edition, self._settled)])
        self.has_begun = True

    async def end(self, size: int | None) -> None:
        """`size` is the number of tasks, if the call met them all."""
        changes: list[rows.Change] = [rows.ReleaseBatch(self._id, self._lease.name)]
        if self.has_begun:
            self._size = self._size if size is None else size
            changes.append(self._row(self._edition, self._settled if size is None else self._edition))
        if self._is_held and (written := self._store.commit(changes)):
            await written
