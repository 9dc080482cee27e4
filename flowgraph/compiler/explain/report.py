"""A compiled flow in plain words."""

from collections.abc import Iterable, Iterator

from flowgraph.compiler.explain.what_agents_see import listed, what_agents_see
from flowgraph.compiler.graph import Body, Node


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
        "What each agent sees": what_agents_see(body),
        "Optimizer": [*_changes(body, set())] or ["No pass changed anything."],
        "Critical path": [" -> ".join(map(title, critical_path(body)))],
        "Model calls": [f"{body.bounds} (retries apart)"],
        "Warnings": warnings,
    }
    indented = {heading: [f"  {line}" for line in lines] for heading, lines in sections.items()}
    return "\n\n".join("\n".join([heading, *lines]) for heading, lines in indented.items() if lines)


def _stages(body: Body) -> Iterator[str]:
    for number, stage in enumerate(stages(body), 1):
        yield f"{number}. {', '.join(map(title, stage))}"
        for arm in (arm for node in stage if node.step.exports for arm in node.step.arms):
            yield from [f"   {arm.title}:"] * bool(arm.title)
            yield from (" " * (5 if arm.title else 3) + line for line in _stages(arm))


def _changes(body: Body, told: set[Body], caught: bool = False) -> Iterator[str]:
    caught = caught or body.caught
    timing = body.timing
    for node in body.nodes:
        if not caught and (wait := timing.waits.get(node)):
            dropped = [title(parent) for parent in node.parents if parent not in wait.done]
            if wait.feed:
                yield f"pipeline: each item enters {title(node)} as soon as it leaves {title(wait.feed)}."
            elif dropped:
                start = f"waits only for {listed([*map(title, wait.nodes)])}" if wait.nodes else "starts at once"
                yield f"narrow: {title(node)} {start}, since it does not read {listed(dropped)}."
        for arm in node.step.arms:
            yield from _changes(arm, told, caught)
        if (inner := node.step.inner) and inner not in told:
            told.add(inner)
            yield from (f"{change[:-1]} (in {node.id})." for change in _changes(inner, told, caught))
    for stage in stages(body):
        ranked = sorted(stage, key=lambda node: -timing.remaining[node])
        if ranked != stage:
            yield f"prioritize: when slots are short, the order is {listed([*map(title, ranked)])}."
