"""The outline of a run. The frames of a block are laid over one another, so that its size follows the flow's."""

from collections import Counter, defaultdict
from functools import partial
from itertools import pairwise
from typing import Any

from flowgraph.compiler.heading import Heading, heading_of
from flowgraph.render.outline import Arm, Facts, Inside, Part
from flowgraph.render.text import counted, one_line, shown
from flowgraph.render.timing import critical_path
from flowgraph.runs.trace import Trace, usages
from flowgraph.runtime.events import with_path
from flowgraph.syntax import ast, parse

_MOST_LANES = 3
_MOST_VARIANTS = 6  # of the plans, or the runs started by code, that one part stands for
_FRAME_NOUNS = {"each": "item", "loop": "round", "swarm": "turn"}
_EVENTS = {"retry": "retry", "tool_call": "tool call"}


class RunOutline:
    def __init__(self, trace: Trace, fold: bool) -> None:
        self._steps: list[dict[str, Any]] = trace["steps"]
        self._frames: list[dict[str, Any]] = trace["frames"]
        self._fold = fold
        self._usages = usages(trace)
        self._members: list[list[int]] = [[] for _ in self._frames]
        for number, step in enumerate(self._steps):
            self._members[step["frame"]].append(number)
        self._opened: defaultdict[int, list[int]] = defaultdict(list)
        for number, frame in enumerate(self._frames):
            self._opened[frame["owner"]].append(number)
        self._critical = {number: {place} for place, number in enumerate(critical_path(trace))}
        self._troubled = {n for n, step in enumerate(self._steps) if step["status"] in ("failed", "paused", "stopped")}
        self._passing_on: set[int] = set()  # blocks whose error is that of a step inside
        for number in reversed(range(len(self._steps))):
            if (owner := self._frames[self._steps[number]["frame"]]["owner"]) is not None:
                self._tell_owner(number, owner)

    def _tell_owner(self, number: int, owner: int) -> None:
        if number in self._critical:
            self._critical.setdefault(owner, set()).update(self._critical[number])
        if number in self._troubled:
            self._troubled.add(owner)
            if self._steps[number].get("error") == self._steps[owner].get("error"):
                self._passing_on.add(owner)

    def parts(self, frames: list[int]) -> list[Part]:
        """`frames` are runs of one body."""
        first = self._members[frames[0]]
        columns = zip(*(self._members[frame] for frame in frames), strict=True)
        parts = {column[0]: self._part(column) for column in columns}
        for number in first:
            parts[number].parents = [parts[parent] for parent in self._steps[number]["parents"]]
        return list(parts.values())

    def _part(self, numbers: tuple[int, ...]) -> Part:
        first, facts = self._steps[numbers[0]], Facts(steps=list(numbers))
        for number in numbers:
            step = self._steps[number]
            facts.statuses[step["status"]] += 1
            if "started" in step and "replayed" not in step:  # a replay's time says nothing of the work
                facts.seconds.append(step["ended"] - step["started"])
            if self._usages[number].calls:
                facts.usage += self._usages[number]
            if "error" in step and number not in self._passing_on:
                facts.errors[number] = self._place(step), step["error"]
            facts.critical.update(self._critical.get(number, ()))
            facts.troubled |= number in self._troubled
            for event in (_EVENTS.get(entry["type"]) for entry in step.get("log", ())):
                if event:
                    facts.events[event] += 1
            for flag in ("replayed", "truncated"):
                if flag in step:
                    facts.events[flag] += 1
        inside = partial(self._inside, numbers) if any(number in self._opened for number in numbers) else None
        return Part(first["name"], first["kind"], _heading(first), inside=inside, facts=facts, many=len(numbers) > 1)

    def _place(self, step: dict[str, Any]) -> str:
        frame = self._frames[step["frame"]]
        return with_path(step["name"], frame["path"]) + (f" {shown(frame['item'])}" if "item" in frame else "")

    def _inside(self, numbers: tuple[int, ...]) -> Inside:
        block = self._steps[numbers[0]]
        kind, opened = block["kind"], [self._opened.get(number, []) for number in numbers]
        count = sum(map(len, opened))
        note = counted(count, _FRAME_NOUNS[kind]) if kind in _FRAME_NOUNS else ""
        if kind == "each" and (not self._fold or (len(numbers) == 1 and self._is_narrow(opened[0]))):
            return Inside([self._lane(frame) for frames in opened for frame in frames], note)
        bodies: dict[Any, list[int]] = {}
        for frames in opened:
            for place, frame in enumerate(frames):
                # A lead's two turns look alike, and are told apart by their place.
                bodies.setdefault((place if kind == "plan" else 0, self._shape(frame)), []).append(frame)
        if kind == "plan":
            return self._plan(bodies)
        groups = list(bodies.values())
        if kind in ("agent", "function"):
            groups, note = self._some_of(groups, "flows")
        arms = [Arm(self.parts(frames), self._frames[frames[0]].get("title", "")) for frames in groups]
        if kind == "swarm":
            silent = [name for name in block.get("arms", ()) if name not in {arm.parts[0].name for arm in arms}]
            return Inside(arms + [Arm([_unused(name, "agent")]) for name in silent], note, self._handoffs(opened))
        written: dict[str, str] = block.get("arms", {})
        taken, order = {arm.title for arm in arms}, {title: place for place, title in enumerate(written)}
        arms += [Arm([_unused(name, "step")], title) for title, name in written.items() if title not in taken]
        return Inside(sorted(arms, key=lambda arm: order.get(arm.title, 0)), note)

    def _is_narrow(self, frames: list[int]) -> bool:
        steps = self._members[frames[0]]
        return len(frames) <= _MOST_LANES and len(steps) <= 3 and not any("head" in self._steps[n] for n in steps)

    def _lane(self, frame: int) -> Arm:
        parts = self.parts([frame])
        for part in parts:
            if not part.parents:
                part.notes.append(one_line(f"item: {shown(self._frames[frame].get('item'))}", 32))
        return Arm(parts)

    def _shape(self, frame: int) -> tuple[Any, ...]:
        members = self._members[frame]
        steps = [self._steps[number] for number in members]
        return self._frames[frame].get("title"), *((step["id"], step.get("head")) for step in steps)

    def _some_of(self, groups: list[list[int]], noun: str) -> tuple[list[list[int]], str]:
        """A few of the bodies, those that went wrong first, and a note if any are left out."""
        if not self._fold or len(groups) <= _MOST_VARIANTS:
            return groups, ""
        ranked = sorted(groups, key=lambda frames: all(self._frames[n]["status"] == "completed" for n in frames))
        return ranked[:_MOST_VARIANTS], f"{_MOST_VARIANTS} of {len(groups):,} {noun} shown"

    def _plan(self, bodies: dict[Any, list[int]]) -> Inside:
        """The lead's first turn, each plan that it wrote, and its answer."""
        turns = [[frames for (place, _), frames in bodies.items() if place == turn] for turn in range(3)]
        turns[1], note = self._some_of(turns[1], "plans")
        parts: list[Part] = []
        last: list[Part] = []
        for role, groups in zip((["writes a plan"], [], ["answers"]), turns, strict=True):
            turn = [part for frames in groups for part in self.parts(frames)]
            followed = {parent for part in turn for parent in part.parents}
            for part in turn:
                part.parents, part.notes = part.parents or last, role
            parts += turn
            last = [part for part in turn if part not in followed]
        return Inside([Arm(parts)], note)

    def _handoffs(self, opened: list[list[int]]) -> dict[tuple[str, str], str]:
        taken: dict[tuple[str, str], list[int]] = {}
        for frames in opened:
            names = [self._steps[self._members[frame][0]]["name"] for frame in frames]
            for number, pair in enumerate(pairwise(names), 1):
                taken.setdefault(pair, []).append(number)
        return {
            pair: f"handoff {', '.join(map(str, numbers))}"
            if len(opened) == 1 and len(numbers) <= 3
            else counted(len(numbers), "handoff")
            for pair, numbers in taken.items()
        }


def _heading(step: dict[str, Any]) -> Heading | None:
    if "heading" in step or "head" not in step:
        return step.get("heading")
    # A trace from a format 1 store has only the text.
    block = parse(f"{step['head']} {{ pass }}").statements[0] if "(" in step["head"] else None
    return heading_of(block if isinstance(block, ast.Block) else ast.Block(step["kind"]))


def _unused(name: str, kind: str) -> Part:
    return Part(name, kind, facts=Facts(Counter(skipped=1)))
