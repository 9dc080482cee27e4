"""What each agent sees, in words. `runtime/view.py` is what it describes."""

from collections.abc import Iterator
from itertools import islice

from flowgraph.compiler.ancestry import fan_outs_behind, latest_ancestors
from flowgraph.compiler.graph import Body, Node
from flowgraph.compiler.schemas import Shape

MOST_NAMES = 12


def listed(names: list[str]) -> str:
    return ", ".join(names if len(names) <= MOST_NAMES else [*names[:2], "…", *names[2 - MOST_NAMES :]])


def sights(body: Body) -> Iterator[str]:
    return _in_body(body, [], [], "the task", "", set())


def _in_body(
    body: Body, outside: list[Node | str], around: list[Node], task: str, prefix: str, told: set[Body]
) -> Iterator[str]:
    before = latest_ancestors(body, MOST_NAMES + 1, lambda node: node.step.shown)
    for node in body.nodes:
        step = node.step
        seen = [*outside, *["…"] * (len(before[node]) > MOST_NAMES), *before[node][-MOST_NAMES:]]
        if step.kind in ("agent", "plan"):
            turns = ["the earlier turns"] * bool(body.owner and not body.owner.step.exports)
            if chosen := step.sees(node):
                yield f"{prefix}{node.id}: {', '.join([chosen, *turns])}"
            else:
                yield f"{prefix}{node.id}: {listed(_Sight(around).of(task, [*seen, *turns]))}"
        if step.inner and step.inner not in told:
            told.add(step.inner)
            yield from _in_body(step.inner, [], [], f"the input of {node.id}", f"{prefix}{node.id} / ", told)
        seen += ["the earlier rounds"] * step.repeats
        for arm in step.arms:
            yield from _in_body(arm, seen, [*around, node] if step.fans_out else around, task, prefix, told)


class _Sight:
    """The view from inside the fan-outs `around`, which leaves out the lists that their items came from."""

    def __init__(self, around: list[Node]) -> None:
        self._around = around
        self._behind = set(islice(fan_outs_behind(around), 4 * MOST_NAMES))
        self._left_out: dict[Node | str, set[str]] = {}  # by step, task or item: fields, or "" for the whole
        for each in (*around, *self._behind):
            if (source := each.step.source) and (holder := each.step.taken_from if source.node else source.name):
                self._left_out.setdefault(holder, set()).add(".".join(source.fields))
                if isinstance(holder, Node):
                    self._left_out |= {earlier: {""} for earlier in _made_of(holder)}

    def of(self, task: str, seen: list[Node | str]) -> list[str]:
        words = self._trimmed("task", task)
        for entry in seen:
            words += [entry] if isinstance(entry, str) else islice(self._shown(entry, ()), MOST_NAMES + 1)
        names = [each.step.arms[0].item_name or "" for each in self._around]
        outer_items = [word for name in names[:-1] for word in self._trimmed(name, f"its outer {name}")]
        return [*words, *outer_items, *(f"its {name}" for name in names[-1:])]

    def _trimmed(self, holder: Node | str, name: str) -> list[str]:
        fields = self._left_out.get(holder, set())
        known = Shape.of(holder.step.schema).fields if fields and isinstance(holder, Node) else None
        if "" in fields or (known and fields >= set(known)):
            return []
        return [f"{name} without {' and '.join(sorted(fields))}" if fields else name]

    def _shown(self, node: Node, notes: tuple[str, ...]) -> Iterator[str]:
        step = node.step
        if not step.exports:
            note = f" ({', '.join(dict.fromkeys(notes))})" if notes else ""
            yield from (word + note for word in self._trimmed(node, node.name) if step.shown)
            return
        if node in self._behind:
            yield f"the item of {step.source.text if step.source else step.head} that it came from"
            notes += ("of that item",)
        elif step.fans_out:
            notes = (*(note for note in notes if note != "of that item"), "of every item")
        else:
            notes += ("of the last round",) if step.repeats else ("if it ran",) * (len(step.arms) > 1)
        for arm in step.arms:
            for inner in arm.nodes:
                yield from self._shown(inner, notes)


def _made_of(node: Node) -> Iterator[Node]:
    """The steps whose lists plain code turned into this one's output."""
    for _ in range(MOST_NAMES):
        if not (node.step.kind in ("function", "pass", "approval") and node.reads_input and len(node.parents) == 1):
            return
        node = node.parents[0]
        if node.step.shown:
            if str(Shape.of(node.step.schema)) != "a list":
                return
            yield node
