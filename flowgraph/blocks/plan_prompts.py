"""What a lead is told when it plans, and when it combines the results."""

from collections.abc import Sequence
from typing import Any

from flowgraph.agents.prompted import Parts, render
from flowgraph.agents.view import Section
from flowgraph.blocks.plan_compiler import Team
from flowgraph.runtime.outcome import Failure
from flowgraph.values.text import brief, to_json

GUIDELINES = {
    "medium": "under 10 agents",
    "small": "under 5 agents",
    "large": "under 50 agents",
    "unrestricted": "as many agents as the task needs",
}

_RULES = """\
Do not do the task yourself. Write a plan, as JSON, for workers to carry out.
- Phases run in order, and the steps of a phase run together. Each step has a unique id: one word.
- A worker sees only its step's prompt. In a prompt, {task} is the task and {id} is the output of that step, which \
must be in an earlier phase.
- To run a step once for each entry of a list, give an earlier step an output_schema (JSON Schema) with an array \
field, set for_each to "id.field", and put {item} in the prompt. If that step had a for_each too, its lists are \
joined, and {id} is the one output that the item came from.
- return_steps lists the ids of the steps whose outputs you need for the final answer."""


def planning_prompt(task: Any, team: Team, guideline: str) -> Parts:
    listed = "\n".join(f"- {name}: {step.description}".removesuffix(": ") for name, step in team.workers.items())
    inline = "You may define agents of your own in inline_agents." if team.inline else "Use only the agents listed."
    size = (
        f"Each step, and each item of a for_each, counts as one agent. The hard limit is {team.limit}. "
        f"Size guideline: {guideline} ({GUIDELINES[guideline]})."
    )
    example = f"A small plan, to show the form: {to_json(_example(team))}"
    return render(
        [
            Section("task", "task", task),
            *[Section("agents", "agents", listed)] * bool(listed),
            Section("instructions", "instructions", f"{_RULES}\n- {inline}\n- {size}\n{example}"),
        ]
    )


def _example(team: Team) -> dict[str, Any]:
    """Small models write a valid plan far more often when they have seen one."""
    names = list(team.workers) or ["analyst"]
    first = {"id": "facts", "agent": names[0], "prompt": "List the facts that matter in: {task}"}
    second = {"id": "review", "agent": names[-1], "prompt": "Judge these facts: {facts}"}
    inline = [{"name": "analyst", "system_prompt": "Be exact."}]
    phases = [{"title": "Gather", "steps": [first]}, {"title": "Judge", "steps": [second]}]
    return ({} if team.workers else {"inline_agents": inline}) | {"phases": phases, "return_steps": ["review"]}


def answering_prompt(task: Any, outputs: dict[str, Any], failures: Sequence[Failure]) -> Parts:
    missing = "\n".join(f"- {failure.step} failed for the item {brief(failure.item, 200)}" for failure in failures)
    instructions = "Your workers have finished. Answer the task from their outputs."
    return render(
        [
            Section("task", "task", task),
            *(Section("output", name, value) for name, value in outputs.items()),
            *[Section("missing", "missing", missing)] * bool(missing),
            Section("instructions", "instructions", instructions + " Say what is missing." * bool(missing)),
        ]
    )
