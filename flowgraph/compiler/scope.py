"""Resolves references, and notes what each node reads for the optimizer."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from flowgraph.compiler.ancestry import SpanningTree, fan_outs_behind
from flowgraph.compiler.graph import Body, Node, Reference, Step
from flowgraph.compiler.schemas import Shape
from flowgraph.syntax import Problems, nearest
from flowgraph.syntax.ast import Position
from flowgraph.syntax.errors import Mention
from flowgraph.syntax.fields import fields_in, is_index, names_at_start

_SHORT_WALK = 2
HOW_TO_WRITE_FIELDS = 'only fields can follow a name, written as .field, [0] or ["any text"]'


@dataclass(frozen=True, slots=True)
class Resolved:
    reference: Reference
    shape: Shape  # of one value
    fan_outs: tuple[Node, ...] = ()  # the `each` blocks that turn that value into a list, outermost first

    @property
    def seen_shape(self) -> Shape:
        return Shape.of({"type": "array"}) if self.fan_outs else self.shape


class Names:
    """The names of one body."""

    def __init__(self, body: Body, outer: Scope | None, item: Shape) -> None:
        self.body = body
        self.outer = outer
        self.item = item
        self.first_rank: dict[str, int] = {}
        for node in body.order:
            for name in names_in(node):
                self.first_rank.setdefault(name, node.rank)
        self._latest: dict[str, dict[Node, Node | None]] = {}

    @cached_property
    def _tree(self) -> SpanningTree:
        return SpanningTree(self.body)

    def ancestor(self, name: str, node: Node) -> Node | None:
        """The last-written ancestor that is or holds `name`. Answers are kept, so a name costs one walk in all."""
        floor = self.first_rank.get(name, node.rank)
        if floor >= node.rank:
            return None
        # Without this, a flow that reads many names from far back would take a long walk for each.
        if node.rank - floor > _SHORT_WALK and self._tree.shows(self.body.exports[name], node):
            return self.body.exports[name]
        latest = self._latest.setdefault(name, {})
        stack = [node]
        while stack:
            top = stack.pop()
            if top in latest:
                continue
            parents = [parent for parent in top.parents if parent.rank >= floor]
            if unknown := [parent for parent in parents if parent not in latest]:
                stack += [top, *unknown]
                continue
            found = [parent for parent in parents if holds(parent, name)]
            found += filter(None, map(latest.get, parents))
            latest[top] = max(found, key=lambda holder: holder.index, default=None)
        return latest[node]


def names_in(node: Node) -> Iterator[str]:
    if node.named:
        yield node.name
    if node.step.exports:
        for arm in node.step.arms:
            yield from arm.exports


def holds(node: Node, name: str) -> bool:
    return (node.named and node.name == name) or (node.step.exports and any(name in a.exports for a in node.step.arms))


def _mark_read(node: Node, name: str) -> None:
    if node.named and node.name == name:
        node.is_read = True
        return
    for arm in node.step.arms:
        if name in arm.exports:
            _mark_read(arm.exports[name], name)


def sources_of(node: Node) -> Iterator[Node]:
    """The `each` blocks that could hand their items straight on to `node`, nearest first."""
    while (source := node.step.source) and source.kind == "step" and (holder := source.node) and holder.step.fans_out:
        yield holder
        node = holder


class ScopedStep(Step):
    """A step that may read more than its input."""

    def bind(self, scope: Scope) -> None:
        """Tell `scope` what the step reads, and report the mistakes in that."""
        scope.read_input()


def bind_body(body: Body, problems: Problems, outer: Scope | None = None, item: Shape | None = None) -> Names:
    names = Names(body, outer, item or Shape())
    for node in body.order:
        scope = Scope(node, names, problems)
        if isinstance(node.step, ScopedStep):
            node.step.bind(scope)
        else:
            scope.read_input()
    return names


class Scope:
    """What one node can see."""

    def __init__(self, node: Node, names: Names, problems: Problems) -> None:
        self.node = node
        self.names = names
        self.problems = problems

    def error(
        self,
        message: str,
        position: Position | None = None,
        suggestion: str | None = None,
        mention: Mention | None = None,
    ) -> None:
        self.problems.add(message, position or self.node.position, suggestion, mention)

    def enter(self, arm: Body, item: Shape | None = None) -> Scope:
        """Bind a block's arm, and give the scope of its end."""
        names = bind_body(arm, self.problems, self, item)
        end = Node(arm, len(arm.nodes), "", self.node.position, self.node.step, rank=len(arm.nodes))
        end.parents = tuple(arm.sinks)
        return Scope(end, names, self.problems)

    def read_input(self) -> None:
        self.node.reads_input = True
        for parent in self.node.parents:
            self.node.reads[parent] = False
            parent.is_read = True
        outer = self.names.outer
        if not self.node.parents and outer and not outer.node.step.fans_out:
            outer.read_input()

    def read_all(self) -> None:
        for scope in self._outward():
            scope.node.reads_all = True

    def knows(self, text: str) -> bool:
        return self._lookup(text) is not None

    def resolve_in(self, setting: str, text: str) -> Resolved | None:
        """Resolve a reference that is written in one of the step's settings, such as its prompt."""
        name = self.node.name
        return self.resolve(text, f"The {setting} of '{name}'", mention=Mention(name, setting, text))

    def has_name(self, name: str) -> bool:
        """Whether `name` is the task, an item, or a step of this body or of one around it, even a later step."""
        bodies = (scope.names.body for scope in self._outward())
        return name == "task" or any(name == body.item_name or name in body.exports for body in bodies)

    def resolve(
        self, text: str, what: str, position: Position | None = None, mention: Mention | None = None
    ) -> Resolved | None:
        """Resolve `text`, which `what` uses, and keep it in the node's references. A mistake is reported."""
        reference = self._lookup(text)
        if reference is None:
            self._report_unknown(text, what, position, mention)
            return None
        found = self._note_read(reference)
        if found.fan_outs and re.match(r"\[\s*-?\d", text.removeprefix(reference.name)):
            self.error(
                f"{what} uses '{text}', but '{reference.name}' has an output for every item, and fields are read from "
                "each of those. To pick one output, use a function.",
                position,
                mention=mention,
            )
            return None
        shape, declared = found.shape, bool(reference.fields)
        for depth, name in enumerate(reference.fields):
            is_entry = is_index(name) and shape.allows("array")
            known = None if is_entry else shape.fields
            if known is not None and name not in known:
                holder = ".".join((reference.name, *reference.fields[:depth]))
                has = f"Its fields are {', '.join(known)}." if known else f"It gives {shape}."
                advice = " Give it an output schema." if str(shape) == "text" and not depth else ""
                message = f"{what} uses '{text}', but '{holder}' has no field '{name}'. {has}{advice}"
                self.error(message, position, nearest(name, known), mention)
                return None
            declared = declared and known is not None
            shape = shape.item() if is_entry else shape.field(name)
        reference = self.node.references[text] = replace(reference, declared=declared)
        return Resolved(reference, shape, found.fan_outs)

    def _outward(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.names.outer

    def _lookup(self, text: str) -> Reference | None:
        for name, rest in names_at_start(text):
            fields = fields_in(rest)
            if fields is not None and (reference := self._find(text, name, tuple(field.name for field in fields), 0)):
                return reference
        return None

    def _find(self, text: str, name: str, fields: tuple[str, ...], up: int) -> Reference | None:
        body, outer = self.names.body, self.names.outer
        if node := self.names.ancestor(name, self.node):
            return Reference(text, name, fields, "step", up, node)
        if name == body.item_name:
            return Reference(text, name, fields, "item", up)
        if outer is None:
            return Reference(text, name, fields, "task") if name == "task" else None
        outside = outer._find(text, name, fields, up + 1)
        if outer.node.step.repeats and name in body.exports:
            return Reference(text, name, fields, "previous", up, body.exports[name], outside)
        return outside

    def _note_read(self, reference: Reference) -> Resolved:
        scopes = list(self._outward())
        if reference.first_round:
            self._note_read(reference.first_round)
        if (node := reference.node) is None:
            return Resolved(reference, scopes[reference.up].names.item if reference.kind == "item" else Shape())
        if reference.kind == "step":
            reader = scopes[reference.up].node
            # All that an `each` resolves for itself is its list.
            only_own = node.step.fans_out and (node in sources_of(reader) if reference.up else reader.step.fans_out)
            reader.reads[node] = reader.reads.get(node, True) and only_own
        fan_outs: list[Node] = []
        while True:
            if node.step.fans_out and node not in fan_outs_behind(scope.node for scope in scopes[1:]):
                fan_outs.append(node)
            if node.named and node.name == reference.name:
                break
            holders = [arm.exports[reference.name] for arm in node.step.arms if reference.name in arm.exports]
            if len(holders) > 1:
                for holder in holders:
                    _mark_read(holder, reference.name)
                return Resolved(reference, Shape(), tuple(fan_outs))
            node = holders[0]
        node.is_read = True
        if not (reference.fields or self.node.step.arms):
            # A function's schema is slow to derive, and nothing here would check it.
            return Resolved(reference, Shape(), tuple(fan_outs))
        if not node.step.fans_out:
            return Resolved(reference, Shape.of(node.step.schema), tuple(fan_outs))
        return Resolved(reference, Shape.of(node.step.arms[0].schema), tuple(fan_outs))

    def _report_unknown(self, text: str, what: str, position: Position | None, mention: Mention | None) -> None:
        visible = ["task"]
        for scope in self._outward():
            visible += [name for ancestor in scope.node.ancestors() for name in names_in(ancestor)]
            visible += filter(None, [scope.names.body.item_name])
        name, rest = next((cut for cut in names_at_start(text) if self.has_name(cut[0])), (text.split(".")[0], ""))
        if fields_in(rest) is None:
            self.error(f"{what} uses '{text}', but {HOW_TO_WRITE_FIELDS}.", position, mention=mention)
        elif self.has_name(name):
            self.error(f"{what} uses '{text}', but '{name}' does not run before it.", position, mention=mention)
        else:
            in_scope = ", ".join(list(dict.fromkeys(visible))[:12])
            message = f"{what} uses '{text}', which is not in scope. In scope: {in_scope}."
            self.error(message, position, nearest(name, visible), mention)
