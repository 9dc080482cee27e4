"""Checks a lead's plan, and compiles it as any flow is compiled."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from flowgraph.agents.agent import Agent
from flowgraph.agents.agent_step import AgentStep
from flowgraph.agents.delegate import Delegate
from flowgraph.agents.template import as_literal
from flowgraph.blocks.each import Each
from flowgraph.blocks.plan_data import Plan, PlanStep
from flowgraph.common.errors import StepError
from flowgraph.compiler import compile_flow
from flowgraph.compiler.graph import Body, Node, Reference, Step
from flowgraph.compiler.lower import Lowering, Unknown
from flowgraph.compiler.schemas import Shape
from flowgraph.models import InvalidReply, check_schema
from flowgraph.models.validation import unbounded_patterns
from flowgraph.runtime.reading import One, value_of
from flowgraph.runtime.scheduler import Job
from flowgraph.syntax import FlowError, ast
from flowgraph.syntax.names import canonical, is_plain

DEFAULT_MAX_AGENTS = 1000
NAMES_IN_A_PLAN = ("task", "item")
_MISSING = object()
_RESERVED = ("task", "item", "pass")


@dataclass(frozen=True)
class Team:
    """Who a plan may call on, and how often."""

    workers: Mapping[str, Step]
    inline: Agent | None  # the settings that an inline agent starts from, if those are allowed
    max_agents: int | None
    max_retries: int
    pipeline: bool | None

    @property
    def limit(self) -> int:
        return self.max_agents or DEFAULT_MAX_AGENTS


@dataclass
class _Headcount:
    limit: int
    count: int


class _CountedEach(Each):
    def __init__(self, heads: _Headcount, waits: bool, written: ast.Block, lowering: Lowering, node: Node) -> None:
        super().__init__(written, lowering, node)
        self._heads = heads
        self.needs_whole_source = waits

    def admit(self, job: Job, count: int) -> None:
        heads = self._heads
        if heads.count + count > heads.limit:
            raise StepError(
                f"The fan-out '{self.arms[0].nodes[0].name}' needs {count:,} more workers, which would make "
                f"{heads.count + count:,} and pass max_agents={heads.limit}."
            )
        heads.count += count


def compile_plan(plan: Plan, team: Team, task: Any) -> tuple[Body, ast.Body]:
    """A body that is good for one run. Raises `InvalidReply` with every mistake."""
    faults = _faults_of_form(plan, team)
    agents = dict(team.workers)
    for inline in plan.inline_agents if team.inline else ():
        if team.inline and inline.name.strip():
            # Braces in a lead's system prompt are text, and are not worth another try at the plan.
            settings = inline.model_dump() | {"system_prompt": as_literal(inline.system_prompt, NAMES_IN_A_PLAN)}
            agents[canonical(inline.name)] = team.inline.replace(**settings).as_step()
    steps = {canonical(step.id): _worker(step, agents, team, faults) for step in plan.steps}
    faults += _not_lists(plan, steps, task)
    fanned = {canonical(step.id) for step in plan.steps if step.for_each}
    phases = [ast.Group(tuple(_unit(step, fanned) for step in phase.steps)) for phase in plan.phases]
    parts = [phase if len(phase.parts) > 1 else phase.parts[0] for phase in phases]
    tree = ast.Body((ast.Chain(tuple(parts)) if len(parts) > 1 else parts[0],))
    # Single steps are counted from the start, so that no fan-out takes their places.
    heads = _Headcount(team.limit, sum(not step.for_each for step in plan.steps))
    waits = team.max_agents is not None if team.pipeline is None else not team.pipeline
    if heads.count > heads.limit:
        faults.append(f"The plan has {heads.count} steps, and the limit is {heads.limit} agents.")
    try:
        body = compile_flow(tree, steps, {"each": partial(_CountedEach, heads, waits)})
        faults += _missing_from_task(body, task) if not faults else ()
    except FlowError as error:
        faults += [
            mistake.summary.replace("each ", "for_each ", mistake.summary.startswith("each "))
            for mistake in error.errors
        ]
    if faults:
        raise InvalidReply("The plan cannot be run:\n" + "\n".join(f"- {fault}" for fault in dict.fromkeys(faults)))
    return body, tree


def _faults_of_form(plan: Plan, team: Team) -> list[str]:
    ids = Counter(canonical(step.id) for step in plan.steps)
    names = Counter([*team.workers, *(canonical(agent.name) for agent in plan.inline_agents)])
    unusable = [name for name in ids if not (is_plain(name) and "." not in name and any(map(str.isalpha, name)))]
    return [
        *(f"The step id '{name}' is a duplicate; ids must be unique." for name, uses in ids.items() if uses > 1),
        *(f"The step id '{name}' is reserved." for name in ids if name in _RESERVED),
        *(f"The step id '{name}' must be a word of letters, digits, _ and -." for name in unusable),
        *(f"The agent name '{name}' is a duplicate." for name, uses in names.items() if uses > 1),
        *["Inline agents are not allowed. Use the agents listed."] * bool(plan.inline_agents and not team.inline),
        *(f"return_steps names the unknown step '{name}'." for name in plan.return_steps if canonical(name) not in ids),
    ]


def _not_lists(plan: Plan, steps: Mapping[str, Step], task: Any) -> Iterator[str]:
    """What a written flow may leave until it runs, or use as a count, a plan may not."""
    for step in plan.steps:
        source = _source_of(step)
        name, *fields = source.split(".")
        if name == "task" and not isinstance(_field_of(task, fields), list | tuple):
            yield f"for_each needs a list, and '{source}' is none. Have an earlier step list the items."
        elif name in steps and (schema := steps[name].schema):
            shape = reduce(Shape.field, fields, Shape.of(schema))
            if str(shape) == "a number" and not fields:
                yield f"for_each needs a list, but '{name}' gives a number."
            elif not str(shape) and fields:
                yield f"for_each needs a list. In the output_schema of '{name}', give '{fields[-1]}' the type array."


def _field_of(value: Any, fields: Sequence[str]) -> Any:
    """`_MISSING` where there is none."""
    try:
        return value_of(One(value), {}, Reference("", "", tuple(fields), "task"))
    except StepError:
        return _MISSING


def _missing_from_task(body: Body, task: Any) -> Iterator[str]:
    for node in body.walk():
        for used in node.references.values():
            if used.kind == "task" and _field_of(task, used.fields) is _MISSING:
                yield f"The step '{node.name}' uses '{used.text}', but the task has no such field. Use {{task}}."


def _source_of(step: PlanStep) -> str:
    return canonical(step.for_each or "").strip("{}")


def _worker(step: PlanStep, agents: Mapping[str, Step], team: Team, faults: list[str]) -> Step:
    schema = step.output_schema or None
    if schema and (
        broken := check_schema(schema) or [f"leave out the pattern {p!r}" for p in unbounded_patterns(schema)]
    ):
        faults.append(f"The output_schema of '{step.id}' is not valid: {'; '.join(broken)}")
        return Unknown()
    worker = agents.get(canonical(step.agent))
    if worker is None:
        known = f"The agents are {', '.join(agents)}." if agents else "Define it in inline_agents."
        faults.append(f"The step '{step.id}' names the unknown agent '{step.agent}'. {known}")
        worker = Agent(name="unknown").as_step()  # so that the step's prompt is still checked
    if not isinstance(worker, AgentStep):
        return Delegate(canonical(step.agent), worker, step.prompt, schema, team.max_retries)
    changes: dict[str, Any] = {"prompt": step.prompt, "context": None, "retries": team.max_retries}
    changed: Step = worker.agent.replace(**changes, output=schema or worker.agent.output).as_step()
    return changed


def _unit(step: PlanStep, fanned: set[str]) -> ast.Unit:
    name = ast.Name(canonical(step.id))
    if not step.for_each:
        return name
    source = _source_of(step)
    options = {"on_error": "skip"} | ({"flatten": "true"} if source in fanned else {})
    return ast.Block(
        "each",
        (ast.Word(source, quoted=source.isdigit()),),
        tuple(ast.Option(option, ast.Word(value)) for option, value in options.items()),
        ast.Body((name,)),
    )
