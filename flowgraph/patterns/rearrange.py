"""`AgentRearrange`: a flow of named agents, with a transcript for its result."""

from __future__ import annotations

import warnings
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Mapping
from contextlib import aclosing, closing
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from flowgraph.agents.bare_answer import require_answer
from flowgraph.agents.prompted import Prompted
from flowgraph.agents.steps import by_name, step_table
from flowgraph.compiler.graph import Step
from flowgraph.flow import Flow
from flowgraph.patterns.base import Pattern
from flowgraph.patterns.memory import RECALL, REMEMBER, Recall, Remember, recalled
from flowgraph.patterns.team import awareness, explain_steps, structure
from flowgraph.patterns.transcript import Row, as_text, calls_in, check_output_type, formatted, role_of
from flowgraph.result import Result
from flowgraph.runtime.bridge import enclosing_job, run_sync
from flowgraph.runtime.events import Event
from flowgraph.runtime.frame import Frame
from flowgraph.runtime.job import Job
from flowgraph.runtime.options import StorePath, check_number
from flowgraph.runtime.outcome import RunError, StoreError
from flowgraph.runtime.reading import One, last_completed
from flowgraph.runtime.view import Section
from flowgraph.syntax import ast, parse
from flowgraph.syntax.names import canonical

_EVENT_NAMES = {"step_start": "agent_start", "token": "token", "retry": "retry", "step_end": "agent_end"}


class BatchError(RunError):
    """Some tasks of a batch failed. `results` has each task's output or `None`, and `errors` each failure by index."""

    def __init__(self, results: list[Any], errors: dict[int, RunError]) -> None:
        index, first = next(iter(errors.items()))
        message = f"{len(errors)} of {len(results)} tasks failed. The first, at index {index}: {first}"
        super().__init__(message, first.result, first.step, first.cause)
        self.results = results
        self.errors = errors


@dataclass(frozen=True)
class _Setup:
    """All that the compiled flow depends on. An edit makes a new one, so a run in flight keeps its own."""

    text: str
    agents: tuple[tuple[str, Any], ...]
    max_loops: int
    team_awareness: bool
    memory: Any
    name: str
    description: str

    @cached_property
    def written(self) -> Flow:
        return Flow(self.text, dict(self.agents), name=self.name, description=self.description)

    @cached_property
    def flow(self) -> Flow:
        plain = self.max_loops == 1 and not self.team_awareness and self.memory is None
        return self.written if plain else self.build({})

    def build(self, custom_tasks: Mapping[str, Any]) -> Flow:
        layout = structure(self.written.body)
        steps: dict[str, Step] = {
            name: step.varied(notes=partial(self._notes, layout)) if isinstance(step, Prompted) else step
            for name, step in step_table(dict(self.agents)).items()
        }
        used = {node.step_name or node.name for node in self.written.body.walk()}
        for name, task in custom_tasks.items():
            step = steps.get(canonical(name))
            if canonical(name) not in used or not isinstance(step, Prompted):
                raise ValueError(f"custom_tasks names '{name}', which is not an agent in the flow.")
            steps[canonical(name)] = step.varied(task=One(task))
        tree = parse(self.text)
        if self.max_loops > 1 or self.memory is not None:
            rounds = ast.Block("loop", options=(ast.Option("max", ast.Word(str(self.max_loops))),), body=tree)
            tree = ast.Body((rounds,))
        if self.memory is not None:
            steps |= {RECALL: Recall(self.memory), REMEMBER: Remember(self.memory)}
            tree = ast.Body((ast.Chain((ast.Name(RECALL), rounds, ast.Name(REMEMBER))),))
        return Flow(tree, steps, name=self.name, description=self.description)

    def _notes(self, layout: str, job: Job) -> list[Section]:
        team = [Section("team", "team", f"{awareness(job.node)}\n\n{layout}".strip())] if self.team_awareness else []
        return team + (recalled(job) if self.memory is not None else [])


class AgentRearrange(Pattern):
    """Runs `agents` as `flow` says, in the whole flow language. Every way to run also takes a flow's run options."""

    def __init__(
        self,
        agents: Iterable[Any] | Mapping[str, Any] | None = None,
        flow: str | None = None,
        name: str = "AgentRearrange",
        description: str = "Runs agents in the order that a flow gives.",
        max_loops: int = 1,
        team_awareness: bool = False,
        output_type: str = "all",
        memory_system: Any = None,
        verbose: bool = True,
        autosave: bool = True,
        time_enabled: bool = False,
        message_id_on: bool = False,
    ) -> None:
        check_number("max_loops", max_loops, int, 1)
        if memory_system is not None and not all(hasattr(memory_system, method) for method in ("add", "query")):
            raise ValueError("memory_system must have the methods add(text) and query(text).")
        self.set_custom_flow(flow)
        self.agents = by_name(agents or ())
        self.name = name
        self.description = description
        self.max_loops = max_loops
        self.team_awareness = team_awareness
        self.output_type = check_output_type(output_type)
        self.memory_system = memory_system
        self.verbose = verbose
        self.autosave = autosave
        self.time_enabled = time_enabled
        self.message_id_on = message_id_on
        self._last_setup: _Setup | None = None
        self._warned = False

    def set_custom_flow(self, flow: str | None) -> None:
        if not isinstance(flow, str) or not flow.strip():
            raise ValueError("flow must be non-empty text, such as 'researcher -> writer'.")
        self.flow = flow

    def add_agent(self, agent: Any) -> None:
        self.add_agents([agent])

    def add_agents(self, agents: Iterable[Any]) -> None:
        added = by_name(agents)
        for name in added:
            if self.agents.get(name, added[name]) is not added[name]:
                raise ValueError(f"There is already an agent named '{name}'. Remove it first.")
        self.agents = self.agents | added

    def remove_agent(self, agent_name: str) -> None:
        if canonical(agent_name) not in self.agents:
            raise ValueError(f"Agent '{agent_name}' is not registered.")
        self.agents = {name: agent for name, agent in self.agents.items() if name != canonical(agent_name)}

    def _setup(self) -> _Setup:
        settings = (self.max_loops, self.team_awareness, self.memory_system, self.name, self.description)
        setup, last = _Setup(self.flow, tuple(self.agents.items()), *settings), self._last_setup
        self._last_setup = setup = last if last and last == setup else setup
        return setup

    def to_flow(self) -> Flow:
        return self._setup().flow

    def validate_flow(self) -> bool:
        """`True`, or a `FlowError`, which is a `ValueError`."""
        return bool(self.to_flow())

    def explain(self, return_str: bool = False) -> str | None:
        text = explain_steps(self._setup().written.body, self.flow, self.max_loops)
        if return_str:
            return text
        print(text)
        return None

    def get_agent_sequential_awareness(self, agent_name: str) -> str:
        """For the first place at which the agent appears."""
        for node in self._setup().written.body.walk():
            if canonical(agent_name) in (node.name, node.step_name):
                return awareness(node)
        raise ValueError(f"Agent '{agent_name}' is not in the flow.")

    def get_sequential_flow_structure(self) -> str:
        return structure(self._setup().written.body)

    async def run_async(self, task: Any, img: Any = None, custom_tasks: Any = None, **options: Any) -> Any:
        return self._format(await self._flow_for(custom_tasks).arun(task, **self._options(img, options)))

    arun = run_async

    def run(self, task: Any, img: Any = None, custom_tasks: Mapping[str, Any] | None = None, **options: Any) -> Any:
        """`custom_tasks` maps an agent's name to the task that it alone sees in place of `task`."""
        return run_sync(self.run_async(task, img, custom_tasks, **options))

    __call__ = run

    def resume(self, run_id: str, store: StorePath = True, answers: Any = None, **options: Any) -> Any:
        """As `Flow.resume`, with the output formatted. A run that had `custom_tasks` needs them again."""
        flow = self._flow_for(options.pop("custom_tasks", None))
        return self._format(flow.resume(run_id, store, answers, **{"progress": self._progress} | options))

    def batch_run(self, tasks: Iterable[Any], img: Any = None, batch_size: int = 10, **options: Any) -> list[Any]:
        """An output for each task, in order. If some fail the rest finish, and `BatchError` carries them."""
        check_number("batch_size", batch_size, int, 1)
        return self.concurrent_run(tasks, img, batch_size, **options)

    def concurrent_run(
        self, tasks: Iterable[Any], img: Any = None, max_workers: int | None = None, **options: Any
    ) -> list[Any]:
        results = self.to_flow().map(tasks, **self._options(img, {"concurrency": max_workers} | options))
        outputs: list[Any] = [None] * len(results)
        errors: dict[int, RunError] = {}
        for index, result in enumerate(results):
            try:
                outputs[index] = self._format(result)
            except RunError as error:
                errors[index] = error
        if errors:
            raise BatchError(outputs, errors)
        return outputs

    def run_stream(
        self, task: Any, img: Any = None, with_events: bool = False, custom_tasks: Any = None, **options: Any
    ) -> Generator[Any]:
        """`(agent_name, token)` pairs as they arrive, or with `with_events` a dict for each start, token and end."""
        with closing(self._flow_for(custom_tasks).stream(task, **self._options(img, options))) as events:
            for event in events:
                yield from _streamed(event, with_events)

    async def arun_stream(
        self, task: Any, img: Any = None, with_events: bool = False, custom_tasks: Any = None, **options: Any
    ) -> AsyncGenerator[Any]:
        async with aclosing(self._flow_for(custom_tasks).astream(task, **self._options(img, options))) as events:
            async for event in events:
                for streamed in _streamed(event, with_events):
                    yield streamed

    def _flow_for(self, custom_tasks: Mapping[str, Any] | None) -> Flow:
        return self._setup().build(custom_tasks) if custom_tasks else self.to_flow()

    @property
    def _progress(self) -> str | None:
        return "log" if self.verbose else None

    def _options(self, img: Any, given: dict[str, Any]) -> dict[str, Any]:
        options: dict[str, Any] = {"images": img, "progress": self._progress}
        # Inside a step, the run is a part of the outer one and is stored with that.
        if self.autosave and "store" not in given and not enclosing_job() and self._default_store_opens():
            options["store"] = True
        return options | given

    def _default_store_opens(self) -> bool:
        from flowgraph.runtime.store import Store

        try:
            with Store.open(True):
                return True
        except StoreError as error:
            if not self._warned:
                self._warned = True
                warnings.warn(f"Runs will not be saved. {error}", RuntimeWarning, stacklevel=2)
            return False

    def _format(self, result: Result) -> Any:
        require_answer(result)
        if self.output_type == "final":
            last = list(_last_calls(result.frame))
            return as_text(Row(role_of(job), job.value) for job in last) if len(last) > 1 else result.output
        now = result.frame.run.loop.time()
        rows = [Row("User", result.frame.task, now - result.frame.run.started)]
        rows += [Row(role_of(job), job.value, now - (job.ended or now)) for job in calls_in(result.frame)]
        return formatted(rows, self.output_type, timed=self.time_enabled, numbered=self.message_id_on)


def _last_calls(frame: Frame) -> Iterator[Job]:
    for sink in frame.sinks:
        job = frame.jobs[(sink.parents[0] if sink.name == REMEMBER else sink).index]
        inner = last_completed(job) if job.node.step.exports and not job.node.step.fans_out else None
        yield from _last_calls(inner) if inner else [job]


def _streamed(event: Event, with_events: bool) -> Iterator[Any]:
    if event.result:
        require_answer(event.result)
    if event.type not in _EVENT_NAMES or not event.job or event.job.node.step.exports or not event.job.node.step.shown:
        return
    if with_events:
        details = {"token": {"token": event.text}, "step_end": {"output": event.output}}.get(event.type, {})
        yield {"type": _EVENT_NAMES[event.type], "agent": event.step, **details}
    elif event.type == "token":
        yield event.step, event.text
