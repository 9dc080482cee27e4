"""`plan(lead, workers...)`: the lead writes a plan, the plan runs as a flow, and the lead combines what comes back."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from functools import cache
from typing import Any

from flowgraph.agents.agent import Agent
from flowgraph.agents.agent_step import AgentStep
from flowgraph.agents.output import Output
from flowgraph.agents.prompt import Prompt
from flowgraph.agents.settings import AgentSettings
from flowgraph.blocks.form import Form
from flowgraph.blocks.plan_compiler import NAMES_IN_A_PLAN, Team, compile_plan
from flowgraph.blocks.plan_data import Plan
from flowgraph.blocks.plan_prompts import GUIDELINES, answering_prompt, planning_prompt
from flowgraph.common.errors import StepError
from flowgraph.compiler.bounds import Bounds
from flowgraph.compiler.compile import compile_step
from flowgraph.compiler.graph import Body, Node, Schema, Step
from flowgraph.compiler.lower import Lowering, Unknown
from flowgraph.compiler.scope import Scope
from flowgraph.models import Model
from flowgraph.runs.launch import Program
from flowgraph.runs.result import RunResult
from flowgraph.runtime.options import Options, check_number
from flowgraph.runtime.run import Run
from flowgraph.runtime.scheduler import Job, Runnable, prepare_steps
from flowgraph.steps.nested import Change, NestedFlow
from flowgraph.syntax import ast, format_flow
from flowgraph.syntax.names import canonical

_LEAST = {"max_agents": 1, "max_concurrent_agents": 1, "max_retries": 0, "max_plan_attempts": 1}


@dataclass(frozen=True)
class PlanSettings:
    model_name: str | Model | None = None
    worker_model_name: str | Model | None = None
    allow_inline_agents: bool = True
    size_guideline: str = "medium"
    max_agents: int | None = None
    max_concurrent_agents: int | None = None
    max_retries: int = 2
    max_plan_attempts: int = 3
    pipeline: bool | None = None

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), int, least)
        if self.size_guideline not in GUIDELINES:
            raise ValueError(f"size_guideline must be one of {', '.join(GUIDELINES)}, not {self.size_guideline!r}.")


@dataclass
class PlanRecord:
    """Attached to a plan's job."""

    plan: Plan
    body: Body
    source: str


def plan_block(written: ast.Block, lowering: Lowering, node: Node) -> Step:
    form = Form(written, lowering, node, "plan(lead, reader, checker, max_agents=60)")
    team = form.steps("a lead")
    defaults = {field.name: field.default for field in fields(PlanSettings)}
    given: dict[str, Any] = {name: form.number(name, defaults[name], least) for name, least in _LEAST.items()}
    given |= {name: form.flag(name, defaults[name]) for name in ("allow_inline_agents", "pipeline")}
    given |= {name: word.text for name in ("model_name", "worker_model_name") if (word := form.word(name))}
    settings = PlanSettings(size_guideline=form.choice("size_guideline", *GUIDELINES), **given)
    head = form.done()
    if not team or isinstance(team[0][1], Unknown):
        return Unknown()
    (lead_name, lead), *workers = team
    try:
        if not isinstance(lead, AgentStep):
            raise ValueError(f"The lead of a plan must be an Agent, and '{lead_name.text}' is not.")
        return PlanBlock(lead.agent, {word.text: step for word, step in workers}, settings, head)
    except ValueError as error:
        form.error(str(error), lead_name.position)
        return Unknown()


class PlanBlock(Runnable):
    kind = "plan"
    takes_slot = False
    on_end: Callable[[Job], object] | None = None  # is shown the job, however it ended

    def __init__(
        self, lead: AgentSettings, workers: Mapping[str, Step], settings: PlanSettings, head: str = "plan"
    ) -> None:
        if not (workers or settings.allow_inline_agents):
            raise ValueError("With no workers and no inline agents, no plan is possible.")
        if settings.model_name and not lead.model:
            lead = lead.replace(model=settings.model_name)
        self.head = head
        self.lead: AgentStep = lead.as_step()
        self._settings = settings
        model = _worker_model(lead, settings.worker_model_name)
        inline = Agent(name="worker", **model) if settings.allow_inline_agents else None
        equipped = _with_defaults(model, settings.max_retries)
        workers = {name: equipped(step) for name, step in workers.items()}
        self.team = Team(workers, inline, settings.max_agents, settings.max_retries, settings.pipeline)
        self._planner = (
            lead.replace(prompt=None, context=None, max_loops=1).as_step().varied(output=self._plan_output())
        )

    def _plan_output(self) -> Output:
        output = Output(Plan)
        schema = output.schema
        # These narrow only what the lead is offered, so that a model held to the schema cannot make such mistakes.
        step = schema["$defs"]["PlanStep"]["properties"]
        step["id"]["pattern"] = "^[A-Za-z][A-Za-z0-9_]{0,39}$"
        if not self.team.inline:
            step["agent"]["enum"] = list(self.team.workers)
            del schema["properties"]["inline_agents"], schema["$defs"]["InlineAgent"]
        return output

    @property
    def schema(self) -> Schema | None:
        return self.lead.schema

    @property
    def barrier(self) -> bool:
        return any(step.barrier for step in (self.lead, *self.team.workers.values()))

    @property
    def weight(self) -> float:
        return 5.0

    @property
    def definition(self) -> Any:
        return [self.head, self.lead.definition, *(step.definition for step in self.team.workers.values())]

    @property
    def tool_names(self) -> Iterable[str]:
        return [name for step in (self.lead, *self.team.workers.values()) for name in step.tool_names]

    def bind(self, scope: Scope) -> None:
        self.lead.bind(scope)
        for name, worker in self.team.workers.items():
            if isinstance(worker, AgentStep):
                worker.check_system_prompt(scope, name, NAMES_IN_A_PLAN)

    def sees(self, node: Node) -> str | None:
        return self.lead.sees(node)

    def bounds(self, node: Node) -> Bounds:
        workers = [step.bounds(node).max_calls for step in self.team.workers.values()]
        most = self._planner.bounds(node).max_calls + self.lead.bounds(node).max_calls
        return Bounds.between(2, most + self.team.limit * max([1, *workers]) if most < math.inf else most)

    def prepare(self, run: Run) -> None:
        self.lead.prepare(run)
        inline = {"worker": self.team.inline.as_step()} if self.team.inline else {}
        for name, step in (*self.team.workers.items(), *inline.items()):
            try:
                prepare_steps([step, *(check.step for body in step.bodies for check in body.checks)], run)
            except Exception as error:
                error.args = (f"for '{name}', {error}",)
                raise

    async def run(self, job: Job) -> Any:
        try:
            return await self._plan_and_answer(job)
        finally:
            if self.on_end:
                self.on_end(job)

    async def _plan_and_answer(self, job: Job) -> Any:
        lead, settings = self.lead, self._settings
        task = job.frame.task if _sees_task_alone(lead, job) else lead.text_to_hand_on(job)

        def check(plan: Plan) -> dict[str, Any]:
            body, tree = compile_plan(plan, self.team, task)
            job.attach(PlanRecord(plan, body, format_flow(tree)))
            return plan.model_dump(exclude_none=True)

        prompt = planning_prompt(task, self.team, settings.size_guideline)
        await self._ask(job, "plan", LeadTurn(self._planner, prompt, check, settings.max_plan_attempts - 1, self.team))
        if (record := job.find(PlanRecord)) is None:
            raise StepError("The lead has given no plan.")  # only a survey goes on without one
        options = Options(concurrency=settings.max_concurrent_agents)
        work = await Program(record.body, record.source, RunResult).run_as_step(job, task, options, "work")
        wanted = record.plan.return_steps or [step.id for step in record.plan.phases[-1].steps]
        outputs = {name: work.outputs.get(name) for name in map(canonical, wanted)}
        return await self._ask(job, "answer", LeadTurn(lead, answering_prompt(task, outputs, work.failures)))

    async def _ask(self, job: Job, tag: str, step: Step) -> Any:
        program = Program(compile_step(self.lead.agent.name, step), tag, RunResult)
        return (await program.run_as_step(job, None, Options(), tag)).output


class LeadTurn(Runnable):
    kind = "agent"

    def __init__(
        self, lead: AgentStep, prompt: Prompt, check: Any = None, repairs: int | None = None, team: Team | None = None
    ) -> None:
        self.team = team  # whom it plans for, or `None` in the turn that gives the answer
        self.lead, self.prompt, self._check, self._repairs = lead, prompt, check, repairs

    async def run(self, job: Job) -> Any:
        return await self.lead.converse(job, self.prompt).answer(self._check, self._repairs)


def _sees_task_alone(lead: AgentStep, job: Job) -> bool:
    return lead.template is None and [section.kind for section in lead.sections(job)] == ["task"]


def _with_defaults(model: dict[str, Any], retries: int) -> Change:
    """Gives a worker, or the agents of one that is a flow, the settings that they leave open. Tools keep their own."""

    @cache
    def change(step: Step) -> Step:
        if isinstance(step, NestedFlow):
            return step.rebuilt(change)
        if not isinstance(step, AgentStep):
            return step
        agent = step.agent
        defaults = model | {"rate_limit": agent.rate_limit or model.get("rate_limit")} if step.lacks_model else {}
        own_retries = "retries" in agent.model_fields_set
        return step.varied(agent=agent.replace(**defaults, retries=agent.retries if own_retries else retries))

    return change


def _worker_model(lead: AgentSettings, chosen: str | Model | None) -> dict[str, Any]:
    """Workers default to the lead's model. Its key goes along only to the server or provider it was given for."""
    if chosen is None or chosen == lead.model:
        return {name: getattr(lead, name) for name in ("model", "base_url", "api_key", "rate_limit")}
    return {"model": chosen, **lead.as_step().endpoint_for(chosen)}
