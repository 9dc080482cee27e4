"""Finds what `resume` is to carry on: a run with its task and options, or all the tasks of a batch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from flowgraph.common.errors import StoreError
from flowgraph.durable.run_rows import options_to_resume, task_of
from flowgraph.runs.batch_record import settings_of, stored_tasks
from flowgraph.runs.batch_tasks import Task
from flowgraph.store.interface import Store
from flowgraph.store.rows import StoredBatch, StoredRun
from flowgraph.store.texts import Unpacker
from flowgraph.syntax import did_you_mean, nearest


class Resumed(NamedTuple):
    task: Any
    tasks: list[Task] | None  # for a batch
    options: dict[str, Any]


def find(store: Store, name: str) -> StoredRun | StoredBatch:
    """This blocks, as does all else here."""
    if found := store.run(name) or store.batch(name):
        return found
    raise StoreError(f"There is no run '{name}' in {store.name}." + did_you_mean(nearest(name, store.newest(500))))


def what_to_resume(store: Store, name: str, given: Mapping[str, Any]) -> Resumed:
    found, texts = find(store, name), Unpacker(store)
    if isinstance(found, StoredRun):
        return Resumed(task_of(found, texts), None, options_to_resume(name, texts.column(found.settings), given))
    if found.settled != found.edition or not settings_of(store, found)["listed"]:
        raise StoreError(
            f"The store does not have all the tasks of the batch '{name}', since it keeps each only from its start. "
            f"Make the call again with the tasks and run_id={name!r}, or resume one task by the run_id of its result."
        )
    if any("images" in Unpacker(store).column(run.settings).get("withheld", ()) for run in store.runs_of(found)):
        raise StoreError(
            f"The batch '{name}' had an image that was not stored, since it is an object or may hold a credential. "
            f"Make the call again with the tasks, their images and run_id={name!r}."
        )
    first = next(store.runs_of(found), None)
    options = options_to_resume(name, texts.column(first.settings) if first else {}, given)
    if "images" not in given:
        options.pop("images", None)  # each task has its own
    return Resumed(None, list(stored_tasks(store, found)), options)
