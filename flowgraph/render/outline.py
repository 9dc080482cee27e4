"""A flow as nested parts: the one form in which flows, plans and runs are folded and drawn."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from flowgraph.agents.agent_step import AgentStep
from flowgraph.blocks.plan import PlanBlock
from flowgraph.compiler.graph import Body, Node, Step, Timing, Wait
from flowgraph.compiler.heading import Heading
from flowgraph.models.resolve import name_without_address
from flowgraph.render.tally import Row
from flowgraph.runtime.usage import Usage


@dataclass
class Facts:
    """What a run did at a part, over all its items and rounds."""

    statuses: Counter[str] = field(default_factory=Counter)
    steps: list[int] = field(default_factory=list)  # numbers in the trace
    seconds: list[float] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    critical: set[int] = field(default_factory=set)  # places on the critical path
    errors: dict[int, tuple[str, str]] = field(default_factory=dict)  # by step: where, and what; none from inside
    events: Counter[str] = field(default_factory=Counter)  # retries, tool calls and the like
    troubled: bool = False  # something in it failed or waits

    def add(self, other: Facts) -> None:
        self.statuses.update(other.statuses)
        self.steps += other.steps
        self.seconds += other.seconds
        self.usage += other.usage
        self.critical |= other.critical
        self.errors |= other.errors
        self.events.update(other.events)
        self.troubled |= other.troubled


@dataclass(eq=False)
class Part:
    name: str
    kind: str
    heading: Heading | None = None  # only a block has one
    notes: list[str] = field(default_factory=list)
    parents: list[Part] = field(default_factory=list)
    # Opened only if it is drawn: flows that hold each other twice over have exponentially many parts.
    inside: Callable[[], Inside] | None = None
    facts: Facts | None = None
    many: bool = False  # it runs, or may run, more than once
    size: int = 1  # the written steps that were folded into it
    waits: dict[Part, str] | None = None  # what it waits for once optimized, with a word on how

    @property
    def options(self) -> dict[str, str]:
        return self.heading["options"] if self.heading else {}


@dataclass
class Arm:
    parts: list[Part]
    title: str = ""


@dataclass
class Inside:
    arms: list[Arm]
    note: str = ""
    handoffs: dict[tuple[str, str], str] | None = None  # those taken, with their labels


Counts = Mapping[Node | str, Row]


def outline_of(body: Body, *, waits: bool = False, counts: Counts | None = None, ended: bool = False) -> list[Part]:
    """A part for each node, as written. `counts` are those of a run that is under way, or has just `ended`."""
    waits = waits and not body.caught
    inner = partial(outline_of, waits=waits, counts=counts, ended=ended)

    def part(node: Node) -> Part:
        step = node.step
        made = Part(
            node.name,
            step.kind,
            node.heading or (Heading(arguments=[], options={}) if step.head else None),
            _notes(step),
        )
        if node.step_name not in (None, node.name):
            made.notes.insert(0, f"runs {node.step_name}")
        if isinstance(step, PlanBlock):
            made.inside = lambda: _team(step)
        elif step.bodies:
            made.inside = lambda: Inside([Arm(inner(arm), arm.title) for arm in step.bodies])
        if counts is not None and not step.bodies and step.kind not in ("plan", "pass"):
            row = counts.get(node, Row(node.name))
            unstarted = Counter({"skipped" if ended else "waiting": max(row.total, 1) - row.statuses.total()})
            made.facts = Facts(row.statuses + unstarted, troubled=not row.statuses.keys() <= {"completed"})
        return made

    parts = {node: part(node) for node in body.nodes}
    for node, made in parts.items():
        made.parents = [parts[parent] for parent in node.parents]
        if waits:
            made.waits = {parts[other]: how for other, how in _waits(node, body.timing).items()}
    return list(parts.values())


def _waits(node: Node, timing: Timing) -> dict[Node, str]:
    """What it waits for. To wait for all that is before a step is also to wait for what that step was let off."""
    wait = timing.waits.get(node, Wait(settled=frozenset(node.parents)))
    before, implied = list(wait.settled), set()
    seen = set(before)
    for other in before:
        if other in timing.waits:
            implied.update(timing.before(other))
            before += [parent for parent in other.parents if parent not in seen]
            seen.update(other.parents)
    waited = sorted({*wait.nodes, *(seen - implied)}, key=lambda other: other.index)
    return {other: "item by item" if other is wait.feed else "" for other in waited}


def _notes(step: Step) -> list[str]:
    if not isinstance(step, AgentStep):
        return [step.kind] if step.kind in ("agent", "function", "approval") else []
    name = step.agent.model and name_without_address(step.agent.model)
    models = [name] if name else []
    tools = [tool.name for tool in step.tools.values()]
    return [" · ".join([step.kind, *models]), *[f"tools: {', '.join(tools)}"] * bool(tools)]


def _team(step: PlanBlock) -> Inside:
    lead = step.lead.agent.name
    planning = Part(lead, "agent", notes=["writes a plan"])
    kinds = {name: worker.kind for name, worker in step.team.workers.items()}
    workers = [Part(name, kind, notes=["as planned"], parents=[planning], many=True) for name, kind in kinds.items()]
    if step.team.inline:
        workers.append(Part("new agents", "agent", notes=["as planned"], parents=[planning], many=True))
    return Inside([Arm([planning, *workers, Part(lead, "agent", notes=["answers"], parents=workers)])])
