"""Lowers an AST to a DAG for each body, and looks up its steps and blocks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise, product
from typing import TYPE_CHECKING

from flowgraph import limits
from flowgraph.compiler.graph import Body, Node, Pass, Step
from flowgraph.syntax import Problems, ast, nearest

if TYPE_CHECKING:
    import networkx as nx

BlockBuilder = Callable[[ast.Block, "Lowering", Node], Step]


class Unknown(Step):
    """Stands in for what could not be lowered, so that the rest can still be checked."""


class Lowering:
    def __init__(self, steps: Mapping[str, Step], blocks: Mapping[str, BlockBuilder], problems: Problems) -> None:
        self.steps = steps
        self.blocks = blocks
        self.problems = problems
        self._edges = 0

    def step(self, name: str, position: ast.Position) -> Step:
        if (step := self.steps.get(name)) is not None:
            return step
        hint = f" As a block, {name} needs its brackets." if name in self.blocks else ""
        self.problems.add(f"Agent '{name}' is not registered.{hint}", position, nearest(name, self.steps))
        return Unknown()

    def lone(self, name: str, step: Step, body: Body, position: ast.Position) -> Body:
        """Fill `body` with one node."""
        body.nodes.append(Node(body, 0, name, position, step))
        return self._finish(body, [])

    def body(self, written: ast.Body, body: Body) -> Body:
        """Fill `body` with the nodes and edges of `written`."""
        if not written.statements and body.owner:
            self.problems.add("These braces hold no step.", body.owner.position)
        nodes = self._nodes(written, body)
        edges: list[tuple[int, int]] = []
        for statement in written.statements:
            self._connect(statement, nodes, edges)
        return self._finish(body, edges)

    def _nodes(self, written: ast.Body, body: Body) -> Iterator[Node]:
        """The node of each unit, in written order."""
        statements = [list(_units(statement)) for statement in written.statements]
        labelled: dict[str, ast.Unit] = {}
        taken = False
        for units in statements:
            here = set()
            for unit in units:
                if unit.label is not None:
                    if labelled.setdefault(unit.label, unit) != unit or unit.label in here:
                        self.problems.add(f"The label '{unit.label}' is already taken.", unit.position)
                        taken = True
                    here.add(unit.label)
        if taken:
            self.problems.check()  # it is unclear what the label's other uses mean
        spread = Counter(name for units in statements for name in set(map(_written_name, units)))
        shared: dict[str, Node] = {}
        placed = []
        for units in statements:
            here = set()
            for unit in units:
                name = _written_name(unit)
                if name is None or (spread[name] == 1 and name not in labelled):
                    placed.append(self._node(unit, body))
                    continue
                if name in here and name not in labelled:
                    self.problems.add(
                        f"'{name}' is twice in this statement and also in another, so it is unclear which one that "
                        f"means. Give one a label, as in 'again: {name}'.",
                        unit.position,
                    )
                    placed.append(self._node(unit, body))
                    continue
                here.add(name)
                if name not in shared:
                    shared[name] = self._node(labelled.get(name, unit), body)
                placed.append(shared[name])
        return iter(placed)

    def _node(self, unit: ast.Unit, body: Body) -> Node:
        node = Node(body, len(body.nodes), _written_name(unit) or "pass", unit.position, Unknown())
        body.nodes.append(node)
        match unit:
            case ast.Name(name):
                node.step, node.step_name = self.step(name, unit.position), name
            case ast.Pass(label):
                node.step, node.named = Pass(), label is not None
            case ast.Block(kind) if kind in self.blocks:
                node.name = unit.label or kind
                node.step = self.blocks[kind](unit, self, node)
                node.named = unit.label is not None or not node.step.exports
            case ast.Block(kind):
                known = ", ".join(self.blocks)
                message = f"'{kind}' stands before a bracket but is no block. The blocks are {known}."
                self.problems.add(message, unit.position, nearest(kind, self.blocks))
        if node.name == "task":
            self.problems.add("'task' means the run's task. Give this step another name or a label.", unit.position)
        return node

    def _connect(
        self, expression: ast.Expression, nodes: Iterator[Node], edges: list[tuple[int, int]]
    ) -> tuple[list[int], list[int]]:
        """Add the edges inside `expression`, and give its first and last nodes."""
        if not isinstance(expression, ast.Chain | ast.Group):
            only = [next(nodes).index]
            return only, only
        ends = [self._connect(part, nodes, edges) for part in expression.parts]
        if isinstance(expression, ast.Group):
            return [n for first, _ in ends for n in first], [n for _, last in ends for n in last]
        joins = [(last, first) for (_, last), (first, _) in pairwise(ends)]
        self._edges += sum(len(last) * len(first) for last, first in joins)
        if self._edges > limits.edges:
            position = next(_units(expression)).position
            raise self.problems.fatal(limits.past("edges", "The flow has too many edges"), position)
        for last, first in joins:
            edges.extend(product(last, first))
        return ends[0][0], ends[-1][1]

    def _finish(self, body: Body, edges: list[tuple[int, int]]) -> Body:
        nodes = body.nodes
        # Without edges there is nothing to sort, and a lone agent need not wait for networkx to load.
        body.order = self._sort(body, edges) if edges else nodes
        for rank, node in enumerate(body.order):
            node.rank = rank
        uses: Counter[str] = Counter()
        for node in nodes:
            node.id = _numbered(node.name, uses)
            if node.step.exports:
                body.exports.update((name, node) for arm in node.step.arms for name in arm.exports)
            if node.named:
                body.exports[node.name] = node
        body.sinks = [node for node in nodes if not node.children]
        return body

    def _sort(self, body: Body, edges: list[tuple[int, int]]) -> list[Node]:
        """Link the nodes, and give them in topological order."""
        import networkx as nx

        nodes = body.nodes
        dag: nx.DiGraph[int] = nx.DiGraph()
        dag.add_nodes_from(range(len(nodes)))
        dag.add_edges_from(edges)
        try:
            order = [nodes[index] for index in nx.topological_sort(dag)]
        except nx.NetworkXUnfeasible:
            self._report_cycle(body, dag)
            dag.remove_edges_from([(a, b) for a, b in edges if a >= b])  # so that the remaining checks can be made
            order = nodes
        for node, parents, children in zip(nodes, dag.pred.values(), dag.succ.values(), strict=True):
            node.parents = tuple([nodes[index] for index in sorted(parents)])
            node.children = tuple([nodes[index] for index in sorted(children)])
        return order

    def _report_cycle(self, body: Body, dag: nx.DiGraph[int]) -> None:
        import networkx as nx

        knot = next(
            part
            for part in nx.strongly_connected_components(dag)
            if len(part) > 1 or dag.has_edge(min(part), min(part))
        )
        cycle = [body.nodes[edge[0]] for edge in nx.find_cycle(dag.subgraph(knot), min(knot))]
        names = [node.name for node in cycle] if len(cycle) < 12 else [cycle[0].name, cycle[1].name, "…"]
        self.problems.add(
            f"These steps form a cycle: {' -> '.join([*names, names[0]])}. "
            f"To repeat them, write loop(max=3) {{ {' -> '.join(names)} }}.",
            cycle[-1].position,
        )


def _numbered(name: str, uses: Counter[str]) -> str:
    """A name that `uses` has not seen, even where a quoted name looks like a numbered one."""
    numbered = name
    while numbered in uses:
        uses[name] += 1
        numbered = f"{name}#{uses[name]}"
    uses[numbered] = 1
    return numbered


def _written_name(unit: ast.Unit) -> str | None:
    return unit.label or (unit.name if isinstance(unit, ast.Name) else None)


def _units(expression: ast.Expression) -> Iterator[ast.Unit]:
    if isinstance(expression, ast.Chain | ast.Group):
        for part in expression.parts:
            yield from _units(part)
    else:
        yield expression
