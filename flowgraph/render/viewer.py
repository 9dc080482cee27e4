"""The run viewer: one page from viz/, filled with a run. All wording is done here, and the script only shows it."""

import base64
import hashlib
import html
import json
import re
from collections.abc import Iterator
from typing import Any

from flowgraph.render import DrawError
from flowgraph.render.images import to_svg
from flowgraph.render.run_picture import run_picture, run_totals
from flowgraph.render.text import MARKS, dollars, duration, one_line, printable, shown, spending
from flowgraph.render.theme import asset, palette, recolouring
from flowgraph.render.timing import critical_path
from flowgraph.runs.trace import Trace, usages
from flowgraph.runtime.events import with_path
from flowgraph.runtime.usage import Usage

Section = tuple[str, int, str]  # a heading, a link to its text, and a tone


def viewer_page(trace: Trace) -> str:
    picture = run_picture(trace)
    picture.caption.clear()  # the page's header has it
    try:
        diagram = to_svg(picture, "light")
    except DrawError as error:
        diagram = f'<p class="empty">{html.escape(str(error))}</p>'
    data = _Data(trace).describe() | {"boxes": {box.id: box.steps for box in picture.walk() if box.steps}}
    script = asset("viewer.js")
    fields = {
        "title": html.escape(one_line(trace["run_id"])),
        "style": _colours() + asset("viewer.css"),
        "diagram": diagram,
        "data": json.dumps(data, separators=(",", ":"), ensure_ascii=False).replace("<", "\\u003c"),
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda field: fields[field[1]], asset("viewer.html"))


def _colours() -> str:
    def variables(name: str) -> str:
        return f"color-scheme:{name};" + "".join(f"--{role}:{colour};" for role, colour in palette(name).items())

    by_variable = recolouring("#graph", {role: f"var(--{role})" for role in palette("light")})
    return f":root{{{variables('light')}}}:root.dark{{{variables('dark')}}}{by_variable}\n"


class _Data:
    """Every text is kept once, in the trace's own chains of links, which keeps the page linear in the outputs."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._texts: dict[str, int] = {text: number for number, text in enumerate(trace["texts"])}
        self._links: list[Any] = list(trace["links"])

    def describe(self) -> dict[str, Any]:
        trace, critical = self._trace, set(critical_path(self._trace))
        steps: list[dict[str, Any]] = []
        for number, (step, usage) in enumerate(zip(trace["steps"], usages(trace), strict=True)):
            owner = trace["frames"][step["frame"]]["owner"]
            depth = 0 if owner is None else steps[owner]["depth"] + 1
            steps.append(self._step(step, usage) | {"depth": depth, "critical": number in critical})
        parts = [("Error", "error", "failed"), ("Task", "task", ""), ("Output", "output", ""), ("Flow", "flow", "")]
        sections = [self._section(title, trace[key], tone) for title, key, tone in parts if trace.get(key) is not None]
        run = {"name": "The run", "kind": one_line(trace["run_id"]), "status": trace["status"], "sections": sections}
        return {
            "run": run | {"facts": [], "related": [], "totals": " · ".join(run_totals(trace))},
            "seconds": trace["seconds"],
            "marks": MARKS,
            "steps": steps,
            "texts": [printable(text) for text in self._texts],
            "links": self._links,
        }

    def _section(self, title: str, value: Any, tone: str = "") -> Section:
        self._links.append((None, self._texts.setdefault(shown(value, indent=2), len(self._texts))))
        return one_line(title), len(self._links) - 1, tone

    def _step(self, step: dict[str, Any], usage: Usage) -> dict[str, Any]:
        frame = self._trace["frames"][step["frame"]]
        time = duration(step["ended"] - step["started"]) if "started" in step else ""
        related = [("Inside", frame["owner"]), ("Started by", step.get("cause"))]
        related += [("After", parent) for parent in step["parents"][:20] if parent != step.get("cause")]
        return {
            "name": with_path(one_line(step["name"]), frame["path"]),
            "kind": step["kind"],
            "status": step["status"],
            "span": (step["started"], step["ended"]) if time else None,
            "time": time,
            "spent": " · ".join(spending(usage)),
            "hint": one_line(step.get("head", "").removeprefix(step["name"]) or shown(frame.get("item", "")), 60),
            "facts": list(_facts(step, usage, time)),
            "related": [(how, other) for how, other in related if other is not None],
            "sections": list(self._sections(step, frame)),
        }

    def _sections(self, step: dict[str, Any], frame: dict[str, Any]) -> Iterator[Section]:
        if "error" in step:
            yield self._section("Error", step["error"], "failed")
        if "item" in frame:
            yield self._section("Item", frame["item"])
        replies = []
        for entry in step.get("log", ()):
            yield from self._logged(entry)
            replies += [entry["text"]] if entry["type"] == "reply" else []
        if "output" in step and replies[-1:] != [shown(step["output"])]:
            yield self._section("Output", step["output"])

    def _logged(self, entry: dict[str, Any]) -> Iterator[Section]:
        match entry["type"]:
            case "prompt":
                if self._trace["texts"][self._links[entry["system"]][1]]:
                    yield "System prompt", entry["system"], "sent"
                yield ("Prompt", entry["user"], "sent") if entry["user"] is not None else self._section("Prompt", "")
            case "reply":
                if entry["text"] or not entry["tool_calls"]:
                    yield self._section("Reply", entry["text"])
                for call in entry["tool_calls"]:
                    yield self._section(f"Tool call: {call['name']}", call["arguments"], "tool")
            case "tool_call":
                yield self._section(f"Tool result: {entry['tool']}", entry["output"], "tool")
                if entry["error"]:
                    yield self._section(f"Tool error: {entry['tool']}", entry["error"], "failed")
            case "retry":
                yield self._section(f"Retry at {duration(entry['time'])}", entry["error"], "failed")
            case "handoff":
                yield self._section(f"Handoff to {entry['target']}", entry["message"], "tool")
            case kind:
                yield self._section(kind.capitalize(), {k: v for k, v in entry.items() if k not in ("type", "time")})


def _facts(step: dict[str, Any], usage: Usage, time: str) -> Iterator[tuple[str, str]]:
    if "head" in step:
        yield "Block", one_line(step["head"])
    for model in {entry["model"] for entry in step.get("log", ()) if entry["type"] == "prompt"}:
        yield "Model", one_line(model)
    if time:
        yield "Time", f"{time}, starting at {duration(step['started'])}"
    if usage.calls:
        cached = f" ({usage.cached_tokens:,} cached)" * bool(usage.cached_tokens)
        reasoning = f" ({usage.reasoning_tokens:,} reasoning)" * bool(usage.reasoning_tokens)
        yield "Calls", f"{usage.calls:,}"
        yield "Tokens", f"{usage.input_tokens:,} in{cached}, {usage.output_tokens:,} out{reasoning}"
        yield "Cost", dollars(usage.cost)
    if "replayed" in step:
        yield "Replayed", "from the store or the cache"
    if "truncated" in step:
        yield "Truncated", "at its max_tokens"
