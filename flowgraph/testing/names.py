"""The names that a test may ask about. A misspelt one must be an error, or its invariant would hold for nothing."""

from collections.abc import Collection, Iterator

from flowgraph.agents.agent_step import AgentStep
from flowgraph.agents.tools import FlowTool
from flowgraph.blocks.plan import PlanBlock
from flowgraph.compiler.graph import Body, Step
from flowgraph.syntax import did_you_mean, nearest


def names_in(body: Body) -> Iterator[str]:
    for node in body.nodes:
        yield node.name
        yield from _names_under(node.step)


def _names_under(step: Step) -> Iterator[str]:
    for body in step.bodies:
        yield from names_in(body)
    if isinstance(step, PlanBlock):
        yield from step.team.workers
        for member in (step.lead, *step.team.workers.values()):
            yield from _names_under(member)
    elif isinstance(step, AgentStep):
        yield step.agent.name
        for tool in step.tools.values():
            yield tool.name
            yield from names_in(tool.program.body) if isinstance(tool, FlowTool) else ()


def check_name(name: str, known: Collection[str]) -> None:
    if name not in known:
        near = nearest(name, known)
        advice = did_you_mean(near, "For one that appears only as the flow runs, use `happenings`.")
        raise ValueError(f"The flow has no step, agent or tool '{name}'.{advice}")
