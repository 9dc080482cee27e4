"""`PhasedFanOutWorkflow`: a lead plans the work, workers do it, and the lead answers."""

from __future__ import annotations

from collections.abc import Awaitable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from flowgraph.agents.agent import Agent
from flowgraph.agents.bare_answer import require_answer
from flowgraph.blocks.plan import PlanBlock, PlanRecord, PlanSettings
from flowgraph.flow import Flow
from flowgraph.models import Model
from flowgraph.patterns.base import Pattern
from flowgraph.patterns.transcript import Row, check_output_type, formatted
from flowgraph.render.plan import DrawablePlan
from flowgraph.runs.result import RunError, RunResult, SetupError
from flowgraph.runtime.bridge import run_sync
from flowgraph.runtime.options import StorePath
from flowgraph.runtime.scheduler import Frame
from flowgraph.runtime.usage import Usage
from flowgraph.steps.table import step_table
from flowgraph.syntax.names import canonical

_LEAD_PROMPT = "You lead a team. You split a task into steps for your workers, and combine what they find."


class PhasedFanOutWorkflowError(RunError):
    """No valid plan, a failed single step, or a fan-out past `max_agents`."""


@dataclass(frozen=True)
class _Outcome:
    plan: DrawablePlan | None = None
    run: dict[str, Any] = field(default_factory=lambda: {"agent_count": 0, "outputs": {}, "failures": []})
    usage: dict[str, Any] = field(default_factory=Usage().to_dict)


@dataclass
class _Latest:
    outcome: _Outcome


# A thread or task that has run a workflow reads its own run, whatever others have finished since.
_own: ContextVar[Mapping[PhasedFanOutWorkflow, _Latest]] = ContextVar("flowgraph_last_plan")


class PhasedFanOutWorkflow(Pattern):
    def __init__(
        self,
        model_name: str | Model | None = None,
        worker_model_name: str | Model | None = None,
        lead_agent: Agent | None = None,
        agents: Iterable[Any] | Mapping[str, Any] | None = None,
        allow_inline_agents: bool = True,
        size_guideline: str = "medium",
        max_agents: int | None = None,
        max_concurrent_agents: int = 16,
        max_retries: int = 2,
        max_plan_attempts: int = 3,
        output_type: str = "final",
        pipeline: bool | None = None,
        name: str = "PhasedFanOutWorkflow",
        description: str = "Plans a task, has workers carry the plan out, and combines their results.",
    ) -> None:
        if not isinstance(lead_agent, Agent | None):
            raise ValueError(f"lead_agent must be a flowgraph Agent, not {type(lead_agent).__name__}.")
        settings = PlanSettings(
            model_name, worker_model_name, allow_inline_agents, size_guideline, max_agents, max_concurrent_agents,
            max_retries, max_plan_attempts, pipeline,
        )  # fmt: skip
        lead = lead_agent or Agent(name="lead", system_prompt=_LEAD_PROMPT)
        block = PlanBlock(lead, step_table(agents or ()), settings)
        block.on_end = lambda job: self._keep(job.frame)
        self.name = name
        self.description = description
        self.output_type = check_output_type(output_type)
        self._concurrency = max_concurrent_agents
        self._flow = Flow("plan", {"plan": block}, name=name, description=description)
        self._latest = _Latest(_Outcome())

    @property
    def last_plan(self) -> DrawablePlan | None:
        return self._visible.outcome.plan

    @property
    def last_run(self) -> dict[str, Any]:
        """`agent_count`, `outputs` by step id, and `failures`."""
        return self._visible.outcome.run

    @property
    def usage(self) -> dict[str, Any]:
        return self._visible.outcome.usage

    @property
    def _visible(self) -> _Latest:
        return _own.get({}).get(self, self._latest)

    def to_flow(self) -> Flow:
        return self._flow

    def run(self, task: Any, img: Any = None, **options: Any) -> Any:
        """Takes a flow's run options, and raises `PhasedFanOutWorkflowError`."""
        with self._own_outcome():
            return self._conclude(run_sync(_kept(self._start(task, img, options))))

    __call__ = run

    async def arun(self, task: Any, img: Any = None, **options: Any) -> Any:
        with self._own_outcome():
            return self._conclude(await _kept(self._start(task, img, options)))

    def resume(self, run_id: str, store: StorePath = True, answers: Any = None, **options: Any) -> Any:
        """As `Flow.resume`, with the output formatted."""
        options = {"concurrency": self._concurrency} | options
        with self._own_outcome():
            return self._conclude(run_sync(_kept(self._flow.aresume(run_id, store, answers, **options))))

    def _start(self, task: Any, img: Any, options: dict[str, Any]) -> Awaitable[RunResult]:
        return self._flow.arun(task, **{"images": img, "concurrency": self._concurrency} | options)

    def _conclude(self, result: RunResult) -> Any:
        outcome = self._visible.outcome
        try:
            require_answer(result)
        except RunError as error:
            raise PhasedFanOutWorkflowError(str(error), result, error.step, error.cause) from error.cause
        if self.output_type == "final" or outcome.plan is None:
            return result.output
        lead = result.frame.jobs[0].frames[0].jobs[0].node.name
        steps = [
            Row(f"{phase.title} / {step.id}", outcome.run["outputs"].get(canonical(step.id)))
            for phase in outcome.plan.phases
            for step in phase.steps
        ]
        plan = Row(lead, outcome.plan.model_dump_json(exclude_none=True))
        return formatted([Row("User", result.frame.task), plan, *steps, Row(lead, result.output)], self.output_type)

    @contextmanager
    def _own_outcome(self) -> Iterator[None]:
        """Gives this call a place for its outcome, which no run beside it writes to. `_keep` fills it in."""
        shared, own = self._visible, _Latest(_Outcome())
        _own.set(WeakKeyDictionary({**_own.get({}), self: own}))
        try:
            yield
        finally:
            self._latest.outcome = shared.outcome = own.outcome

    def _keep(self, root: Frame) -> None:
        outcome = _outcome_of(root)
        # Whoever started this task or thread may be waiting to read it.
        self._latest.outcome = self._visible.outcome = outcome
        _own.set(WeakKeyDictionary({**_own.get({}), self: _Latest(outcome)}))


async def _kept(run: Awaitable[RunResult]) -> RunResult:
    """The result of a run, also of one that failed."""
    try:
        return await run
    except SetupError:
        raise
    except RunError as error:
        return error.result


def _outcome_of(root: Frame) -> _Outcome:
    job, usage = root.jobs[0], root.run.usage.to_dict()
    record = job.find(PlanRecord)
    if record is None or len(job.frames) < 2:
        return _Outcome(DrawablePlan.of(record) if record else None, usage=usage)
    work = RunResult(job.frames[1])
    phases = {canonical(step.id): phase.title for phase in record.plan.phases for step in phase.steps}
    frames = [work.frame, *(frame for each in work.frame.jobs if each.node.step.fans_out for frame in each.frames)]
    workers = [w for frame in frames for w in frame.jobs if w.started is not None and not w.node.step.fans_out]
    failed = [(w.node.name, w.failure) for w in workers if w.failure]
    failures = [{"phase": phases[name], "step": name, "item": f.item, "error": f.error} for name, f in failed]
    return _Outcome(
        DrawablePlan.of(record), {"agent_count": len(workers), "outputs": work.outputs, "failures": failures}, usage
    )
