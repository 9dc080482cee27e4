"""The compiled form of a flow: bodies of nodes, each node holding a step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from flowgraph.compiler.bounds import Bounds
from flowgraph.compiler.heading import Heading
from flowgraph.syntax.ast import Position, Word

Schema = dict[str, Any]


class Step:
    """What the compiler knows of an agent, a function or a block. A subclass says what it does when it runs."""

    kind = "step"
    description = ""
    head = ""  # a block as written, without its bodies
    arms: Sequence[Body] = ()  # the bodies that a block may run
    inner: Body | None = None  # a nested flow, which has a scope of its own
    takes_slot = True
    exports = False  # the steps in its arms can be named from outside, and agents see them in its place
    fans_out = False  # its body runs for many items at once
    repeats = False  # its body runs in rounds, each seeing those before
    takes_turns = False  # its bodies run one after another, as often as they choose, and it deals with their failures
    picks_one_arm = False  # only one of its arms runs
    hands_on = False  # its output is its input
    shown = True  # agents see its output
    source: Reference | None = None  # the list that it fans out over
    through: Sequence[Node] = ()  # the fan-outs whose items its own are taken from, outermost first
    takes_whole_outputs = False  # each of its items is an output from an earlier fan-out, and not an entry of one
    needs_whole_source = False

    @property
    def schema(self) -> Schema | None:
        """The JSON Schema of its output, if that is known."""
        return None

    @property
    def input_schema(self) -> Schema | None:
        """The JSON Schema of the input that it expects, if it says."""
        return None

    @property
    def read_to_make(self) -> frozenset[Node | Body | Literal["task"]]:
        """For a fan-out, the values that functions read to make its list."""
        return frozenset()

    @property
    def bodies(self) -> Sequence[Body]:
        return (self.inner,) if self.inner else self.arms

    @property
    def barrier(self) -> bool:
        """Whether it has effects or decides what follows, so that the optimizer may move nothing past it."""
        return any(body.barrier for body in self.bodies)

    @property
    def needs_preparing(self) -> bool:
        """Whether a run must check something for it, such as a key, before any step starts."""
        return False

    @property
    def tool_names(self) -> Iterable[str]:
        """Its tools, and the steps inside those, as far as they are known before a run."""
        return ()

    @property
    def weight(self) -> float:
        """Its expected time, in model calls."""
        return max((body.timing.length for body in self.bodies), default=0.1)

    @property
    def definition(self) -> Any:
        """JSON that changes when the step is edited."""
        return [self.kind, self.head, *(body.definition for body in self.bodies)]

    @property
    def constants(self) -> Any:
        """JSON that changes with the immutable values that its functions and tools read."""
        return [node.step.constants for body in self.bodies for node in body.nodes]

    def advice(self, node: Node) -> Iterable[str]:
        """Warnings of what compiles, but is likely to fail or to be wasted after calls are paid for."""
        return ()

    def bounds(self, node: Node) -> Bounds:
        return self.inner.bounds if self.inner else Bounds()

    def sure_calls(self, node: Node) -> int:
        """The calls that it makes even if it fails."""
        return 0

    def sees(self, node: Node) -> str | None:
        """For a step that prompts a model and does not read all its ancestors, what the prompt holds."""
        return None


class Pass(Step):
    kind = "pass"
    hands_on = True
    takes_slot = False
    shown = False

    @property
    def weight(self) -> float:
        return 0.0


@dataclass(frozen=True, slots=True)
class Reference:
    """A name and fields, resolved. It is found `up` bodies outward, in or under `node`."""

    text: str
    name: str
    fields: tuple[str, ...]
    kind: Literal["task", "item", "step", "previous"]
    up: int = 0
    node: Node | None = None
    first_round: Reference | None = None  # what a `previous` means before there is a round to look back on
    declared: bool = False  # a schema lists the fields, so that one left out of a value is optional, not a mistake


@dataclass(eq=False, slots=True)
class Node:
    body: Body = field(repr=False)
    index: int  # in written order
    name: str
    position: Position
    step: Step
    named: bool = True  # false for `pass` and for an unlabelled block whose steps stand for it
    step_name: str | None = None  # its key among the flow's steps
    id: str = ""  # the name, numbered from its second use in the body
    address: str = ""  # by which a store knows it; see `addresses.py`
    nesting: str = ""  # the kinds of the blocks around it
    rank: int = 0  # in topological order
    parents: tuple[Node, ...] = field(default=(), repr=False)
    children: tuple[Node, ...] = field(default=(), repr=False)
    references: dict[str, Reference] = field(default_factory=dict, repr=False)
    # The nodes of the same body that it or its arms read; true where they read only an item's own output.
    reads: dict[Node, bool] = field(default_factory=dict, repr=False)
    template: Any = field(default=None, repr=False)  # its step's prompt, as it reads with the names in scope here
    reads_input: bool = False
    reads_all: bool = False
    is_read: bool = False
    heading: Heading | None = None  # a block's arguments and options

    def ancestors(self) -> list[Node]:
        """In written order. Not kept, since an ancestor set for each node is quadratic."""
        seen = set(self.parents)
        stack = list(seen)
        while stack:
            for parent in stack.pop().parents:
                if parent not in seen:
                    seen.add(parent)
                    stack.append(parent)
        return sorted(seen, key=lambda node: node.index)


@dataclass(frozen=True, slots=True)
class Wait:
    """A node's waits, where they differ from "all its ancestors"."""

    done: frozenset[Node] = frozenset()  # these have finished
    settled: frozenset[Node] = frozenset()  # these and all their ancestors have finished
    feed: Node | None = None  # this `each` has started, and hands over its items one by one

    @property
    def nodes(self) -> list[Node]:
        return sorted({*self.done, *self.settled, *filter(None, [self.feed])}, key=lambda node: node.index)


@dataclass(frozen=True, slots=True)
class Timing:
    waits: dict[Node, Wait] = field(default_factory=dict)
    remaining: dict[Node, float] = field(default_factory=dict)  # the longest path from a node's start to the end
    length: float = 0.0

    def before(self, node: Node) -> list[Node]:
        return self.waits[node].nodes if node in self.waits else list(node.parents)


@dataclass(frozen=True, slots=True)
class Schedule:
    """A graph of counters. Vertices below `len(priorities)` are nodes; the rest are joins, which take no time.

    Joins keep it linear in the flow's size: "all ancestors" is one edge even after some of them were let go early.
    """

    counts: list[int]
    followers: list[list[int]]
    starts: list[int]
    priorities: list[float]


@dataclass(eq=False, repr=False)
class Body:
    """A flow, or one body or arm of a block: a DAG and a scope."""

    owner: Node | None = None
    title: str = ""  # what an arm is called in diagrams and traces
    keys: tuple[Word, ...] = ()  # the values that lead a route into this arm
    item_name: str | None = None
    caught: bool = False  # its failure does not end the run, so its waits stay as written
    nodes: list[Node] = field(default_factory=list)
    order: list[Node] = field(default_factory=list)
    sinks: list[Node] = field(default_factory=list)
    exports: dict[str, Node] = field(default_factory=dict)  # name -> the last-written node that is or holds it
    barrier: bool = False
    bounds: Bounds = field(default_factory=Bounds)
    checks: list[Node] = field(default_factory=list)  # at any depth, a node for each step that needs preparing
    timing: Timing = field(init=False)
    written: Schedule = field(init=False)
    optimized: Schedule = field(init=False)

    @property
    def schema(self) -> Schema | None:
        return self.sinks[0].step.schema if len(self.sinks) == 1 else {"type": "array"}

    @property
    def definition(self) -> Any:
        return [(node.name, [parent.index for parent in node.parents], node.step.definition) for node in self.nodes]

    @property
    def sure_calls(self) -> int:
        """The calls that it makes even if it fails, where that is caught."""
        return sum(node.step.sure_calls(node) for node in self.nodes if not node.parents)

    @cached_property
    def layout(self) -> list[dict[str, Any]]:
        """Its nodes as plain data, from which a trace is drawn without the flow."""
        return [_laid_out(node) for node in self.nodes]

    def names(self) -> Iterator[str]:
        """Of every step and tool, through nested flows too."""
        for node in self.nodes:
            yield from filter(None, (node.name, node.step_name, *node.step.tool_names))
            for inner in node.step.bodies:
                yield from inner.names()

    def walk(self) -> Iterator[Node]:
        """Every node in written order, a block before its contents."""
        for node in self.nodes:
            yield node
            for arm in node.step.arms:
                yield from arm.walk()


def _laid_out(node: Node) -> dict[str, Any]:
    step = node.step
    described = {"name": node.name, "id": node.id, "kind": step.kind, "parents": [p.index for p in node.parents]}
    extras: dict[str, Any] = {"head": step.head, "heading": node.heading}
    if len(step.arms) > 1:
        extras["arms"] = {a.title or a.nodes[0].name: a.order[0].name + " …" * (len(a.nodes) > 1) for a in step.arms}
    return described | {name: value for name, value in extras.items() if value}
