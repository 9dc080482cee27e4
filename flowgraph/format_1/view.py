"""What a step saw under 0.1: its ancestors' outputs, without the lists that its items seemed to come from."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from heapq import nlargest
from typing import Any, NamedTuple

from flowgraph.compiler.graph import Node
from flowgraph.format_1.values import fields_of, lists_in, to_json
from flowgraph.runtime.items import Rows
from flowgraph.runtime.reading import Many, One, Origins, find, last_completed, origins_of, read, value_of
from flowgraph.runtime.scheduler import Frame, Job

_LEFT_OUT = object()
_MOST_FIELDS, _MOST_COMPARED = 200, 16


class Section(NamedTuple):
    """The name of this class is a part of a swarm's key."""

    kind: str
    name: str
    value: Any
    round: int | None = None


def ancestry(job: Job, left_out: Iterable[Job | None] = ()) -> Iterator[Section]:
    """The task, then each ancestor's output, then the items, outermost first."""
    levels = [job]
    while levels[0].frame.outer and levels[0].frame.owner:
        levels.insert(0, levels[0].frame.owner)
    origins = origins_of(job.frame)
    items = [level.frame for level in levels if level.frame.body.item_name]
    unseen = {frame.item.giver for frame in (*items, *origins.values()) if frame.item}
    unseen.update(left_out)

    def outputs(jobs: list[Job], number: int | None = None) -> Iterator[Section]:
        for ancestor in jobs:
            for node, value in _shown(ancestor, origins, unseen).items():
                yield Section("item" if node.step.fans_out else "output", _title(node), value, number)

    yield Section("task", "task", job.frame.task)
    for level in levels:
        frame = level.frame
        if frame.owner and frame.outer and frame.owner.node.step.repeats:
            for number, earlier in enumerate(frame.owner.frames[: frame.path[-1]], 1):
                yield from outputs(earlier.jobs, number)
        yield from outputs([frame.jobs[node.index] for node in level.node.ancestors()])
    for frame in items:
        assert frame.item
        yield Section("item", frame.body.item_name or "", frame.item.value)


def visible(job: Job) -> list[Section]:
    behind, around = [*origins_of(job.frame).values()], job.frame
    while around.outer:
        behind += [around] if around.body.item_name else []
        around = around.outer
    lineages = [lineage for frame in behind for lineage in _lineages_of(frame)]
    sections = list(ancestry(job, (each for lineage in lineages for each in lineage.fan_outs)))
    if not lineages:
        return sections
    handed_back = job.run.shared(_HandedBack)
    handed_back.look_before(job.frame)

    def is_left_out(values: Sequence[Any]) -> bool:
        ids = (id(values), id(handed_back.original_of(values)))
        return any(not lineage.lists.isdisjoint(ids) for lineage in lineages)

    trimmed = [section._replace(value=_without(section.value, is_left_out)) for section in sections[:-1]]
    return [*(section for section in trimmed if section.value is not _LEFT_OUT), sections[-1]]


def _title(node: Node) -> str:
    source = node.step.source
    return f"from {source.text}" if source else "earlier" if node.step.fans_out else node.name


def _shown(job: Job, origins: Origins, left_out: set[Job | None]) -> dict[Node, Any]:
    step = job.node.step
    if not step.exports:
        return {job.node: job.value} if step.shown and job not in left_out else {}

    def inside(frame: Frame | None) -> dict[Node, Any]:
        jobs = frame.jobs if frame and frame.status == "completed" else ()
        return {node: value for inner in jobs for node, value in _shown(inner, origins, left_out).items()}

    if not step.fans_out:
        return inside(last_completed(job))
    if (origin := origins.get(job)) and origin.item:
        return {job.node: origin.item.value} | inside(origin)
    if job in left_out:
        return {}
    rows = [inside(frame) for frame in job.frames]
    ran = {node for row in rows for node in row}
    nodes = [n for n in step.arms[0].walk() if n in ran or (not ran and n.step.shown and not n.step.exports)]
    return {node: [row.get(node) for row in rows] for node in nodes if not node.step.fans_out}


def _without(value: Any, is_left_out: Callable[[Sequence[Any]], bool]) -> Any:
    if isinstance(value, list | tuple):
        return _LEFT_OUT if is_left_out(value) else value
    if not (fields := fields_of(value)):
        return value
    kept = {name: _without(field, is_left_out) for name, field in fields.items()}
    if all(kept[name] is field for name, field in fields.items()):
        return value
    return {name: field for name, field in kept.items() if field is not _LEFT_OUT} or _LEFT_OUT


class _Lineage:
    """What a fan-out's list was made of. It follows the data back through functions, and stops at an agent."""

    def __init__(self, values: Sequence[Any], giver: Job | None) -> None:
        self.lists = {id(values)}
        self.fan_outs: set[Job | None] = set()  # their steps' lists are built anew for each prompt, and have no id
        self._values = values
        # A job, and whether a function has read its output. Until one has, the list is only being handed on.
        self._pending = [(giver, False)] if giver and not isinstance(values, range) else []
        seen = set()
        while self._pending:
            if (entry := self._pending.pop()) not in seen:
                seen.add(entry)
                self._follow(*entry)

    def _follow(self, job: Job, was_read: bool) -> None:
        node, step = job.node, job.node.step
        if was_read:
            self._take(job.value)
        if step.fans_out:
            self._take_fan_out(job)
        elif step.exports:
            self._follow_output(last_completed(job), was_read)
        elif step.kind in ("function", "pass", "approval"):
            if node.reads_input:
                self._follow_input(job, was_read or step.kind == "function")
            for reference in node.references.values():
                found = find(reference, job.frame)
                if isinstance(found, Many):
                    self._pending.append((found.each, True))
                elif found and found.job:
                    self._pending.append((found.job, True))
                else:
                    self._take(value_of(found, {}))

    def _follow_output(self, frame: Frame | None, was_read: bool) -> None:
        if frame:
            self._pending += [(frame.jobs[node.index], was_read) for node in frame.sinks]

    def _follow_input(self, job: Job, was_read: bool) -> None:
        frame = job.frame
        block = frame.owner if frame.outer else None
        if job.node.parents:
            self._pending += [(frame.jobs[parent.index], was_read) for parent in job.node.parents]
        elif block and block.node.step.repeats and frame.previous:
            self._follow_output(frame.previous, was_read)
        elif block and not block.node.step.fans_out:
            self._follow_input(block, was_read)
        elif was_read:
            self._take(frame.input)

    def _take_fan_out(self, job: Job) -> None:
        self.fan_outs.add(job)
        items = [frame.item for frame in job.frames if frame.item]
        for lineage in {lineage for frame in job.frames for lineage in _lineages_of(frame)}:
            self.lists |= lineage.lists
            self.fan_outs |= lineage.fan_outs
        # The fan-outs around it may still be running, and are shown only as the reader's own item.
        around = origins_of(job.frame)
        self._pending += [(each, False) for each in {each for item in items for each in item.origins} - around.keys()]

    def _take(self, value: Any) -> None:
        """A whole list was the function's material. Of an object's lists, only those that look it."""
        if isinstance(value, list | tuple):
            self.lists.add(id(value))
            return
        for inner in lists_in(value):
            if len(inner) == len(self._values) or not self._texts.isdisjoint(map(to_json, inner)):
                self.lists.add(id(inner))

    @cached_property
    def _texts(self) -> set[str]:
        return set(map(to_json, self._values))


class _Lineages(dict[Rows, _Lineage]):
    """Each is worked out once in a run."""


def _lineages_of(frame: Frame) -> Iterator[_Lineage]:
    """For each list that the frame's item was taken from."""
    each, item, known = frame.owner, frame.item, frame.run.shared(_Lineages)
    assert each and item
    for depth, (rows, _) in enumerate(item.rows):
        if rows not in known:
            source = each.node.step.source
            found = find(source, each.frame) if source and not depth else None
            while isinstance(found, Many) and found.each in item.origins:
                found = found.of(item.origins[found.each], item.origins)
            known[rows] = _Lineage(rows.values, found.job if isinstance(found, One) else None)
        yield known[rows]


class _HandedBack:
    """The lists that functions gave back unchanged. Each counted as the list that the function had been given."""

    def __init__(self) -> None:
        self._originals: dict[int, Sequence[Any]] = {}
        self._seen: set[Job] = set()

    def original_of(self, values: Sequence[Any]) -> Sequence[Any]:
        return self._originals.get(id(values), values)

    def look_before(self, frame: Frame) -> None:
        """Go through the functions that have finished in the frame and on the way to it, earliest first."""
        if owner := frame.owner:
            self.look_before(owner.frame)
            for earlier in (*(owner.frames if frame.previous else ()), *origins_of(frame).values()):
                self._look_in(earlier)
        self._look_in(frame)

    def _look_in(self, frame: Frame) -> None:
        for job in (frame.jobs[node.index] for node in frame.body.order):
            if job.status == "completed" and job not in self._seen:
                self._seen.add(job)
                for inner in job.frames:
                    self._look_in(inner)
                if job.node.step.kind == "function":
                    self._compare(job)

    def _compare(self, job: Job) -> None:
        if not (longest := nlargest(_MOST_COMPARED, lists_in(job.value, _MOST_FIELDS), key=len)):
            return
        received = [job.input] if job.node.reads_input else []
        received += [] if job.frame.item else [read(used, job.frame) for used in job.node.references.values()]
        originals = [found for value in received for found in lists_in(value, _MOST_FIELDS)]
        for given_back in longest:
            for original in originals:
                with suppress(Exception):  # the user's objects may refuse to be compared, as arrays do
                    if given_back == original:
                        self._originals[id(given_back)] = self.original_of(original)
                        break
