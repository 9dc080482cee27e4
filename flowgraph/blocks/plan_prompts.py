"""What a lead is told when it plans, and when it combines the results."""

from collections.abc import Sequence
from typing import Any

from flowgraph.agents.prompt import Prompt, Worded
from flowgraph.blocks.plan_compiler import Team
from flowgraph.runtime.outcome import Failure
from flowgraph.steps.ancestry import Section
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


def planning_prompt(task: Any, team: Team, guideline: str) -> Prompt:
    about = {name: step.description for name, step in team.workers.items()}
    agents = Worded(about, lambda: "\n".join(f"- {name}: {text}".removesuffix(": ") for name, text in about.items()))
    instructions = Worded([bool(team.inline), team.limit, guideline], lambda: _instructions(team, guideline))
    return Prompt(
        [
            Section("task", "task", task),
            *[Section("agents", "agents", agents)] * bool(about),
            Section("instructions", "instructions", instructions),
        ]
    )


def _instructions(team: Team, guideline: str) -> str:
    inline = "You may define agents of your own in inline_agents." if team.inline else "Use only the agents listed."
    size = (
        f"Each step, and each item of a for_each, counts as one agent. The hard limit is {team.limit}. "
        f"Size guideline: {guideline} ({GUIDELINES[guideline]})."
    )
    return f"{_RULES}\n- {inline}\n- {size}\nA small plan, to show the form: {to_json(_example(team))}"


def _example(team: Team) -> dict[str, Any]:
    """Small models write a valid plan far more often when they have seen one."""
    names = list(team.workers) or ["analyst"]
    first = {"id": "facts", "agent": names[0], "prompt": "List the facts that matter in: {task}"}
    second = {"id": "review", "agent": names[-1], "prompt": "Judge these facts: {facts}"}
    inline = [{"name": "analyst", "system_prompt": "Be exact."}]
    phases = [{"title": "Gather", "steps": [first]}, {"title": "Judge", "steps": [second]}]
    return ({} if team.workers else {"inline_agents": inline}) | {"phases": phases, "return_steps": ["review"]}


def answering_prompt(task: Any, outputs: dict[str, Any], failures: Sequence[Failure]) -> Prompt:
    failed = [[failure.step, failure.item] for failure in failures]
    missing = Worded(failed, lambda: "\n".join(f"- {s} failed for the item {brief(item, 200)}" for s, item in failed))
    ask = "Your workers have finished. Answer the task from their outputs." + " Say what is missing." * bool(failed)
    return Prompt(
        [
            Section("task", "task", task),
            *(Section("output", name, value) for name, value in outputs.items()),
            *[Section("missing", "missing", missing)] * bool(failed),
            Section("instructions", "instructions", Worded(None, lambda: ask)),
        ]
    )
