"""Stored runs, listed and shown. A batch is its tasks' runs together."""

import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from flowgraph.cli.invocation import command
from flowgraph.cli.terminal import describe_request, indented, readable, table
from flowgraph.common.usage import Usage
from flowgraph.durable.approvals import pending_in
from flowgraph.durable.places import with_path
from flowgraph.render.text import dollars, duration, one_line, totals
from flowgraph.runs.trace import Trace, prompt_text, usages
from flowgraph.store.store import Store, StoredRun
from flowgraph.values.text import to_text
from flowgraph.workflow.inputs import InputError

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_WORST_FIRST = ("running", "killed", "cancelled", "failed", "paused", "stopped", "completed")
_MOST_STEPS = 60


def seconds_in(age: str) -> float:
    if not (found := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) *([smhdw])", age.strip().lower())):
        raise InputError(f"An age is a number with s, m, h, d or w, such as 30d, and '{age}' is not.")
    return float(found[1]) * _SECONDS[found[2]]


def find_runs(store: Store, name: str) -> list[StoredRun]:
    """The run of that id, or a batch's runs, oldest first. `last` is the one most recently worked on."""
    return _current(_all_runs(store, name))


def _all_runs(store: Store, name: str) -> list[StoredRun]:
    found = store.runs("id = ?", name) or store.runs("batch = ?", name)[::-1]
    if not found and name == "last" and (newest := newest_names(store, 1)):
        return _all_runs(store, newest[0])
    return found or [store.run(name)]  # which words the error


def _current(runs: list[StoredRun]) -> list[StoredRun]:
    """Without the rows that have since been taken out of a batch's file, or mended."""
    editions = [((latest_origin([run]) or {}).get("batch") or {}).get("edition") for run in runs]
    latest = editions[max(range(len(runs)), key=lambda number: runs[number].updated)]
    return [run for run, edition in zip(runs, editions, strict=True) if edition == latest]


def is_batch(runs: Sequence[StoredRun], name: str) -> bool:
    return runs[0].id != name and runs[0].batch is not None


def newest_names(store: Store, most: int) -> list[str]:
    query = "SELECT coalesce(batch, id) FROM runs GROUP BY 1 ORDER BY max(updated) DESC LIMIT ?"
    return [name for (name,) in store.execute(query, most)]


def latest_origin(runs: Sequence[StoredRun]) -> dict[str, Any] | None:
    origin = max(runs, key=lambda run: run.updated).settings.get("origin")
    return origin if isinstance(origin, dict) and "file" in origin else None


def overview(store: Store, name: str) -> dict[str, Any]:
    """A run or a batch as JSON values."""
    runs = _current(paid_for := _all_runs(store, name))
    first, origin, batch = runs[0], latest_origin(runs), is_batch(runs, name)
    run_id = (first.batch if batch else None) or first.id
    counts = Counter(_status(store, run) for run in runs)
    described = {
        "run_id": run_id,
        "status": min(counts, key=_WORST_FIRST.index),
        "updated": time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(max(run.updated for run in runs))),
        "flow": first.flow,
        "file": origin and origin["file"],
        "usage": sum(map(store.usage, paid_for), Usage()).to_dict(),
    }
    if not batch:
        return described | {"task": first.task}
    if origin and origin["batch"] and (unstarted := origin["batch"]["size"] - len(runs)) > 0:
        counts["not started"] = unstarted
        described["status"] = "cancelled" if described["status"] in ("completed", "stopped") else described["status"]
    return described | {"tasks": dict(counts)} | ({"status": "running"} if store.is_live(run_id) else {})


def _status(store: Store, run: StoredRun) -> str:
    return "killed" if run.status == "running" and not store.is_live(run.id) else run.status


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


def trace_named(store: Store, name: str) -> Trace:
    runs = find_runs(store, name)
    if is_batch(runs, name):
        raise InputError(f"'{name}' is a batch. Name one of its runs, such as {runs[0].id}; `show --full` lists them.")
    if (trace := store.trace(runs[0])) is None:
        raise InputError(f"The run '{runs[0].id}' has no trace yet: it is running, or was killed and not resumed.")
    return trace


def details(store: Store, name: str, *, in_full: bool = False) -> dict[str, Any]:
    runs, described = find_runs(store, name), overview(store, name)
    pending = [request.to_dict() | {"run_id": run.id} for run in runs for request in pending_in(store, run)]
    if "tasks" not in described:
        current = {"total_usage": described["usage"], "pending": pending}  # the summary's are as of its last ending
        return runs[0].summary | described | current | ({"trace": store.trace(runs[0])} if in_full else {})
    members = [
        {"run_id": run.id, "status": _status(store, run), "task": run.task}
        | {part: run.summary.get(part) for part in ("output", "error")}
        for run in runs
    ]
    return described | {"runs": members, "pending": pending}


def report(store: Store, name: str, store_option: str | None, *, in_full: bool) -> Iterator[str]:
    """The paragraphs of `flowgraph show`."""
    runs, described = find_runs(store, name), details(store, name)
    facts = [
        ("Run", described["run_id"]),
        ("Status", described["status"] + (f" ({described['stop_reason']})" if described.get("stop_reason") else "")),
        ("Updated", described["updated"]),
        ("File", described["file"]),
        ("Flow", described["flow"]),
        ("Tasks", _tally(described["tasks"])) if "tasks" in described else ("Task", to_text(described["task"])),
        ("Usage", " · ".join(totals(Usage.from_dict(described["usage"])))),
    ]
    yield table([(label, one_line(fact)) for label, fact in facts if fact])
    if "tasks" in described:
        listed = [run for run in described["runs"] if in_full or run["status"] != "completed"]
        rows = [
            (r["run_id"], r["status"], one_line(to_text(r["task"]), 40), one_line(r["error"] or "")) for r in listed
        ]
        yield from _cut([("RUN", "STATUS", "TASK", "ERROR"), *rows], in_full) if rows else ()
    elif trace := store.trace(runs[0]):
        yield from _cut([("STEP", "STATUS", "TIME", "TOKENS", "OUTPUT"), *_steps(trace)], in_full)
        yield from _exchanges(trace) if in_full else ()
    if "tasks" not in described and runs[0].status == "running" and (kept := store.record_counts(runs[0])):
        yield from _cut([("STEP", "RESULTS STORED"), *((one_line(step, 60), f"{n:,}") for step, n in kept)], in_full)
    if described.get("error"):
        yield f"Error\n{indented(described['error'])}"
    yield from (describe_request(request) for run in runs for request in pending_in(store, run))
    if described.get("output") is not None:
        yield f"Output\n{indented(readable(described['output']))}"
    unfinished = described["status"] in ("killed", "cancelled", "failed")
    if described["file"] and (unfinished or described["status"] == "paused" or described["pending"]):
        more = [] if unfinished else ["--approve", "ID"]
        yield f"To carry on: {command('resume', described['run_id'], store_option, *more)}"


def _cut(rows: Sequence[Sequence[str]], in_full: bool) -> Iterator[str]:
    more = 0 if in_full else max(len(rows) - 1 - _MOST_STEPS, 0)
    yield table(rows[: len(rows) - more]) + (f"\n… and {more:,} more, which --full shows." if more else "")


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
