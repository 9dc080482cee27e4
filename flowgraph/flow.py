"""`Flow` ties the compiler, the runtime and the blocks together."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import aclosing, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from flowgraph.agents.tools import FlowTool
from flowgraph.blocks import BLOCKS
from flowgraph.compiler import compile_flow
from flowgraph.compiler.bounds import Bounds
from flowgraph.compiler.explain.advice import advice
from flowgraph.compiler.explain.report import explain
from flowgraph.compiler.graph import Body
from flowgraph.render.drawable import DrawableFlow
from flowgraph.render.progress import showing_progress
from flowgraph.result import Result
from flowgraph.runs.batch import Batch
from flowgraph.runs.launch import Program
from flowgraph.runs.resuming import what_to_resume
from flowgraph.runs.stream import Event, batches
from flowgraph.runtime.bridge import iterate_sync, run_sync
from flowgraph.runtime.events import Listener
from flowgraph.runtime.options import Options, StorePath
from flowgraph.steps.nested import Change, NestedFlow
from flowgraph.steps.table import Steps, step_table
from flowgraph.store.opening import leased
from flowgraph.syntax import FlowError, Problems, ast, format_flow, parse

if TYPE_CHECKING:
    from os import PathLike

    import networkx as nx


class Flow(DrawableFlow):
    """A compiled flow. It holds no run state, so any number of runs and threads may share it.

    `steps` is a list, or a dict from name to step. `name` and `description` are what it goes by as a step or a tool.
    Raises `FlowError` with every mistake that can be known before a run. docs/running.md lists the run options.
    """

    def __init__(self, source: str | ast.Body, steps: Steps = (), *, name: str = "flow", description: str = "") -> None:
        if not isinstance(source, str | ast.Body):
            raise TypeError(f"A flow is text, such as 'a -> b', not {type(source).__name__}. See also Flow.from_graph.")
        tree = parse(source) if isinstance(source, str) else source
        self.source = source if isinstance(source, str) else format_flow(source)
        self.name = name
        self.description = description
        self.defaults: dict[str, Any] = {}  # run options, for the calls that do not give them
        self._steps = step_table(steps)
        self.body = compile_flow(tree, self._steps, BLOCKS, lambda: self.source)
        self.program = Program(self.body, self.source, Result)

    @classmethod
    def from_graph(cls, graph: nx.DiGraph[Any], steps: Steps = (), **naming: str) -> Self:
        """A node names its step, unless it has the attribute `step`. The order of the nodes is the written order."""
        from flowgraph.compiler.public_graph import tree_of

        return cls(tree_of(graph), steps, **naming)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Read a workflow file, and import the code that it names. Its `run:` options become `defaults`."""
        from flowgraph.workflow.loader import load_into_program

        workflow = load_into_program(path, cls)
        workflow.flow.defaults, workflow.flow.warnings = workflow.run_options, workflow.warnings
        return workflow.flow

    @cached_property
    def graph(self) -> nx.DiGraph[str]:
        """A node for each step or block, as written."""
        from flowgraph.compiler.public_graph import graph_of

        return graph_of(self.body)

    @property
    def drawn_body(self) -> Body:
        return self.body

    @property
    def bounds(self) -> Bounds:
        """`min_calls` and `max_calls`, retries apart."""
        return self.body.bounds

    @cached_property
    def warnings(self) -> list[FlowError]:
        """What compiles, but is likely to waste money."""
        problems = Problems(lambda: self.source)
        return [problems.locate(message, position) for message, position in advice(self.body)]

    def explain(self) -> str:
        """The stages, what each agent sees, what the optimizer changed, the critical path and the calls."""
        return explain(self.body, [warning.message for warning in self.warnings])

    def as_step(self) -> NestedFlow:
        return NestedFlow(self.program, self.description, self._rebuilt)

    def _rebuilt(self, change: Change) -> NestedFlow:
        steps = {name: change(step) for name, step in self._steps.items()}
        return Flow(self.source, steps, name=self.name, description=self.description).as_step()

    def as_tool(self, name: str | None = None, description: str | None = None) -> FlowTool:
        """The flow as a tool for an agent. The agent's request is its task."""
        return FlowTool(self.program, name or self.name, description or self.description)

    async def arun(self, task: Any = "", **options: Any) -> Result:
        return await self._run(task, options)

    def run(self, task: Any = "", **options: Any) -> Result:
        """Raises `RunError` if a step fails for good, with the partial result as `.result`."""
        return run_sync(self.arun(task, **options))

    async def astream(self, task: Any = "", **options: Any) -> AsyncGenerator[Event]:
        async with aclosing(self._batches(task, options)) as stream:
            async for batch in stream:
                for event in batch:
                    yield event

    def stream(self, task: Any = "", **options: Any) -> Generator[Event]:
        """The run's events, ending in `run_end`. Leaving early cancels the run."""
        return iterate_sync(self._batches(task, options))

    async def amap(self, tasks: Iterable[Any], **options: Any) -> list[Result]:
        with self._batch(tasks, options, whole=True) as batch:
            return [result async for result in batch.aiterate()]

    def map(self, tasks: Iterable[Any], **options: Any) -> list[Result]:
        """A result for each task, in order, under one `concurrency` and one budget. A failure is a failed result.

        `key` is the field, or a function, that identifies a task. `on_result(index, result)` is called as each task
        ends. `images_by_task` has each task's own images.
        """
        return run_sync(self.amap(_listed(tasks), **options))

    async def aimap(self, tasks: Iterable[Any] | AsyncIterable[Any], **options: Any) -> AsyncGenerator[Result]:
        with self._batch(tasks, options) as batch:
            async with aclosing(batch.aiterate()) as results:
                async for result in results:
                    yield result

    def imap(self, tasks: Iterable[Any], **options: Any) -> Generator[Result]:
        """As `map`, in flat memory: takes tasks as there is room, yields results in order. Leaving early cancels."""
        with self._batch(tasks, options) as batch:
            yield from batch.iterate()

    @contextmanager
    def _batch(self, tasks: Any, options: dict[str, Any], **how: Any) -> Iterator[Batch[Result]]:
        tasks = _listed(tasks) if how.get("whole") or isinstance(tasks, str | Mapping) else tasks
        if options.get("answers") and not how.get("are_stored"):
            raise TypeError("A batch's requests are answered with resume, by the id of the batch or of one task.")
        own = {name: options.pop(name, None) for name in ("key", "on_result", "images_by_task")}
        size = len(tasks) if isinstance(tasks, Sized) else 0
        with showing_progress(options.pop("progress", None), self.body, size) as listeners:
            yield Batch(self.program, tasks, Options.of(self.defaults | options), listeners, **own, **how)

    def work_through(self, tasks: Iterable[Any], **options: Any) -> None:
        """For front ends: a batch whose results go only to `on_result`, so that a slow task holds no other back."""
        with self._batch(tasks, options, in_order=False) as batch:
            deque(batch.iterate(), maxlen=0)

    async def aresume(
        self, run_id: str, store: StorePath = None, answers: Mapping[str, Any] | None = None, **options: Any
    ) -> Result | Any:
        store = store or self.defaults.get("store") or True
        async with leased(store, create=False) as lease:
            task, tasks, options = await lease.store.call(what_to_resume, lease.store, run_id, options)
            options |= {"store": store, "run_id": run_id, "answers": answers}
            if tasks is None:
                return await self._run(task, options)
            with self._batch(tasks, options, whole=True, are_stored=True) as batch:
                return [result async for result in batch.aiterate()]

    def resume(
        self, run_id: str, store: StorePath = None, answers: Mapping[str, Any] | None = None, **options: Any
    ) -> Result | Any:
        """Carry a stored run on. `answers` maps a pending request's id or name to `True`, `False` or `Reject`.

        Given the id of a batch, it gives the list that `map` would. `store` is by default the one in `defaults`, or
        else the default store.
        """
        return run_sync(self.aresume(run_id, store, answers, **options))

    def _batches(self, task: Any, options: dict[str, Any]) -> AsyncGenerator[list[Event]]:
        return batches(lambda listener: self._run(task, options, listeners=[listener]))

    async def _run(self, task: Any, options: dict[str, Any], listeners: Sequence[Listener] = ()) -> Result:
        with showing_progress(options.pop("progress", None), self.body) as watchers:
            result = await self.program.run(task, Options.of(self.defaults | options), [*listeners, *watchers])
        result.raise_for_status()
        return result

    def __repr__(self) -> str:
        return f"Flow({self.source if len(self.source) < 200 else self.source[:200] + '…'!r})"


def _listed(tasks: Iterable[Any]) -> list[Any]:
    if isinstance(tasks, str | Mapping):
        raise TypeError("map takes a list of tasks. For one task, use run.")
    return list(tasks)
