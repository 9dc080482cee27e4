"""`route(value) { key => steps; else => steps }` runs the one arm that matches."""

from collections.abc import Iterator
from typing import Any

from flowgraph.blocks.form import Block, Form
from flowgraph.common.errors import StepError
from flowgraph.compiler.bounds import Bounds
from flowgraph.compiler.explain.what_agents_see import listed
from flowgraph.compiler.graph import Body, Node, Reference
from flowgraph.compiler.lower import Lowering
from flowgraph.compiler.scope import Scope
from flowgraph.runtime.reading import read
from flowgraph.runtime.scheduler import Job
from flowgraph.syntax import ast, nearest
from flowgraph.syntax.names import canonical
from flowgraph.values.text import brief, plain, to_text


def _key(value: Any) -> str:
    value = value if isinstance(value, str) and type(value) is str else plain(value)
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    return "none" if value is None else canonical(to_text(value)).casefold()


class Route(Block):
    kind = "route"
    picks_one_arm = True

    def __init__(self, written: ast.Block, lowering: Lowering, node: Node) -> None:
        form = Form(written, lowering, node, "route(classify.kind) { bug => fix; else => answer }")
        self._on = form.argument("value")
        self._by_key: dict[str | None, Body] = {}  # `None` is the else arm
        self._keys: list[ast.Word] = []
        self._unmatched: list[str] = []
        self.arms = arms = []
        for arm in form.arms():
            body = lowering.body(arm.body, Body(node, title=", ".join(key.text for key in arm.keys), keys=arm.keys))
            arms.append(body)
            for word in arm.keys:
                is_else = word.text == "else" and not word.quoted
                if self._by_key.setdefault(None if is_else else _key(word.text), body) is not body:
                    form.error(f"An earlier arm already matches '{word.text}'.", word.position)
                self._keys += [] if is_else else [word]
        self.head = form.done()

    @property
    def barrier(self) -> bool:
        return True

    def bind(self, scope: Scope) -> None:
        if self._on and (resolved := scope.resolve(self._on.text, "route", self._on.position)):
            shape = resolved.seen_shape
            if not shape.allows("string", "boolean", "integer", "number"):
                near = f"{self._on.text}.{shape.fields[0]}" if shape.fields else None
                scope.error(f"route needs a plain value, but '{self._on.text}' gives {shape}.", self._on.position, near)
            elif choices := [_key(choice) for choice in shape.choices or ()]:
                self._unmatched = [] if None in self._by_key else [c for c in choices if c not in self._by_key]
                for word in self._keys:
                    if _key(word.text) not in (*choices, "none"):
                        message = f"'{self._on.text}' is never '{word.text}'. It is one of {', '.join(choices)}."
                        scope.error(message, word.position, nearest(word.text, choices))
        for arm in self.arms:
            scope.enter(arm)

    def advice(self, node: Node) -> Iterator[str]:
        if self._on and self._unmatched and not _is_guarded(node, node.references[self._on.text]):
            yield f"No arm matches {listed(self._unmatched)}, which '{self._on.text}' can be. Add arms, or an else."

    def bounds(self, node: Node) -> Bounds:
        return Bounds.either(arm.bounds for arm in self.arms)

    async def run(self, job: Job) -> Any:
        assert self._on
        value = read(job.node.references[self._on.text], job.frame)
        arm = self._by_key.get(_key(value)) or self._by_key.get(None)
        if arm is None:
            keys = ", ".join(word.text for word in self._keys)
            raise StepError(
                f"'{self._on.text}' is {brief(value, 200)}, which matches no arm ({keys}). Add an else arm."
            )
        return await job.open(arm, job.input).outcome()


def _is_guarded(node: Node, value: Reference) -> bool:
    """Whether a loop or an outer route may rule values out, or the failure is caught."""
    if value.node and value.node.step.repeats:
        return True
    while owner := node.body.owner:
        if node.body.caught or owner.step.kind == "route":
            return True
        node = owner
    return False
