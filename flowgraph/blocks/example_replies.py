"""Makes up the answer to a model's request, for dry runs and tests. A lead gets a plan that can be run."""

from typing import Any

from flowgraph.blocks.plan import LeadTurn
from flowgraph.blocks.plan_compiler import Team
from flowgraph.compiler.examples import Choose, Matching, example_of, plainest
from flowgraph.models import Request
from flowgraph.runtime.scheduler import current_job
from flowgraph.values.text import to_json

_LIST = {
    "type": "object",
    "properties": {"items": {"type": "array", "items": {"type": "string"}}},
    "required": ["items"],
}


def example_reply(request: Request, choose: Choose = plainest, matching: Matching | None = None) -> str:
    """Text, or JSON that fits the request's schema. Raises `ValueError` as `example_of` does."""
    schema = request.schema
    if schema is None:
        return f"{request.agent}'s answer"
    if (job := current_job.get()) and isinstance(step := job.node.step, LeadTurn) and step.team:
        return to_json(_plan(step.team, choose))
    return to_json(example_of(schema, request.agent, choose, matching))


def _plan(team: Team, choose: Choose) -> dict[str, Any]:
    """A phase for each worker. `choose` may add a worker that lists items and one that fans out over them."""
    workers, limit = list(team.workers), team.limit
    steps: list[dict[str, Any]] = [
        {"id": f"step{n}", "agent": agent, "prompt": f"{{step{n - 1}}}" if n > 1 else "{task}"}
        for n, agent in enumerate((workers or ["worker"])[:limit], 1)
    ]
    if limit >= len(steps) + 4 and choose(2):
        fan_out = {"id": "each_item", "agent": steps[-1]["agent"], "prompt": "{item}", "for_each": "list.items"}
        lister = {"id": "list", "agent": steps[0]["agent"], "prompt": "{task}", "output_schema": _LIST}
        steps += [lister, fan_out]
    inline = {} if workers else {"inline_agents": [{"name": "worker", "system_prompt": "Do as you are asked."}]}
    return inline | {"phases": [{"title": step["id"], "steps": [step]} for step in steps]}
