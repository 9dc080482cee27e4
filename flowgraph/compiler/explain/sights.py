"""What each agent sees, in words. `runtime/view.py` is what it describes."""

from collections.abc import Iterator, Sequence
from itertools import islice

from flowgraph.compiler.ancestry import fan_outs_behind, latest_ancestors
from flowgraph.compiler.graph import Body, Node
from flowgraph.compiler.schemas import Shape

MOST_NAMES = 12
_ANY_LIST = "any list that the items were made from"


def listed(names: list[str]) -> str:
    return ", ".join(names if len(names) <= MOST_NAMES else [*names[:2], "…", *names[2 - MOST_NAMES :]])


def sights(body: Body) -> Iterator[str]:
    return _in_body(body, [], [], "the task", "", set())


def fan_outs_left_out(around: list[Node]) -> set[Node]:
    """Those whose outputs functions made into the lists of the fan-outs `around`."""
    return {node for node in _Sight(around).left_out if isinstance(node, Node) and node.step.fans_out}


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
        self.left_out: dict[Node | str, set[str]] = {}  # by step, task or item: fields, or "" for the whole
        for each in (*around, *self._behind):
            self._leave_out_source(each)

    def _leave_out_source(self, each: Node) -> None:
        source = each.step.source
        if not source or not (holder := each.step.taken_from if source.node else source.name):
            return
        self.left_out.setdefault(holder, set()).add(".".join(source.fields))
        for earlier in islice(_made_of(holder), 4 * MOST_NAMES) if isinstance(holder, Node) else ():
            if isinstance(earlier, Node) and earlier.step.fans_out:
                for other in (earlier, *islice(fan_outs_behind([earlier]), MOST_NAMES)):
                    if other not in self.left_out and len(self.left_out) < 4 * MOST_NAMES:
                        self.left_out[other] = {""}
                        self._leave_out_source(other)
                continue
            shape = Shape.of(earlier.step.schema) if isinstance(earlier, Node) else Shape()
            if shape.allows("array", "object"):
                self.left_out.setdefault(earlier, set()).add("" if str(shape) == "a list" else _ANY_LIST)

    def of(self, task: str, seen: list[Node | str]) -> list[str]:
        words = self._trimmed("task", task)
        for entry in seen:
            words += [entry] if isinstance(entry, str) else islice(self._shown(entry, ()), MOST_NAMES + 1)
        names = [each.step.arms[0].item_name or "" for each in self._around]
        outer_items = [word for name in names[:-1] for word in self._trimmed(name, f"its outer {name}")]
        return [*words, *outer_items, *(f"its {name}" for name in names[-1:])]

    def _trimmed(self, holder: Node | str, name: str) -> list[str]:
        fields = self.left_out.get(holder, set())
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
            if node in self.left_out:
                return
            notes = (*(note for note in notes if note != "of that item"), "of every item")
        else:
            notes += ("of the last round",) if step.repeats else ("if it ran",) * (len(step.arms) > 1)
        for arm in step.arms:
            for inner in arm.nodes:
                yield from self._shown(inner, notes)


def _made_of(giver: Node) -> Iterator[Node | str]:
    """The steps, or the task or item by name, that functions read to make the giver's output."""
    found: list[tuple[Node | str, bool]] = [(giver, False)]
    for node, was_read in found:
        if was_read or (isinstance(node, Node) and node.step.fans_out and node is not giver):
            yield node
        if isinstance(node, str) or node.step.fans_out:
            continue
        earlier: list[Node | str] = [sink for arm in node.step.arms if node.step.exports for sink in arm.sinks]
        if node.step.kind in ("function", "pass", "approval"):
            earlier += _inputs(node) if node.reads_input else ()
            earlier += [used.node or used.name for used in node.references.values()]
        entries = [(other, was_read or node.step.kind == "function") for other in earlier[:MOST_NAMES]]
        found += [entry for entry in entries if entry not in found]


def _inputs(node: Node) -> Sequence[Node | str]:
    block = node.body.owner
    if node.parents or not block:
        return node.parents or ["task"]
    return [node.body.item_name] if node.body.item_name else _inputs(block)
