"""`AgentRearrange`: a flow of named agents, with a transcript for its result."""

from __future__ import annotations

import warnings
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, aclosing, closing, contextmanager
from typing import Any

from flowgraph.agents.bare_answer import require_answer
from flowgraph.common.errors import StoreError
from flowgraph.flow import Flow
from flowgraph.patterns.arrangement import Arrangement
from flowgraph.patterns.base import Pattern
from flowgraph.patterns.memory import REMEMBER
from flowgraph.patterns.stream import StreamReader
from flowgraph.patterns.team import awareness, explain_steps, structure
from flowgraph.patterns.transcript import Row, as_text, calls_in, check_output_type, formatted, row_of
from flowgraph.result import Result
from flowgraph.runs.result import RunError
from flowgraph.runtime.bridge import enclosing_job, run_sync
from flowgraph.runtime.options import StorePath, check_number
from flowgraph.runtime.reading import last_completed
from flowgraph.runtime.scheduler import Frame, Job
from flowgraph.steps.table import by_name
from flowgraph.store.opening import open_store
from flowgraph.store.texts import Unpacker
from flowgraph.syntax.names import canonical


class BatchError(RunError):
    """Some tasks of a batch failed. `results` has each task's output or `None`, and `errors` each failure by index."""

    def __init__(self, results: list[Any], errors: dict[int, RunError]) -> None:
        index, first = next(iter(errors.items()))
        message = f"{len(errors)} of {len(results)} tasks failed. The first, at index {index}: {first}"
        super().__init__(message, first.result, first.step, first.cause)
        self.results = results
        self.errors = errors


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
        self._last_setup: Arrangement | None = None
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

    def _setup(self) -> Arrangement:
        settings = (self.max_loops, self.team_awareness, self.memory_system, self.name, self.description)
        setup, last = Arrangement(self.flow, tuple(self.agents.items()), *settings), self._last_setup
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
        flow = self._flow_for(custom_tasks)
        with self._options(img, options, custom_tasks) as options:
            return self._format(await flow.arun(task, **options))

    arun = run_async

    def run(self, task: Any, img: Any = None, custom_tasks: Mapping[str, Any] | None = None, **options: Any) -> Any:
        """`custom_tasks` maps an agent's name to the task that it alone sees in place of `task`."""
        return run_sync(self.run_async(task, img, custom_tasks, **options))

    __call__ = run

    def resume(self, run_id: str, store: StorePath = True, answers: Any = None, **options: Any) -> Any:
        """As `Flow.resume`, with the output formatted."""
        with open_store(store, create=False) as opened:
            run = opened.run(run_id)
            origin = (Unpacker(opened).column(run.settings).get("origin") if run else None) or {}
        flow = self._flow_for(options.pop("custom_tasks", origin.get("tasks")))
        resumed = flow.resume(run_id, store, answers, **{"progress": self._progress} | options)
        return self._format_all(resumed) if isinstance(resumed, list) else self._format(resumed)

    def batch_run(self, tasks: Iterable[Any], img: Any = None, batch_size: int = 10, **options: Any) -> list[Any]:
        """An output for each task, in order. If some fail the rest finish, and `BatchError` carries them."""
        check_number("batch_size", batch_size, int, 1)
        return self.concurrent_run(tasks, img, batch_size, **options)

    def concurrent_run(
        self, tasks: Iterable[Any], img: Any = None, max_workers: int | None = None, **options: Any
    ) -> list[Any]:
        shared, own = (None, img) if isinstance(img, list | tuple) else (img, None)
        options = {"concurrency": max_workers, "images_by_task": own} | options
        flow = self.to_flow()
        with self._options(shared, options) as options:
            return self._format_all(flow.map(tasks, **options))

    def _format_all(self, results: list[Result]) -> list[Any]:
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
        reader, flow = StreamReader(with_events), self._flow_for(custom_tasks)
        with self._options(img, options, custom_tasks) as options, closing(flow.stream(task, **options)) as events:
            for event in events:
                yield from reader.read(event)

    async def arun_stream(
        self, task: Any, img: Any = None, with_events: bool = False, custom_tasks: Any = None, **options: Any
    ) -> AsyncGenerator[Any]:
        reader, flow = StreamReader(with_events), self._flow_for(custom_tasks)
        with self._options(img, options, custom_tasks) as options:
            async with aclosing(flow.astream(task, **options)) as events:
                async for event in events:
                    for streamed in reader.read(event):
                        yield streamed

    def _flow_for(self, custom_tasks: Mapping[str, Any] | None) -> Flow:
        return self._setup().build(custom_tasks) if custom_tasks else self.to_flow()

    @property
    def _progress(self) -> str | None:
        return "log" if self.verbose else None

    @contextmanager
    def _options(self, img: Any, given: dict[str, Any], custom_tasks: Any = None) -> Iterator[dict[str, Any]]:
        """The options for a run within the block, for which the default store stays open."""
        options: dict[str, Any] = {"images": img, "progress": self._progress}
        if custom_tasks:
            options["origin"] = {"tasks": dict(custom_tasks)}
        if given.get("targets") and (self.max_loops > 1 or self.memory_system is not None):
            raise ValueError("targets cannot be used with max_loops or memory_system, which need the whole flow.")
        with ExitStack() as stack:
            # Inside a step, the run is a part of the outer one and is stored with that.
            if self.autosave and "store" not in given and not enclosing_job():
                options["store"] = self._open_default_store(stack)
            yield options | given

    def _open_default_store(self, stack: ExitStack) -> bool:
        try:
            return bool(stack.enter_context(open_store(True)))
        except StoreError as error:
            if not self._warned:
                self._warned = True
                warnings.warn(f"Runs will not be saved. {error}", RuntimeWarning, stacklevel=2)
            return False

    def _format(self, result: Result) -> Any:
        require_answer(result)
        if self.output_type == "final":
            last = list(_last_calls(result.frame))
            return as_text(map(row_of, last)) if len(last) > 1 else result.output
        now = result.frame.run.loop.time()
        rows = [Row("User", result.frame.task, now - result.frame.run.started)]
        rows += [row_of(job, now) for job in calls_in(result.frame)]
        return formatted(rows, self.output_type, timed=self.time_enabled, numbered=self.message_id_on)


def _last_calls(frame: Frame) -> Iterator[Job]:
    for sink in frame.sinks:
        job = frame.jobs[(sink.parents[0] if sink.name == REMEMBER else sink).index]
        inner = last_completed(job) if job.node.step.exports and not job.node.step.fans_out else None
        yield from _last_calls(inner) if inner else [job]
