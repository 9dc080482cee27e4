"""What each agent sees, in words. `agents/view.py` is what it describes."""

from collections import Counter
from collections.abc import Iterator
from functools import reduce
from itertools import islice

from flowgraph.compiler.ancestry import fan_outs_behind, latest_ancestors
from flowgraph.compiler.graph import Body, Node, Reference
from flowgraph.compiler.lists import Holder, holders_of, places_shown
from flowgraph.compiler.schemas import Shape

MOST_NAMES = 12
_ROUNDS = "the earlier rounds"


def listed(names: list[str]) -> str:
    return ", ".join(names if len(names) <= MOST_NAMES else [*names[:2], "…", *names[2 - MOST_NAMES :]])


def what_agents_see(body: Body) -> Iterator[str]:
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
                yield f"{prefix}{node.id}: {listed(View(around).in_words(task, [*seen, *turns]))}"
        if step.inner and step.inner not in told:
            told.add(step.inner)
            yield from _in_body(step.inner, [], [], f"the input of {node.id}", f"{prefix}{node.id} / ", told)
        seen += [_ROUNDS] * step.repeats
        for arm in step.arms:
            yield from _in_body(arm, seen, [*around, node] if step.fans_out else around, task, prefix, told)


def _entered_by(each: Node) -> set[Node]:
    """The fan-outs of which a name means one item's output, where `each` reads its list."""
    around = [each]
    while owner := around[-1].body.owner:
        around.append(owner)
    return set(islice(fan_outs_behind(around), 4 * MOST_NAMES))


class View:
    """The default view from inside the fan-outs `around`, which leaves out the lists that they name."""

    def __init__(self, around: list[Node]) -> None:
        self._around = around
        self.behind = set(islice(fan_outs_behind(around), 4 * MOST_NAMES))
        self._left_out: dict[Holder, set[str]] = {}  # fields, or "" for the whole
        self._as_items: dict[Holder, Body] = {}  # outputs that are shown as an item
        self._in_rounds: list[str] = []  # what is left out in some rounds of a loop only
        fan_outs = [*around, *sorted(self.behind, key=lambda each: each.position)]
        # Two fan-outs may each have come through a third, by different items of it. A prompt shows the later item's
        # outputs, while the first fan-out names a list of the earlier item.
        crossings = Counter(other for each in fan_outs for other in each.step.through)
        self._crossed_twice = [other.step.head for other, times in crossings.items() if times > 1]
        for each in fan_outs:
            if (source := each.step.source) and each.step.takes_whole_outputs and source.kind != "previous":
                self._as_items |= dict.fromkeys(holders_of(source, each, _entered_by(each)), each.step.arms[0])
        for each in fan_outs:
            if each.step.source:
                self._leave_out(each, each.step.source)

    def _leave_out(self, each: Node, source: Reference) -> None:
        if source.kind == "previous":
            self._in_rounds.append(f"without {source.text} of the round before")
            self._in_rounds += ["or in the first round, from before the loop"] * bool(source.first_round)
            return
        for named in () if each.step.takes_whole_outputs else holders_of(source, each, _entered_by(each)):
            for holder, fields in places_shown(named, source.fields, self.behind):
                shape = Shape.of(holder.step.schema) if isinstance(holder, Node) else Shape()
                is_count = str(reduce(Shape.field, fields, shape)) == "a number" and not self._is_list_of_outputs(
                    holder
                )
                if not is_count:
                    self._left_out.setdefault(self._as_items.get(holder, holder), set()).add(".".join(fields))

    def hides(self, holder: Holder) -> bool:
        """Whether nothing of it is shown."""
        fields = self._left_out.get(holder, set())
        known = Shape.of(holder.step.schema).fields if fields and isinstance(holder, Node) else None
        return holder in self._as_items or "" in fields or bool(known and fields >= set(known))

    def in_words(self, task: str, seen: list[Node | str]) -> list[str]:
        words = self._trimmed("task", task)
        for entry in seen:
            if isinstance(entry, Node):
                words += islice(self._shown(entry, ()), MOST_NAMES + 1)
            else:
                words.append(
                    f"{entry} ({', '.join(self._in_rounds)})" if entry == _ROUNDS and self._in_rounds else entry
                )
        words += [f"what is left out of {head} if it came through two items of that" for head in self._crossed_twice]
        bodies = [each.step.arms[0] for each in self._around]
        outer_items = [word for body in bodies[:-1] for word in self._trimmed(body, f"its outer {body.item_name}")]
        return [*words, *outer_items, *(f"its {body.item_name}" for body in bodies[-1:])]

    def _trimmed(self, holder: Holder, name: str) -> list[str]:
        if self.hides(holder):
            return []
        fields = self._left_out.get(holder)
        return [f"{name} without {' and '.join(sorted(fields))}" if fields else name]

    def _shown(self, node: Node, notes: tuple[str, ...]) -> Iterator[str]:
        step = node.step
        if not step.exports:
            note = f" ({', '.join(dict.fromkeys(notes))})" if notes else ""
            yield from (word + note for word in self._trimmed(node, node.name) if step.shown)
            return
        if node in self.behind:
            over = step.source.text if step.source else step.head
            yield from self._trimmed(step.arms[0], f"the item of {over} that it came from")
            notes += ("of that item",)
        elif step.fans_out:
            if node in self._as_items:
                return
            notes = (*(note for note in notes if note != "of that item"), "of every item")
        else:
            notes += ("of the last round",) if step.repeats else ("if it ran",) * (len(step.arms) > 1)
        for arm in step.arms:
            for inner in arm.nodes:
                yield from self._shown(inner, notes)

    def _is_list_of_outputs(self, holder: Holder) -> bool:
        block = holder.body.owner if isinstance(holder, Node) else None
        return bool(block and block.step.fans_out and block not in self.behind and block not in self._around)
