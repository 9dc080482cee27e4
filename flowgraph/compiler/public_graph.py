"""A flow as a networkx graph, and a networkx graph as a flow."""

from typing import Any

import networkx as nx

from flowgraph import limits
from flowgraph.compiler.graph import Body
from flowgraph.syntax import FlowError, ast
from flowgraph.syntax.names import canonical


def graph_of(body: Body) -> "nx.DiGraph[str]":
    """A node for each step or block. A block's `bodies` are graphs of the same kind."""
    graph: nx.DiGraph[str] = nx.DiGraph(title=body.title)
    for node in body.nodes:
        step = node.step
        graph.add_node(
            node.id,
            name=node.name,
            kind=step.kind,
            step=node.step_name,
            head=step.head,
            line=node.position.line,
            column=node.position.column,
            bodies=[graph_of(arm) for arm in step.arms],
        )
    graph.add_edges_from((parent.id, node.id) for node in body.nodes for parent in node.parents)
    frozen: nx.DiGraph[str] = nx.freeze(graph)
    return frozen


def tree_of(graph: "nx.DiGraph[Any]") -> ast.Body:
    """A statement for each node, which fixes the written order, and then one for each edge."""
    if not graph.is_directed() or not len(graph):
        raise FlowError("A flow's graph must be directed, and have at least one node.")
    if graph.number_of_edges() > limits.edges:
        raise FlowError(limits.past("edges", "The flow has too many edges"))
    names = {node: canonical(str(node)) for node in graph}
    if len(set(names.values())) < len(names):
        raise FlowError("Two nodes of the graph have the same name as text.")
    statements: list[ast.Expression] = []
    for node, facts in graph.nodes(data=True):
        name, position = names[node], ast.Position(len(statements) + 1)
        step = canonical(str(facts.get("step") or name))
        if facts.get("kind") == "pass":
            statements.append(ast.Pass(name, position=position))
        else:
            statements.append(ast.Name(step, None if step == name else name, position=position))
    for edge in graph.edges():
        position = ast.Position(len(statements) + 1)
        statements.append(ast.Chain(tuple(ast.Name(names[end], position=position) for end in edge)))
    return ast.Body(tuple(statements))
