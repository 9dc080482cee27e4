"""OpenTelemetry spans for runs and steps. Imported only by a run with the option `otel`."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from opentelemetry import context, trace

from flowgraph.common.errors import describe
from flowgraph.runtime.outcome import Failure, Interrupt

if TYPE_CHECKING:
    from flowgraph.runtime.events import Event
    from flowgraph.runtime.job import Job
    from flowgraph.runtime.run import Run


class Spans:
    """A listener. A step's span is the current one inside it, so spans of the user's own nest under it."""

    def __init__(self, content: bool) -> None:
        self.content = content  # whether prompts, replies, arguments and the text of errors are recorded
        self._tracer = trace.get_tracer("flowgraph")
        self._open: dict[Job, trace.Span] = {}

    @contextmanager
    def span(self, name: str, attributes: dict[str, Any], *, client: bool = False) -> Iterator[trace.Span]:
        kind = trace.SpanKind.CLIENT if client else trace.SpanKind.INTERNAL
        known = {key: value for key, value in attributes.items() if value is not None}
        span = self._tracer.start_span(name, kind=kind, attributes=known)
        with trace.use_span(span, end_on_exit=True, record_exception=False, set_status_on_exception=False):
            try:
                yield span
            except (asyncio.CancelledError, Interrupt) as stop:
                span.set_attribute("flowgraph.status", getattr(stop, "status", "cancelled"))
                raise
            except BaseException as error:
                self._mark(span, error)
                raise

    @contextmanager
    def of_run(self, run: Run) -> Iterator[None]:
        attributes = {"gen_ai.operation.name": "invoke_workflow", "flowgraph.run.id": run.id}
        with self.span("invoke_workflow", attributes) as span:
            run.context = contextvars.copy_context()
            try:
                yield
            finally:
                for job in [job for job in self._open if job.run is run] if self._open and not run.outer else ():
                    self._end(job)  # it ignored its cancellation, and is left behind
                status = "failed" if run.failure else "cancelled" if run.interruption else run.root.status
                status = "failed" if status == "running" else status  # it was refused before it began
                span.set_attributes({"flowgraph.status": status, "flowgraph.usage.calls": run.usage.calls})
                if run.usage.cost is not None:
                    span.set_attribute("flowgraph.usage.cost", run.usage.cost)
                if run.failure:
                    self._mark_failure(span, run.failure)
                elif isinstance(run.interruption, TimeoutError):
                    self._mark(span, run.interruption)

    async def __call__(self, event: Event) -> None:
        """`step_start` comes from the step's own task. So does its end, as a cancelled step sends none."""
        job, task = event.job, asyncio.current_task()
        if event.type != "step_start" or job is None or task is None:
            return
        name, kind = job.node.name, job.node.step.kind
        attributes: dict[str, Any] = {"flowgraph.step.name": name, "flowgraph.step.kind": kind}
        if job.frame.path:
            attributes["flowgraph.step.path"] = job.frame.path
        if kind == "agent":
            attributes |= {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
        # Every task of a run starts from the run's context, so the block around a step has to be looked up.
        block = self._open.get(job.frame.owner) if job.frame.owner and job.frame is not job.run.root else None
        span = self._open[job] = self._tracer.start_span(
            f"{'invoke_agent' if kind == 'agent' else kind} {name}".removesuffix(f" {kind}"),
            trace.set_span_in_context(block) if block else None,
            attributes=attributes,
        )
        context.attach(trace.set_span_in_context(span))  # undone when the task's context goes
        task.add_done_callback(lambda _: self._end(job))

    def _end(self, job: Job) -> None:
        if span := self._open.pop(job, None):
            status = "cancelled" if job.status == "running" else job.status
            span.set_attributes({"flowgraph.status": status, "flowgraph.step.replayed": job.replayed})
            if job.failure:
                self._mark_failure(span, job.failure)
            span.end()

    def _mark_failure(self, span: trace.Span, failure: Failure) -> None:
        span.set_attribute("error.type", type(failure.exception).__name__ if failure.exception else "_OTHER")
        span.set_status(trace.StatusCode.ERROR, failure.error if self.content else None)

    def _mark(self, span: trace.Span, error: BaseException) -> None:
        # An error's text often quotes the prompt or the reply.
        self._mark_failure(span, Failure("", None, describe(error), exception=error))
