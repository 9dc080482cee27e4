"""A run as a table."""

from collections import Counter
from typing import Any

from flowgraph.render.timing import critical_path
from flowgraph.runs.trace import Trace, step_keys
from flowgraph.runtime.usage import Usage


def rows_of(trace: Trace) -> list[dict[str, Any]]:
    """Usage is each step's own, and none for a block, so that a column's sum counts no call twice."""
    critical, unused = set(critical_path(trace)), Usage().to_dict()
    rows: list[dict[str, Any]] = []
    for number, (key, step) in enumerate(zip(step_keys(trace), trace["steps"], strict=True)):
        frame, log = trace["frames"][step["frame"]], step.get("log", ())
        logged = Counter(entry["type"] for entry in log)
        rows.append(
            {
                "key": key,
                "step": step["name"],
                "kind": step["kind"],
                "path": tuple(frame["path"]),
                "item": frame.get("item", None if frame["owner"] is None else rows[frame["owner"]]["item"]),
                "status": step["status"],
                "started": step.get("started"),
                "seconds": round(step["ended"] - step["started"], 6) if "started" in step else None,
                "critical": number in critical,
                "model": next((entry["model"] for entry in log if entry["type"] == "prompt"), None),
                **step.get("usage", unused),
                "tool_calls": logged["tool_call"],
                "retries": logged["retry"],
                "replayed": "replayed" in step,
                "output": step.get("output"),
                "error": step.get("error"),
            }
        )
    return rows
