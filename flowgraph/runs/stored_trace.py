"""A stored run as another process sees it: its trace so far, and its events as they come. All of this blocks."""

import time
from collections.abc import Iterator

from flowgraph.durable.event_log import read_events
from flowgraph.runs.stream import Event
from flowgraph.runs.trace import Trace, trace_of
from flowgraph.store.interface import Store
from flowgraph.store.rows import StoredRun

_POLL_SECONDS = 0.1


def stored_trace(store: Store, run: StoredRun) -> Trace | None:
    """Of the run's last call that did any work, even if that is still running or was killed."""
    if (last := store.last_events(run)) is None:
        return None
    entries = [entry for _, chunk in read_events(store, run, last.first_of_call) for entry in chunk]
    if entries[0]["type"] == "format_1_trace":
        trace, task, outputs = entries[0]["parts"]
        for number, output in outputs.items():
            trace["steps"][int(number)]["output"] = output
        return {**trace, "task": task}
    if store.is_live(run.owner):
        return trace_of(run.id, entries, unended="running")
    trace = trace_of(run.id, entries)
    return trace if entries[-1]["type"] == "run_end" else trace | {"error": "Its process was killed."}


def follow(store: Store, run: StoredRun) -> Iterator[Event]:
    """The run's events from its first call on, until no process is running it."""
    start, began = 0, 0.0
    while True:
        now = store.run(run.id)
        is_live = bool(now and store.is_live(now.owner))  # asked first, so that its last events are not missed
        for number, entries in read_events(store, run, start):
            start = number + 1
            for entry in entries:
                began = entry.get("began", began)
                if "seq" in entry:
                    yield Event.of(entry, run.id, began)
        if not is_live:
            return
        time.sleep(_POLL_SECONDS)
