"""A run's flow, task and settings as its row in the store has them."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from flowgraph.common.errors import StoreError
from flowgraph.common.redaction import Redaction
from flowgraph.runtime.options import Options
from flowgraph.runtime.run import Run
from flowgraph.store import rows
from flowgraph.store.rows import StoredRun
from flowgraph.store.texts import Packer, Unpacker, sealed, stored_json
from flowgraph.values.codec import decode, encode
from flowgraph.values.errors import Unstorable
from flowgraph.values.text import plain

_SETTINGS = ("history", "targets", "origin", "model", "images")


class Seat(NamedTuple):
    """A run's place in one call of a batch, and what was settled for all of that call's runs together."""

    batch: str
    position: int
    edition: int = 0
    is_keyed: bool = False  # the task is known by a key, so a change to the rest of it is an edit
    is_finishing: bool = False
    is_new: bool = False  # the batch had no runs before this call
    is_unedited: bool = False  # a survey of the whole batch found nothing to weigh


@dataclass(slots=True)
class RunColumns:
    flow: str
    task: str
    settings: str
    packer: Packer

    @classmethod
    def of(
        cls,
        run: Run,
        task: Any,
        *,
        in_batch: bool,
        before: Mapping[str, Any] | None = None,
        task_as: StoredRun | None = None,
    ) -> RunColumns:
        """`before` has the settings of the run's last call. `task_as` is its row, if it has one."""
        packer = Packer()
        try:
            text = stored_json(task) if task_as and task_as.format == 1 else encode(task)
        except Unstorable as error:
            raise StoreError(f"The task cannot be stored. {error}") from None
        settings = _settings(run.options, run.redaction, before or {})
        if in_batch:
            settings.pop("origin", None)  # the batch has it, once for all its tasks
        history = {"history": packer.growing_list(settings["history"])} if "history" in settings else {}
        columns = (packer.value(run.redaction.text(run.flow)), packer.pack(text), packer.fields(settings, **history))
        flow, task, packed_settings = map(sealed, columns)
        return cls(flow, task, packed_settings, packer)

    def adding(self, run_id: str, seat: Seat | None, status: str) -> list[rows.Change]:
        batch, position, edition = seat[:3] if seat else (None, None, None)
        row = rows.AddRun(run_id, batch, position, edition, status, time.time(), self.flow, self.task, self.settings)
        return [row, *self.packer.changes(run_id)]

    def beginning(self, number: int) -> rows.BeginRun:
        return rows.BeginRun(number, time.time(), self.flow, self.task, self.settings)


def task_of(stored: StoredRun, texts: Unpacker) -> Any:
    return texts.column(stored.task) if stored.format == 1 else decode(texts.text_in(stored.task))


def is_same_task(task: Any, stored: Any, stored_format: int) -> bool:
    """The order of an object's keys does not count. Format 1 kept a task as plain JSON, with a list for a tuple."""
    texts = [stored_json(value) if stored_format == 1 else encode(value) for value in (task, stored)]
    return texts[0] == texts[1] or len({json.dumps(json.loads(text), sort_keys=True) for text in texts}) == 1


def stored_origin(origin: Mapping[str, Any] | None, redaction: Redaction) -> dict[str, Any] | None:
    if not origin:
        return None
    return {name: part if name == "tasks" else redaction.settings(part) for name, part in plain(origin).items()}


def _settings(options: Options, redaction: Redaction, before: Mapping[str, Any]) -> dict[str, Any]:
    """The options that `resume` takes from the store. `withheld` names those that it must be given again."""

    def is_bare(text: Any) -> bool:
        # Any part of an address's query may be a credential.
        return isinstance(text, str) and "?" not in text.partition("://")[2] and redaction.text(text) == text

    images = list(map(_anchored, options.images or ()))
    given = {"model": [options.model] if options.model else [], "images": images}
    withheld = [name for name, texts in given.items() if not all(map(is_bare, texts))]
    if options.deps is not None or "deps" in before.get("withheld", ()):
        withheld.append("deps")
    settings = {
        "history": options.history,
        "targets": options.targets,
        "origin": stored_origin(options.origin, redaction) or before.get("origin"),
        "model": options.model,
        "images": images,
        "withheld": withheld,
    }
    return {name: value for name, value in settings.items() if name not in withheld and value}


def _anchored(image: Any) -> Any:
    """A run may be resumed from another folder."""
    is_address = isinstance(image, str) and image[:8].lower().startswith(("http://", "https://", "data:"))
    return image if is_address or not isinstance(image, str | os.PathLike) else str(Path(image).expanduser().absolute())


def options_to_resume(run_id: str, settings: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    # Without them, steps would quietly run again, on another model. `deps` is missed only by a step that asks.
    if missing := [name for name in settings.get("withheld", ()) if name not in given and name != "deps"]:
        raise StoreError(
            f"The run '{run_id}' had the option {' and '.join(missing)}, which was not stored, since it is an "
            "object or may hold a credential. Pass it again."
        )
    return {name: settings[name] for name in _SETTINGS if settings.get(name)} | dict(given)
