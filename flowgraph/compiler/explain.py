"""A compiled flow in plain words."""

from collections.abc import Iterable, Iterator

from flowgraph.compiler.graph import Body, Node
from flowgraph.compiler.scope import sources_of

_MOST_NAMES = 12


def stages(body: Body) -> list[list[Node]]:
    """The nodes by their depth as written. It is a way to read the flow; the scheduler has no stages."""
    depth: dict[Node, int] = {}
    for node in body.order:
        depth[node] = max((depth[parent] + 1 for parent in node.parents), default=0)
    grouped: list[list[Node]] = [[] for _ in range(max(depth.values()) + 1)]
    for node in body.nodes:
        grouped[depth[node]].append(node)
    return grouped


def title(node: Node) -> str:
    head = node.step.head
    return node.id if not head else head if node.name == node.step.kind else f"{node.name}: {head}"


def critical_path(body: Body) -> list[Node]:
    """The longest chain of waits, counting an agent as one call."""
    timing = body.timing
    followers: dict[Node, list[Node]] = {}
    for node in body.nodes:
        for other in timing.before(node):
            followers.setdefault(other, []).append(node)
    path, choices = [], [node for node in body.nodes if not timing.before(node)]
    while choices:
        path.append(max(choices, key=timing.remaining.__getitem__))
        choices = followers.get(path[-1], [])
    return path


def explain(body: Body, warnings: Iterable[str]) -> str:
    sections = {
        "Stages": _stages(body),
        "What each agent sees": _sights(body, ["the task"], set()),
        "Optimizer": [*_changes(body)] or ["No pass changed anything."],
        "Critical path": [" -> ".join(map(title, critical_path(body)))],
        "Model calls": [f"{body.bounds} (retries apart)"],
        "Warnings": warnings,
    }
    indented = {heading: [f"  {line}" for line in lines] for heading, lines in sections.items()}
    return "\n\n".join("\n".join([heading, *lines]) for heading, lines in indented.items() if lines)


def _listed(names: list[str]) -> str:
    return ", ".join(names if len(names) <= _MOST_NAMES else [*names[:2], "…", *names[2 - _MOST_NAMES :]])


def _stages(body: Body) -> Iterator[str]:
    for number, stage in enumerate(stages(body), 1):
        yield f"{number}. {', '.join(map(title, stage))}"
        for arm in (arm for node in stage if node.step.exports for arm in node.step.arms):
            yield from [f"   {arm.title}:"] * bool(arm.title)
            yield from (" " * (5 if arm.title else 3) + line for line in _stages(arm))


def _sights(body: Body, outside: list[str], own: set[Node], items: tuple[str, ...] = ()) -> Iterator[str]:
    # Only the latest few ancestors of each node are kept, since all of them would be quadratic.
    before: dict[Node, list[Node]] = {}
    for node in body.order:
        nearest = {other for parent in node.parents for other in (*before[parent], parent)}
        before[node] = sorted(nearest, key=lambda other: other.index)[-_MOST_NAMES - 1 :]
    for node in body.nodes:
        step = node.step
        inner_own = own | set(sources_of(node)) if step.fans_out else own
        seen = outside + ["…"] * (len(before[node]) > _MOST_NAMES)
        seen += [name for other in before[node] for name in _shown(other, inner_own)]
        if step.kind in ("agent", "plan"):
            yield f"{node.id}: {step.sees(node) or _listed([*seen, *items])}"
        if source := step.source:
            name = "the task" if source.kind == "task" else source.name
            trimmed = [f"{name} without {'.'.join(source.fields)}"] if source.fields else []
            seen = [part for entry in seen for part in (trimmed if entry == name else [entry])]
        seen += ["the earlier rounds"] * step.repeats + ["the earlier turns"] * (not step.exports)
        for arm in step.arms:
            yield from _sights(arm, seen, inner_own, (*items, f"its {arm.item_name}") if arm.item_name else items)


def _shown(node: Node, own: set[Node]) -> list[str]:
    step = node.step
    if not step.exports:
        return [node.name] * step.shown
    inside = [name for arm in step.arms for inner in arm.nodes for name in _shown(inner, own)]
    if not step.fans_out:
        return inside
    return [f"{name} (of its own item)" if node in own else f"{name} (of every item)" for name in inside]


def _changes(body: Body) -> Iterator[str]:
    if body.caught:
        return
    timing = body.timing
    for node in body.nodes:
        if wait := timing.waits.get(node):
            dropped = [title(parent) for parent in node.parents if parent not in wait.nodes]
            if wait.feed:
                yield f"pipeline: each item enters {title(node)} as soon as it leaves {title(wait.feed)}."
            elif dropped:
                start = f"waits only for {_listed([*map(title, wait.nodes)])}" if wait.nodes else "starts at once"
                yield f"narrow: {title(node)} {start}, since it does not read {_listed(dropped)}."
        for arm in node.step.arms:
            yield from _changes(arm)
    for stage in stages(body):
        ranked = sorted(stage, key=lambda node: -timing.remaining[node])
        if ranked != stage:
            yield f"prioritize: when slots are short, the order is {_listed([*map(title, ranked)])}."
