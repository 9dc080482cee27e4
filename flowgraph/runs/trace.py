"""What ran, as plain data. Results, the store, diagrams and the viewer all read this one form.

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

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from flowgraph.common.usage import Usage

if TYPE_CHECKING:
    import networkx as nx

    from flowgraph.compiler.graph import Body
    from flowgraph.runtime.frame import Frame
    from flowgraph.runtime.job import Job

Trace = dict[str, Any]


def trace_of(root: Frame, **facts: Any) -> Trace:
    jobs = list(root.walk())
    frames = [root, *(frame for job in jobs for frame in job.frames)]
    numbers: dict[Job | Frame | None, int] = {job: n for n, job in enumerate(jobs)}
    numbers.update({frame: n for n, frame in enumerate(frames)})
    texts: dict[str, int] = {}
    links: dict[tuple[int | None, int], int] = {}

    def link(parts: Iterable[str]) -> int | None:
        last = None
        for part in parts:
            last = links.setdefault((last, texts.setdefault(part, len(texts))), len(links))
        return last

    steps = []
    for job in jobs:
        step = _step(job, numbers, root.run.top.started)
        if job.log:
            step["log"] = [
                entry | {"system": link([entry["system"]]), "user": link(entry["user"])}
                if entry["type"] == "prompt"
                else entry
                for entry in job.log
            ]
        steps.append(step)
    described = [_frame(frame, numbers) for frame in frames]
    return {**facts, "task": root.task, "steps": steps, "frames": described, "texts": [*texts], "links": [*links]}


def _step(job: Job, numbers: dict[Job | Frame | None, int], zero: float) -> dict[str, Any]:
    node, siblings = job.node, job.frame.jobs
    status = job.status
    unstarted = "waiting" if job.frame.status == "paused" else "skipped"
    step = {
        "name": node.name,
        "id": node.id,
        "kind": node.step.kind,
        "frame": numbers[job.frame],
        "parents": [numbers[siblings[parent.index]] for parent in node.parents],
        "status": unstarted if status in ("waiting", "queued") else "cancelled" if status == "running" else status,
    }
    if job.started is not None:
        step["started"] = round(job.started - zero, 6)
        step["ended"] = round((job.started if job.ended is None else job.ended) - zero, 6)
    if job.cause in numbers:
        step["cause"] = numbers[job.cause]
    if node.step.head:
        step["head"] = node.step.head
    if node.heading:
        step["heading"] = node.heading
    if len(node.step.arms) > 1 and job.frames:
        step["arms"] = {arm.title or arm.nodes[0].name: _gist(arm) for arm in node.step.arms}
    if status == "completed" and not node.step.exports:
        step["output"] = job.value
    if job.usage.calls:
        step["usage"] = job.usage.to_dict()
    if job.failure:
        step["error"] = job.failure.error
    if job.truncated:
        step["truncated"] = True
    if job.replayed:
        step["replayed"] = True
    return step


def _gist(arm: Body) -> str:
    return arm.order[0].name + " …" * (len(arm.nodes) > 1)


def _frame(frame: Frame, numbers: dict[Job | Frame | None, int]) -> dict[str, Any]:
    described: dict[str, Any] = {"owner": numbers.get(frame.owner), "path": frame.path, "status": frame.status}
    if frame.body.title:
        described["title"] = frame.body.title
    if frame.body.item_name and frame.item:
        described["item"] = frame.item.value
        if frame.item.sources:
            described["sources"] = [numbers[source] for source in frame.item.sources]
    if frame.previous in numbers:
        described["previous"] = numbers[frame.previous]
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
