"""What ran, as plain data, made from a run's entries. Results, diagrams and the viewer all read this one form.

    {"run_id", "status", "flow", "task", "output", "error", "seconds",
     "steps": [...], "frames": [...], "texts": [...], "links": [...]}

A frame is one run of a body: `owner` (a step's number), `path`, `status`, and where they apply `title` (the arm),
`item`, `previous` (a frame's number) and `sources` (the frames that its item came from).
A step has `name`, `id` (unique in its frame), `kind`, `frame`, `parents` and `status`, and where they apply `head`
(a block as written, without its bodies), `heading` (its `arguments` and `options`, which a format 1 store lacks),
`started`, `ended`, `cause` (the step whose end let it start), `usage` (its own), `output`, `error`, `truncated`,
`replayed`, `log` and `arms` (a block's choices, taken or not, each with its first step). Steps and frames are numbered
by their place in the lists, which are in written order, a block before its contents.

Prompts repeat earlier outputs, so a logged prompt is a number in `links`, each `[link before, number in texts]`.
That keeps a trace linear in the outputs; `prompt_text` gives the text back.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from flowgraph.runtime.events import Entry
from flowgraph.runtime.scheduler import Frame
from flowgraph.runtime.usage import Usage

if TYPE_CHECKING:
    import networkx as nx

Trace = dict[str, Any]

_LOGGED = frozenset({"prompt", "reply", "approval", "tool_call", "retry", "handoff"})
_NOT_IN_LOG = frozenset({"at", "seq", "number", "frame", "step", "kind", "path"})


def entries_of(frame: Frame) -> Iterator[Entry]:
    """The entries that a listener heard, or would have. A run that nobody listens to does not pay for making them."""
    yield frame.opening()
    for job in frame.jobs:
        if job.started is not None:
            yield job.opening()
            yield from job.log
            for inner in job.frames:
                yield from entries_of(inner)
            if job.status != "running":
                yield job.closing(job.status)
    yield frame.closing()


@dataclass(slots=True)
class _Heard:
    """What the entries said of one frame."""

    opening: Entry
    status: str = "running"
    of_step: dict[int, list[Entry]] = field(default_factory=dict)  # by the step's number


def trace_of(run_id: str, entries: Iterable[Entry], unended: str = "cancelled") -> Trace:
    """The trace of one call of a run. `unended` is the status of what the entries do not see to its end."""
    trace: Trace = {"run_id": run_id, "status": unended, "seconds": 0.0, "output": None, "error": None}
    heard: dict[int, _Heard] = {}
    for entry in entries:
        trace["seconds"] = entry.get("at", trace["seconds"])
        match entry["type"]:
            case "run_start":
                trace |= {"flow": entry["flow"], "task": entry["task"]}
            case "run_end":
                trace |= {name: entry[name] for name in ("status", "seconds", "output", "error")}
            case "frame_start":
                heard[entry["frame"]] = _Heard(entry)
            case _ if entry["frame"] not in heard:  # a full disk took the entries that opened it
                pass
            case "frame_end":
                heard[entry["frame"]].status = entry["status"]
            case _:
                heard[entry["frame"]].of_step.setdefault(entry["number"], []).append(entry)
    return trace | _Builder(list(heard.values()), unended).parts


class _Builder:
    """Puts frames and steps in written order, a block before its contents, and numbers them so."""

    def __init__(self, heard: list[_Heard], unended: str) -> None:
        self._unended = unended
        self._opened_by: dict[int, list[_Heard]] = {}
        for frame in heard[1:]:
            self._opened_by.setdefault(frame.opening["owner"], []).append(frame)
        for opened in self._opened_by.values():
            if "item" in opened[0].opening:  # items that are handed on one by one start in any order
                opened.sort(key=lambda frame: frame.opening["path"])
        steps = [step for root in heard[:1] for step in self._walk(root)]
        frames = [*heard[:1], *(frame for _, number in steps for frame in self._opened_by.get(number, ()))]
        self._steps = {number: place for place, (_, number) in enumerate(steps)}
        self._frames = {frame.opening["frame"]: place for place, frame in enumerate(frames)}
        self._texts: dict[str, int] = {}
        self._links: dict[tuple[int | None, int], int] = {}
        self.parts = {"steps": [self._step(*step) for step in steps], "frames": list(map(self._frame, frames))}
        self.parts |= {"texts": [*self._texts], "links": [*self._links]}  # type: ignore[list-item]

    def _walk(self, frame: _Heard) -> Iterator[tuple[_Heard, int]]:
        first = frame.opening["frame"]
        for number in range(first, first + len(frame.opening["steps"])):
            yield frame, number
            for inner in self._opened_by.get(number, ()):
                yield from self._walk(inner)

    def _step(self, frame: _Heard, number: int) -> dict[str, Any]:
        first = frame.opening["frame"]
        written = frame.opening["steps"][number - first]
        may_start = frame.status == "paused" or frame.status == self._unended == "running"
        step: dict[str, Any] = written | {
            "frame": self._frames[first],
            "parents": [self._steps[first + parent] for parent in written["parents"]],
            "status": "waiting" if may_start else "skipped",
        }
        if number not in self._opened_by:
            step.pop("arms", None)
        for entry in frame.of_step.get(number, ()):
            kind, at = entry["type"], round(entry["at"], 6)
            if kind == "step_start":
                step |= {"status": self._unended, "started": at, "ended": at}
                if entry.get("cause") in self._steps:
                    step["cause"] = self._steps[entry["cause"]]
            elif kind in ("step_end", "step_cut"):
                names = ("status", "usage", "error", "truncated", "replayed", *["output"] * ("block" not in entry))
                step |= {"ended": at, **{name: entry[name] for name in names if name in entry}}
            elif kind in _LOGGED and (kind != "retry" or "error" in entry):
                step.setdefault("log", []).append(self._logged(entry))
        return step

    def _logged(self, entry: Entry) -> dict[str, Any]:
        logged = {name: value for name, value in entry.items() if name not in _NOT_IN_LOG} | {"time": entry["at"]}
        if entry["type"] == "prompt":
            logged |= {"system": self._link([entry["system"]]), "user": self._link(entry["user"])}
        return logged

    def _link(self, parts: Iterable[str]) -> int | None:
        last = None
        for part in parts:
            last = self._links.setdefault((last, self._texts.setdefault(part, len(self._texts))), len(self._links))
        return last

    def _frame(self, frame: _Heard) -> dict[str, Any]:
        opening = frame.opening
        status = self._unended if frame.status == "running" else frame.status
        described = {"owner": self._steps.get(opening.get("owner", -1)), "path": opening["path"], "status": status}
        described |= {name: opening[name] for name in ("title", "item") if name in opening}
        if "sources" in opening:
            described["sources"] = [self._frames[source] for source in opening["sources"]]
        if opening.get("previous") in self._frames:
            described["previous"] = self._frames[opening["previous"]]
        return described


def prompt_text(trace: Trace, link: int | None) -> str:
    parts = []
    while link is not None:
        link, text = trace["links"][link]
        parts.append(trace["texts"][text])
    return "".join(reversed(parts))


def usages(trace: Trace) -> list[Usage]:
    """For each step, what it and all inside it used."""
    steps, frames = trace["steps"], trace["frames"]
    totals = [Usage.from_dict(step["usage"]) if "usage" in step else Usage() for step in steps]
    for number in reversed(range(len(steps))):
        if totals[number].calls and (owner := frames[steps[number]["frame"]]["owner"]) is not None:
            totals[owner] += totals[number]
    return totals


def step_keys(trace: Trace) -> list[str]:
    """A unique name for each step, such as `each[3]/find`."""
    keys: list[str] = []
    prefixes: dict[int, str] = {0: ""}
    opened: dict[int, int] = {}
    for step in trace["steps"]:
        if step["frame"] not in prefixes:
            owner = trace["frames"][step["frame"]]["owner"]
            opened[owner] = opened.get(owner, -1) + 1
            prefixes[step["frame"]] = f"{keys[owner]}[{opened[owner]}]/"
        keys.append(prefixes[step["frame"]] + step["id"])
    return keys


def graph_of(trace: Trace) -> nx.DiGraph[str]:
    """The DAG that ran. A block leads to the first steps of its frames, whose last steps lead to what follows it."""
    import networkx as nx

    steps, frames, keys = trace["steps"], trace["frames"], step_keys(trace)
    last: list[set[int]] = [set() for _ in frames]
    for number, step in enumerate(steps):
        last[step["frame"]].add(number)
    for step in steps:
        last[step["frame"]].difference_update(step["parents"])
    followed = {frame.get("previous") for frame in frames}
    final_frames: dict[int, list[int]] = {}
    for number, frame in enumerate(frames):
        if number not in followed:
            final_frames.setdefault(frame["owner"], []).append(number)

    def exits(number: int) -> list[int]:
        inside = [end for frame in final_frames.get(number, ()) for inner in last[frame] for end in exits(inner)]
        return inside or [number]

    graph: nx.DiGraph[str] = nx.DiGraph()
    for key, step, usage in zip(keys, steps, usages(trace), strict=True):
        frame = frames[step["frame"]]
        facts = {name: step.get(name) for name in ("name", "kind", "status", "started", "ended", "output", "error")}
        facts |= {flag: flag in step for flag in ("truncated", "replayed")}
        block = None if frame["owner"] is None else keys[frame["owner"]]
        graph.add_node(key, **facts, usage=usage, path=tuple(frame["path"]), item=frame.get("item"), block=block)
        before = step["parents"] or (last[frame["previous"]] if "previous" in frame else ())
        graph.add_edges_from((keys[end], key) for parent in before for end in exits(parent))
        if not before and block is not None:
            graph.add_edge(block, key)
    return graph
