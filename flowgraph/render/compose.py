"""Turns an outline into a picture: one short method for each kind of block."""

from collections import Counter
from itertools import count
from typing import Any, NamedTuple

import networkx as nx

from flowgraph.render.fold import folded
from flowgraph.render.labels import error_lines, fact_lines, failure_lines, status_line, status_of
from flowgraph.render.outline import Arm, Inside, Part
from flowgraph.render.picture import Arrow, ArrowKind, Box, Cluster, Line, Picture, ends
from flowgraph.render.text import duration, one_line, spending

_MOST_BOXES = 150  # past this, a block is drawn closed unless something in it went wrong
_MOST_ARMS = 24
_MOST_RANKS_ACROSS = 5
_SHAPES = {"agent": "agent", "function": "function", "approval": "approval"}


class _Drawn(NamedTuple):
    boxes: list[Box]
    first: list[Box]
    last: list[Box]


def compose(parts: list[Part], fold: bool = True, direction: str = "auto") -> Picture:
    composer = _Composer(fold)
    picture = Picture(composer.body(parts).boxes, composer.arrows, direction == "right")
    if direction == "auto":
        picture.rightward = _reads_better_across(picture)
    if any(arrow.kind in ("wait", "unwaited") for arrow in picture.arrows):
        picture.caption.append(Line("dashed: a wait as optimized · dotted: written, but not waited for"))
    return picture


def _reads_better_across(picture: Picture) -> bool:
    graph: nx.DiGraph[Box] = nx.DiGraph()
    graph.add_nodes_from(box for box in picture.walk() if not isinstance(box, Cluster))
    for arrow in picture.arrows:
        if not arrow.backward:
            graph.add_edges_from((a, b) for a in ends(arrow.tail, "last") for b in ends(arrow.head, "first"))
    ranks = [len(rank) for rank in nx.topological_generations(graph)]
    return len(ranks) <= max([_MOST_RANKS_ACROSS, *ranks])


class _Composer:
    def __init__(self, fold: bool) -> None:
        self.arrows: list[Arrow] = []
        self._fold = fold
        self._ids = count(1)
        self._made = 0
        self._places: dict[Box, set[int]] = {}  # on the critical path

    def body(self, parts: list[Part]) -> _Drawn:
        parts = folded(parts) if self._fold else parts
        beside: list[Box] = []
        boxes = {part: self._part(part, beside) for part in parts}
        for part, box in boxes.items():
            waits = dict.fromkeys(part.parents, "") if part.waits is None else part.waits
            for parent in part.parents:
                kind: ArrowKind = "unwaited" if parent not in waits else "wait" if waits[parent] else "flow"
                self._join(boxes[parent], box, kind, waits.get(parent, ""))
            for other in (other for other in part.waits or () if other not in part.parents):
                self._join(boxes[other], box, "wait", waits[other])
        followed = {parent for part in parts for parent in part.parents}
        first = [box for part, box in boxes.items() if not part.parents]
        return _Drawn([*boxes.values(), *beside], first, [box for part, box in boxes.items() if part not in followed])

    def _join(self, tail: Box, head: Box, kind: ArrowKind = "flow", label: str = "", backward: bool = False) -> None:
        after = self._places.get(head, set())
        critical = kind == "flow" and any(place + 1 in after for place in self._places.get(tail, ()))
        kind = "untaken" if kind == "flow" and head.status == "skipped" else kind
        self.arrows.append(Arrow(tail, head, kind, one_line(label, 60), critical, backward))

    def _new(self, kind: type[Box], shape: str, title: str, **traits: Any) -> Any:
        self._made = next(self._ids)
        return kind(f"n{self._made}", shape, one_line(title, 40), tooltip=one_line(title, 300), **traits)

    def _part(self, part: Part, beside: list[Box]) -> Box:
        facts = part.facts
        room = _MOST_BOXES * (2 if facts and facts.troubled else 1)
        inside = part.inside() if part.inside and (not self._fold or self._made < room) else None
        is_block = inside and part.kind not in _SHAPES
        box = self._block(part, inside) if inside and is_block else self._step(part)
        if facts:
            box.status, box.steps, box.critical = status_of(facts), facts.steps, bool(facts.critical)
            self._places[box] = facts.critical
            errors = list(facts.errors.values())
            if errors and facts.statuses.total() == 1:
                box.lines += error_lines(errors[0][1])
            elif errors:
                title = f"✗ {len(errors):,} failed"
                beside.append(self._new(Box, "failures", title, lines=failure_lines(errors), steps=list(facts.errors)))
                self._join(box, beside[-1], "failure")
        if inside and not is_block:
            beside.append(self._started_by(part, inside))
            self._join(box, beside[-1], "aside", "calls")
        return box

    def _step(self, part: Part) -> Box:
        if part.kind == "pass" and part.name == "pass" and part.size == 1:
            junction: Box = self._new(Box, "junction", "pass")
            return junction
        closed = part.heading or part.kind == "flow"
        lines = [Line(one_line(note, 44)) for note in part.notes] + (fact_lines(part.facts) if part.facts else [])
        shape = _SHAPES.get(part.kind, "block" if closed else "step")
        box: Box = self._new(Box, shape, _title(part) if closed else part.name, lines=lines, many=part.many)
        return box

    def _block(self, part: Part, inside: Inside) -> Cluster:
        cluster: Cluster = self._new(Cluster, "block", _title(part))
        on_way_back = ("until", "max") if part.kind == "loop" else ()
        settings = ", ".join(f"{name}={text}" for name, text in part.options.items() if name not in on_way_back)
        cluster.lines = [Line(one_line(text, 48)) for text in (settings, *part.notes) if text]
        if facts := part.facts:
            status = status_of(facts)
            time = [duration(facts.seconds[0])] if len(facts.seconds) == 1 else []
            word = status if status != "completed" else "" if inside.note else "done"
            cluster.lines.append(status_line(status, " · ".join(filter(None, [word, inside.note, *time]))))
            if (
                spending(facts.usage)
                and sum(bool(p.facts and p.facts.steps) for arm in inside.arms for p in arm.parts) > 1
            ):
                cluster.lines.append(Line(" · ".join(spending(facts.usage))))
        arms = self._fewer(inside.arms)
        draw = {"route": self._route, "loop": self._loop, "try": self._try, "swarm": self._swarm}.get(part.kind)
        drawn = draw(part, inside, arms) if draw else self._side_by_side(arms)
        cluster.children, cluster.first, cluster.last = drawn
        if part.kind == "each" and not part.facts:
            for box in cluster.children:
                box.many = True
        return cluster

    def _fewer(self, arms: list[Arm]) -> list[Arm]:
        if not self._fold or len(arms) <= _MOST_ARMS:
            return arms

        def interest(arm: Arm) -> tuple[bool, bool]:
            facts = [part.facts for part in arm.parts if part.facts]
            return any(fact.troubled for fact in facts), any(fact.steps for fact in facts)

        kept = {id(arm) for arm in sorted(arms, key=interest, reverse=True)[: _MOST_ARMS // 2]}
        rest = Part(f"{len(arms) - len(kept):,} more", "step", many=True)
        return [*(arm for arm in arms if id(arm) in kept), Arm([rest], "…")]

    def _side_by_side(self, arms: list[Arm]) -> _Drawn:
        whole = _Drawn([], [], [])
        for arm in arms:
            for boxes, more in zip(whole, self.body(arm.parts), strict=True):
                boxes += more
        return whole

    def _started_by(self, part: Part, inside: Inside) -> Cluster:
        lines = [Line(inside.note)] * bool(inside.note)
        cluster: Cluster = self._new(Cluster, "block", f"called by {part.name}", lines=lines)
        cluster.children, cluster.first, cluster.last = self._side_by_side(inside.arms)
        return cluster

    def _route(self, part: Part, inside: Inside, arms: list[Arm]) -> _Drawn:
        choice = self._new(Box, "decision", "?")
        whole = _Drawn([choice], [choice], [])
        for arm in arms:
            drawn = self.body(arm.parts)
            whole.boxes.extend(drawn.boxes)
            whole.last.extend(drawn.last)
            for box in drawn.first:
                self._join(choice, box, label=arm.title)
                self.arrows[-1].critical = box.critical
        return whole._replace(last=[box for box in whole.last if box.status != "skipped"] or whole.last)

    def _loop(self, part: Part, inside: Inside, arms: list[Arm]) -> _Drawn:
        drawn = self._side_by_side(arms)
        options = part.options
        until = options.get("until")
        test = self._new(Box, "decision", "?" if until else "↻")
        for box in drawn.last:
            self._join(box, test)
            self.arrows[-1].critical = box.critical
        label = f"until {one_line(until, 30)}, max {options['max']}" if until else f"{options['max']} rounds"
        for box in drawn.first:
            self._join(test, box, "back", label if box is drawn.first[0] else "", backward=True)
        return _Drawn([*drawn.boxes, test], drawn.first, [test])

    def _try(self, part: Part, inside: Inside, arms: list[Arm]) -> _Drawn:
        first, *fallback = [self._as_one(arm) for arm in arms]
        for box in fallback:
            self._join(first, box, "untaken" if box.status == "skipped" else "aside", "if it fails")
        return _Drawn([first, *fallback], [first], [first, *fallback][-1:])

    def _as_one(self, arm: Arm) -> Box:
        drawn = self.body(arm.parts)
        if len(drawn.boxes) == 1:
            return drawn.boxes[0]
        cluster: Cluster = self._new(Cluster, "block", "first" if arm.title == "try" else arm.title)
        cluster.children, cluster.first, cluster.last = drawn
        return cluster

    def _swarm(self, part: Part, inside: Inside, arms: list[Arm]) -> _Drawn:
        drawn = {arm.parts[0].name: self.body(arm.parts) for arm in arms}
        members = {name: member.first[0] for name, member in drawn.items()}
        boxes = [box for member in drawn.values() for box in member.boxes]
        if inside.handoffs is None:
            entry = members.get(part.options.get("entry_point", ""), boxes[0])
            entry.lines.append(Line("starts", "decision"))
            others = [member for member in members.values() if member is not entry]
            if not others:
                return _Drawn(boxes, [entry], [entry])
            hub = self._new(Box, "junction", "⇄")
            hub.tooltip = "Any member may hand off to any other."
            self._join(entry, hub, "either_way")
            for member in others:
                self._join(hub, member, "either_way")
            return _Drawn([*boxes, hub], [entry], others)
        order = {name: place for place, name in enumerate(members)}  # by first turn
        onward: Counter[str] = Counter()
        for (source, target), label in inside.handoffs.items():
            if source in members and target in members:
                backward = order[target] < order[source]
                onward[target if backward else source] += 1
                self._join(members[source], members[target], "handoff", label, backward)
        last = [box for name, box in members.items() if box.steps and not onward[name]]
        return _Drawn(boxes, boxes[:1], last or boxes[:1])


def _title(part: Part) -> str:
    # A swarm's or a plan's arguments are its members, which are in plain view.
    arguments = part.heading["arguments"] if part.heading and part.kind in ("each", "route") else []
    title = " ".join([part.kind, *arguments])
    return title if part.name == part.kind else f"{part.name}: {title}"
