"""The compiler's stages, in order."""

from collections.abc import Callable, Mapping

from flowgraph.common.collector import without_collection
from flowgraph.compiler.addresses import give_addresses
from flowgraph.compiler.bounds import Bounds
from flowgraph.compiler.graph import Body, Step
from flowgraph.compiler.lower import BlockBuilder, Lowering
from flowgraph.compiler.passes.optimize import optimize
from flowgraph.compiler.scope import bind_body
from flowgraph.syntax import Problems, ast, format_flow


@without_collection()
def compile_flow(
    tree: ast.Body,
    steps: Mapping[str, Step],
    blocks: Mapping[str, BlockBuilder],
    source: Callable[[], str] | None = None,
) -> Body:
    """Lower, check and optimize. Raises `FlowError`, whose excerpts come from `source`."""
    problems = Problems(source or (lambda: format_flow(tree)))
    body = Lowering(steps, blocks, problems).body(tree, Body())
    bind_body(body, problems)
    problems.check()
    _complete(body)
    give_addresses(body)
    return body


def compile_step(name: str, step: Step) -> Body:
    """The flow of one step."""
    return compile_flow(ast.Body((ast.Name(name),)), {name: step}, {})


def _complete(body: Body) -> None:
    for node in body.nodes:
        for arm in node.step.arms:
            _complete(arm)
    body.barrier = any(node.step.barrier for node in body.nodes)
    body.bounds = Bounds.total(node.step.bounds(node) for node in body.nodes)
    inside = (check for node in body.nodes for inner in node.step.bodies for check in inner.checks)
    own = (node for node in body.nodes if node.step.needs_preparing)
    body.checks = list({node.step: node for node in (*own, *inside)}.values())
    optimize(body)
