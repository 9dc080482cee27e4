"""What 0.1 told a plan's lead, and the schema that it gave for the plan. The classes' names are in that schema."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from flowgraph.blocks.plan import LeadTurn
from flowgraph.blocks.plan_compiler import Team
from flowgraph.format_1.values import to_json
from flowgraph.format_1.view import Section

_GUIDELINES = {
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


class _Data(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class InlineAgent(_Data):
    name: str
    system_prompt: str


class PlanStep(_Data):
    id: str
    agent: str
    prompt: str
    for_each: str | None = None
    output_schema: dict[str, Any] | None = None


class Phase(_Data):
    title: str
    steps: list[PlanStep] = Field(min_length=1)


class Plan(_Data):
    name: str = ""
    description: str = ""
    inline_agents: list[InlineAgent] = []
    phases: list[Phase] = Field(min_length=1)
    return_steps: list[str] = []


def plan_schema(team: Team) -> dict[str, Any]:
    schema = Plan.model_json_schema()
    step = schema["$defs"]["PlanStep"]["properties"]
    step["id"]["pattern"] = "^[A-Za-z][A-Za-z0-9_]{0,39}$"
    if not team.inline:
        step["agent"]["enum"] = list(team.workers)
        del schema["properties"]["inline_agents"], schema["$defs"]["InlineAgent"]
    return schema


def lead_sections(turn: LeadTurn) -> Iterator[Section]:
    """Today's prompt has the data apart from its wording, so only the data is taken from it."""
    failed = []
    for kind, name, value, _ in turn.prompt.sections:
        if kind in ("task", "output"):
            yield Section(kind, name, value)
        elif kind == "missing":
            failed = value.data
        elif kind == "instructions" and turn.team:
            yield from _planning(turn.team, guideline=value.data[-1])
    if failed:
        lines = (f"- {step} failed for the item {_start_of(to_json(item))}" for step, item in failed)
        yield Section("missing", "missing", "\n".join(lines))
    if not turn.team:
        ask = "Your workers have finished. Answer the task from their outputs."
        yield Section("instructions", "instructions", ask + " Say what is missing." * bool(failed))


def _start_of(text: str) -> str:
    return text if len(text) <= 200 else text[:199] + "…"


def _planning(team: Team, guideline: str) -> Iterator[Section]:
    listed = "\n".join(f"- {name}: {step.description}".removesuffix(": ") for name, step in team.workers.items())
    inline = "You may define agents of your own in inline_agents." if team.inline else "Use only the agents listed."
    size = (
        f"Each step, and each item of a for_each, counts as one agent. The hard limit is {team.limit}. "
        f"Size guideline: {guideline} ({_GUIDELINES[guideline]})."
    )
    example = f"A small plan, to show the form: {to_json(_example(team))}"
    if listed:
        yield Section("agents", "agents", listed)
    yield Section("instructions", "instructions", f"{_RULES}\n- {inline}\n- {size}\n{example}")


def _example(team: Team) -> dict[str, Any]:
    names = list(team.workers) or ["analyst"]
    first = {"id": "facts", "agent": names[0], "prompt": "List the facts that matter in: {task}"}
    second = {"id": "review", "agent": names[-1], "prompt": "Judge these facts: {facts}"}
    inline = [{"name": "analyst", "system_prompt": "Be exact."}]
    phases = [{"title": "Gather", "steps": [first]}, {"title": "Judge", "steps": [second]}]
    return ({} if team.workers else {"inline_agents": inline}) | {"phases": phases, "return_steps": ["review"]}
