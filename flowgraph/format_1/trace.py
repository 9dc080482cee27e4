"""The trace that 0.1 stored when a run last ended. It tells what a step gave, whatever has been edited since."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

from flowgraph.format_1.keys import starts_stored_run
from flowgraph.format_1.values import plain, to_json
from flowgraph.runtime.scheduler import Frame, Job

_BLOCKS = ("each", "route", "loop", "try")

Traced = dict[str, Any]


class OldTrace:
    """A step is found by the steps that it ran inside, its items, its path and its name.

    Blocks do not count, so it is found also after an edit has wrapped it in `try`. Equal ones go by their order.
    """

    def __init__(self, trace: dict[str, Any], outputs: dict[str, Any]) -> None:
        self.steps: list[Traced] = trace["steps"]
        self._frames: list[Traced] = trace["frames"]
        for number, output in outputs.items():
            self.steps[int(number)]["output"] = output
        self._by_address: dict[Hashable, list[Traced]] = {}

    def match(self, jobs: Iterable[Job]) -> dict[Job, Traced]:
        """The jobs are in written order."""
        if not self._by_address:
            self._index()
        matched, seen, contexts = {}, Counter[Hashable](), dict[Frame, tuple[str, ...]]()
        for job in jobs:
            address = _context_of(job.frame, contexts), job.frame.path, job.node.name
            if seen[address] < len(alike := self._by_address.get(address, [])):
                matched[job] = alike[seen[address]]
            seen[address] += 1
        return matched

    def _index(self) -> None:
        contexts: dict[int, tuple[str, ...]] = {0: ()}
        for step in self.steps:
            frame = self._frames[step["frame"]]
            if step["frame"] not in contexts:
                owner = self.steps[frame["owner"]]
                context = contexts[owner["frame"]] + (owner["name"],) * (owner["kind"] not in _BLOCKS)
                if owner["kind"] == "agent" and frame["status"] == "completed":
                    context += ("",)  # that tool call is replayed, so no job will stand for this step
                contexts[step["frame"]] = context + ((to_json(frame["item"]),) if "item" in frame else ())
            self._by_address.setdefault((contexts[step["frame"]], tuple(frame["path"]), step["name"]), []).append(step)

    def inside_unfinished_calls(self) -> list[Traced]:
        """The steps of the runs that were started by a function or a tool that did not finish."""
        inside: set[int] = set()
        for step in self.steps:
            frame = self._frames[step["frame"]]
            if frame["owner"] is not None:
                owner = self.steps[frame["owner"]]
                is_call = owner["kind"] == "function" or (owner["kind"] == "agent" and frame["status"] != "completed")
                if owner["frame"] in inside or (is_call and owner["status"] != "completed"):
                    inside.add(step["frame"])
        return [step for step in self.steps if step["frame"] in inside]


def logged(step: Traced, kind: str) -> list[Traced]:
    return [entry for entry in step.get("log", ()) if entry["type"] == kind]


def _context_of(frame: Frame, known: dict[Frame, tuple[str, ...]]) -> tuple[str, ...]:
    if (owner := frame.owner) is None or starts_stored_run(frame):
        return ()
    if frame not in known:
        item = (to_json(plain(frame.item.value)),) if frame.body.item_name and frame.item else ()
        known[frame] = _context_of(owner.frame, known) + (owner.node.name,) * (not owner.node.step.exports) + item
    return known[frame]
