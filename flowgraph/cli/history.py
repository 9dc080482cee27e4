"""Stored runs, listed and shown. A batch is its tasks' runs together."""

import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from flowgraph.cli.invocation import command
from flowgraph.cli.terminal import as_json_text, describe_request, indented, readable, table
from flowgraph.durable.requests import pending_in
from flowgraph.durable.run_rows import task_of
from flowgraph.render.text import dollars, duration, one_line, totals
from flowgraph.runs.batch_record import settings_of
from flowgraph.runs.resuming import find
from flowgraph.runs.stored_trace import stored_trace
from flowgraph.runs.trace import Trace, prompt_text, usages
from flowgraph.runtime.events import with_path
from flowgraph.runtime.usage import Usage
from flowgraph.store.interface import Store
from flowgraph.store.rows import StoredBatch, StoredRun
from flowgraph.store.texts import Unpacker
from flowgraph.values.errors import Unreadable
from flowgraph.values.text import plain, to_text
from flowgraph.workflow.inputs import InputError

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_WORST_FIRST = ("running", "killed", "cancelled", "failed", "paused", "not started", "stopped", "completed")
_MOST_STEPS = 60
_ROWS_A_TABLE = 1000


def seconds_in(age: str) -> float:
    if not (found := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) *([smhdw])", age.strip().lower())):
        raise InputError(f"An age is a number with s, m, h, d or w, such as 30d, and '{age}' is not.")
    return float(found[1]) * _SECONDS[found[2]]


def find_named(store: Store, name: str) -> StoredRun | StoredBatch:
    """`last` is the run or batch most recently worked on, unless one has that id."""
    is_last = name == "last" and not (store.run(name) or store.batch(name))
    return find(store, next(iter(store.newest(1)), name) if is_last else name)


def origin_of(store: Store, found: StoredRun | StoredBatch) -> dict[str, Any] | None:
    """How the command line built its flow. A task of a batch has the batch's, until it is resumed alone."""
    if isinstance(found, StoredBatch):
        origin = settings_of(store, found)["origin"]
    elif not (origin := Unpacker(store).column(found.settings).get("origin")) and (
        batch := store.batch(found.batch or "")
    ):
        return origin_of(store, batch)
    return origin if isinstance(origin, dict) and "file" in origin else None


def overview(store: Store, found: StoredRun | StoredBatch) -> dict[str, Any]:
    """A run or a batch as JSON values."""
    texts, origin = Unpacker(store), origin_of(store, found)
    first = found if isinstance(found, StoredRun) else next(store.runs_of(found), None)
    described = {
        "run_id": found.id,
        "status": "",
        "updated": time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(found.updated)),
        "flow": texts.column(first.flow) if first else "",
        "file": origin and origin["file"],
    }
    if isinstance(found, StoredRun):
        status = _status(store, found.status, found.owner)
        return described | {"status": status, "usage": found.usage.to_dict(), "task": _task(store, found)}
    by_owner, usage = store.tally(found)
    counts: Counter[str] = Counter()
    for (status, owner), count in by_owner.items():
        counts[_status(store, status, owner)] += count
    counts["not started"] += max((found.size or 0) - counts.total(), 0)
    status = "running" if store.is_live(found.owner) else min(+counts, key=_WORST_FIRST.index, default="completed")
    status = "cancelled" if status == "not started" else status
    return described | {"status": status, "usage": usage.to_dict(), "tasks": dict(+counts)}


def _status(store: Store, status: str, owner: str | None) -> str:
    return (
        "not started"
        if status == "waiting"
        else "killed"
        if status == "running" and not store.is_live(owner)
        else status
    )


def _task(store: Store, run: StoredRun) -> Any:
    texts = Unpacker(store)
    try:
        return plain(task_of(run, texts))
    except Unreadable:  # its class is in the program that ran it
        return texts.column(run.task)


def _summary(store: Store, run: StoredRun) -> dict[str, Any]:
    """`Result.to_dict()` as of the run's last ending, if it has had one."""
    return dict(Unpacker(store).column(run.summary)) if run.summary else {}


def listing(overviews: Sequence[dict[str, Any]]) -> str:
    rows = [("RUN", "STATUS", "UPDATED", "CALLS", "COST", "FLOW", "TASK")]
    for run in overviews:
        usage = run["usage"]
        flow = Path(run["file"]).name if run["file"] else run["flow"]
        task = _tally(run["tasks"]) if "tasks" in run else one_line(to_text(run["task"]), 40)
        cost = "?" if usage["cost"] is None else dollars(usage["cost"])
        rows.append(
            (
                one_line(run["run_id"]),
                run["status"],
                run["updated"][:16],
                str(usage["calls"]),
                cost,
                one_line(flow, 30),
                task,
            )
        )
    return table(rows)


def _tally(counts: dict[str, int]) -> str:
    return f"{sum(counts.values()):,} tasks: " + ", ".join(f"{count:,} {status}" for status, count in counts.items())


def run_named(store: Store, name: str) -> StoredRun:
    if isinstance(found := find_named(store, name), StoredRun):
        return found
    example = "".join(f", such as {run.id}" for run in islice(store.runs_of(found), 1))
    raise InputError(f"'{name}' is a batch. Name one of its runs{example}; `show --full` lists them.")


def trace_named(store: Store, name: str) -> Trace:
    if (trace := stored_trace(store, run := run_named(store, name))) is None:
        raise InputError(f"The run '{run.id}' has no trace, since no step of it has started.")
    return trace


def _members(store: Store, batch: StoredBatch, but: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
    for run in store.runs_of(batch, but):
        summary = _summary(store, run)
        described = {"run_id": run.id, "status": _status(store, run.status, run.owner), "task": _task(store, run)}
        yield described | {part: summary.get(part) for part in ("output", "error")}


def as_json(store: Store, name: str, *, in_full: bool) -> Iterator[str]:
    """The lines of `flowgraph show --json`. A batch's runs come one by one, since there may be millions."""
    found = find_named(store, name)
    described = overview(store, found)
    described["pending"] = [request.to_dict() | {"run_id": run_id} for run_id, request in pending_in(store, found)]
    if isinstance(found, StoredRun):
        trace = {"trace": stored_trace(store, found)} if in_full else {}
        yield as_json_text(_summary(store, found) | described | {"total_usage": described["usage"]} | trace)
        return
    line = as_json_text(described).removesuffix("\n}") + ',\n  "runs": ['
    for number, member in enumerate(_members(store, found)):
        yield line + "," * bool(number)
        line = "    " + as_json_text(member, indent=None)
    yield line + "\n  ]\n}"


def report(store: Store, name: str, store_option: str | None, *, in_full: bool) -> Iterator[str]:
    """The paragraphs of `flowgraph show`."""
    found = find_named(store, name)
    described = (_summary(store, found) if isinstance(found, StoredRun) else {}) | overview(store, found)
    facts = [
        ("Run", described["run_id"]),
        ("Status", described["status"] + (f" ({described['stop_reason']})" if described.get("stop_reason") else "")),
        ("Updated", described["updated"]),
        ("File", described["file"]),
        ("Flow", described["flow"]),
        ("Tasks", _tally(described["tasks"])) if "tasks" in described else ("Task", to_text(described["task"])),
        ("Usage", " · ".join(totals(Usage.from_dict(described["usage"])))),
        ("Kept", ", ".join(described.get("kept", ()))),
    ]
    yield table([(label, one_line(fact)) for label, fact in facts if fact])
    if isinstance(found, StoredBatch):
        yield from _tasks_listed(store, found, described["tasks"], in_full)
    else:
        yield from _steps_listed(store, found, in_full)
    if described.get("error"):
        yield f"Error\n{indented(described['error'])}"
    is_waiting = False
    for _, request in pending_in(store, found):
        is_waiting = True
        yield describe_request(request)
    if described.get("output") is not None:
        yield f"Output\n{indented(readable(described['output']))}"
    unfinished = described["status"] in ("killed", "cancelled", "failed")
    if described["file"] and (unfinished or described["status"] == "paused" or is_waiting):
        more = [] if unfinished else ["--approve", "ID"]
        yield f"To carry on: {command('resume', described['run_id'], store_option, *more)}"


def _tasks_listed(store: Store, batch: StoredBatch, counts: dict[str, int], in_full: bool) -> Iterator[str]:
    troubled = sum(count for status, count in counts.items() if status not in ("completed", "not started"))
    members = (
        _members(store, batch)
        if in_full
        else islice(_members(store, batch, ("completed", "waiting")), min(troubled, _MOST_STEPS))
    )
    while page := list(islice(members, _ROWS_A_TABLE)):
        rows = [(r["run_id"], r["status"], one_line(to_text(r["task"]), 40), one_line(r["error"] or "")) for r in page]
        yield table([("RUN", "STATUS", "TASK", "ERROR"), *rows]) + _more(0 if in_full else troubled - len(rows))


def _steps_listed(store: Store, run: StoredRun, in_full: bool) -> Iterator[str]:
    if trace := stored_trace(store, run):
        yield from _cut([("STEP", "STATUS", "TIME", "TOKENS", "OUTPUT"), *_steps(trace)], in_full)
        yield from _exchanges(trace) if in_full else ()
    if run.status == "running" and (kept := store.record_counts(run)):
        yield from _cut([("STEP", "RESULTS STORED"), *((one_line(step, 60), f"{n:,}") for step, n in kept)], in_full)


def _more(count: int) -> str:
    return f"\n… and {count:,} more, which --full shows." if count > 0 else ""


def _cut(rows: Sequence[Sequence[str]], in_full: bool) -> Iterator[str]:
    more = 0 if in_full else max(len(rows) - 1 - _MOST_STEPS, 0)
    yield table(rows[: len(rows) - more]) + _more(more)


def _steps(trace: Trace) -> Iterator[Sequence[str]]:
    for step, usage in zip(trace["steps"], usages(trace), strict=True):
        seconds = duration(step["ended"] - step["started"]) if "started" in step else ""
        said = step.get("error") or (to_text(step["output"]) if "output" in step else "")
        tokens = f"{usage.total_tokens:,}" if usage.calls else ""
        yield (
            _title(trace, step),
            step["status"],
            "stored" if step.get("replayed") else seconds,
            tokens,
            one_line(said, 60),
        )


def _title(trace: Trace, step: dict[str, Any]) -> str:
    return one_line(with_path(step["name"], trace["frames"][step["frame"]]["path"]), 60)


def _exchanges(trace: Trace) -> Iterator[str]:
    for step in trace["steps"]:
        for entry in step.get("log", ()):
            if entry["type"] == "prompt":
                parts = {role: prompt_text(trace, entry[role]) for role in ("system", "user")}
            elif entry["type"] == "reply":
                parts = {"reply": entry["text"]}
            else:
                parts = {entry["type"]: readable({key: value for key, value in entry.items() if key != "type"})}
            yield from (f"{_title(trace, step)}: {role}\n{indented(text)}" for role, text in parts.items() if text)
