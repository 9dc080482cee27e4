"""Gives a run its store and its cache, for as long as it lasts."""

import os
from pathlib import Path
from typing import Any

from flowgraph.durable.approvals import record_answers
from flowgraph.durable.cache import Cache
from flowgraph.durable.journal import Journal
from flowgraph.durable.places import frame_place
from flowgraph.runtime.options import Options
from flowgraph.runtime.redaction import Redaction
from flowgraph.runtime.run import Run
from flowgraph.store.store import Store
from flowgraph.values.text import plain


def attach_store(run: Run, flow: str, batch: str | None) -> None:
    options, root = run.options, run.root
    cache, sample = (run.cache.store, run.cache.sample) if run.cache else (None, "")
    if options.cache:
        cache = run.exits.enter_context(Store.open(options.store or True if options.cache is True else options.cache))
    if options.store:
        store = run.exits.enter_context(Store.open(options.store))
        run.exits.enter_context(store.claim(run.id))
        journal = Journal(store, run.id, root.task, run.redaction)
        if options.answers:
            record_answers(store, store.run(run.id), options.answers)
        settings, withheld = _settings(options, journal.redaction)
        journal.begin(flow, settings, withheld + ["deps"] * (run.deps is not None), batch)
        if options.retry_failed:
            journal.forget_failures()
        run.journal, batch = journal, journal.batch
        root.input = root.task = journal.task
        # Its records do not depend on the step that started it, but five such steps still draw five samples.
        sample += frame_place(root)
        root.place = ""
    if batch and not run.parent and (number := run.id.rpartition("-")[2]) != "1":
        sample += number  # among the equal tasks of its `map`
    run.cache = Cache(cache, sample) if cache else None


def _settings(options: Options, redaction: Redaction) -> tuple[dict[str, Any], list[str]]:
    """The options that `resume` takes from the store, and the names of those that it must be given again."""
    origin = plain(options.origin)
    settings = {
        "history": plain(options.history),
        "targets": plain(options.targets),
        "origin": origin
        and {name: part if name == "tasks" else redaction.settings(part) for name, part in origin.items()},
        "model": options.model,
        "images": options.images and list(map(_anchored, options.images)),
    }

    def is_bare(text: Any) -> bool:
        # Any part of an address's query may be a credential.
        return isinstance(text, str) and "?" not in text.partition("://")[2] and redaction.text(text) == text

    given = {"model": [options.model] if options.model else [], "images": settings["images"] or []}
    withheld = [name for name, texts in given.items() if not all(map(is_bare, texts))]
    return settings | dict.fromkeys(withheld), withheld


def _anchored(image: Any) -> Any:
    """A run may be resumed from another folder."""
    is_address = isinstance(image, str) and image[:8].lower().startswith(("http://", "https://", "data:"))
    return image if is_address or not isinstance(image, str | os.PathLike) else str(Path(image).expanduser().absolute())
