"""The compiled form of a flow: bodies of nodes, each node holding a step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from flowgraph.compiler.bounds import Bounds
from flowgraph.compiler.heading import Heading
from flowgraph.syntax.ast import Position, Word

if TYPE_CHECKING:
    from flowgraph.compiler.schedule import Schedule, Timing
    from flowgraph.compiler.scope import Scope
    from flowgraph.runtime.job import Job
    from flowgraph.runtime.run import Run

Schema = dict[str, Any]


class Step:
    """What a node does. Agents, functions and blocks each tell the compiler and the scheduler about themselves here."""

    kind = "step"
    description = ""
    head = ""  # a block as written, without its bodies
    arms: Sequence[Body] = ()  # the bodies that a block may run
    inner: Body | None = None  # a nested flow, which has a scope of its own
    takes_slot = True
    exports = False  # the steps in its arms can be named from outside, and agents see them in its place
    fans_out = False  # its body runs for many items at once
    repeats = False  # its body runs in rounds, each seeing those before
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
    def weight(self) -> float:
        """Its expected time, in model calls."""
        return max((body.timing.length for body in self.bodies), default=0.1)

    @property
    def definition(self) -> Any:
        """JSON that changes when the step is edited."""
        return [self.kind, self.head, *(body.definition for body in self.bodies)]

    def bind(self, scope: Scope) -> None:
        """Tell `scope` what the step reads, and report the mistakes in that."""
        scope.read_input()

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

    def prepare(self, run: Run) -> None:
        """Raise if the step is bound to fail in this run. Called before any step starts."""

    async def run(self, job: Job) -> Any:
        raise NotImplementedError


class Pass(Step):
    kind = "pass"
    hands_on = True
    takes_slot = False
    shown = False

    @property
    def weight(self) -> float:
        return 0.0

    async def run(self, job: Job) -> Any:
        return job.input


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
    place: str = ""  # like `id`, but unchanged by edits elsewhere in the body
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
    checks: list[Node] = field(default_factory=list)  # at any depth, a node for each step with a `prepare`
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

    def walk(self) -> Iterator[Node]:
        """Every node in written order, a block before its contents."""
        for node in self.nodes:
            yield node
            for arm in node.step.arms:
                yield from arm.walk()
