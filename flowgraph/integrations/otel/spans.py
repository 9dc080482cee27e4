"""OpenTelemetry spans for runs and steps, made from a run's entries."""

from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry import context, trace

from flowgraph.integrations.otel.calls import traced_reply, traced_tool_call
from flowgraph.integrations.otel.maker import SpanMaker
from flowgraph.runs.tracer import Tracer
from flowgraph.runtime.events import Entry, Feed, Listener


class Spans(Tracer):
    """A step's span is the current one inside it, so spans of the user's own nest under it."""

    def __init__(self, content: bool) -> None:
        self._maker = SpanMaker(content)
        self._open: dict[int, trace.Span] = {}  # by the step's number
        self._blocks: dict[int, int] = {}  # the step that opened each frame
        self._runs = 0

    @contextmanager
    def around_run(self, run_id: str) -> Iterator[Listener]:
        # It counts as failed until its entries say otherwise, since a run that is refused has none.
        attributes = {"gen_ai.operation.name": "invoke_workflow", "flowgraph.run.id": run_id}
        with self._maker.span("invoke_workflow", attributes | {"flowgraph.status": "failed"}) as span:
            self._runs += 1
            try:
                yield _RunEnding(self._maker, span)
            finally:
                self._runs -= 1
                for number in [] if self._runs else list(self._open):  # they ignored their cancellation
                    self._end({"number": number, "status": "cancelled"})

    def around_model_call(self, model: Any, request: Any, call: Awaitable[Any]) -> Awaitable[Any]:
        return traced_reply(self._maker, model, request, call)

    def around_tool_call(self, name: str, call_id: str, arguments: Any, call: Awaitable[Any]) -> Awaitable[Any]:
        return traced_tool_call(self._maker, name, call_id, arguments, call)

    def hear(self, entry: Entry, feed: Feed) -> None:
        match entry["type"]:
            case "frame_start" if "arm" in entry:
                self._blocks[entry["frame"]] = entry["owner"]
            case "frame_end":
                self._blocks.pop(entry["frame"], None)
            case "step_start":
                self._start(entry)
            case "step_end" | "step_cut":
                self._end(entry)

    def _start(self, entry: Entry) -> None:
        name, kind = entry["step"], entry["kind"]
        attributes: dict[str, Any] = {"flowgraph.step.name": name, "flowgraph.step.kind": kind}
        if entry["path"]:
            attributes["flowgraph.step.path"] = entry["path"]
        if kind == "agent":
            attributes |= {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
        # Every task of a run starts from the run's context, so the block around a step has to be looked up.
        block = self._open.get(self._blocks.get(entry["frame"], -1))
        span = self._open[entry["number"]] = self._maker.tracer.start_span(
            f"{'invoke_agent' if kind == 'agent' else kind} {name}".removesuffix(f" {kind}"),
            trace.set_span_in_context(block) if block else None,
            attributes=attributes,
        )
        context.attach(trace.set_span_in_context(span))  # undone when the step's task ends, with its context

    def _end(self, entry: Entry) -> None:
        if span := self._open.pop(entry["number"], None):
            span.set_attributes({"flowgraph.status": entry["status"], "flowgraph.step.replayed": "replayed" in entry})
            if "error" in entry:
                self._maker.mark_failed(span, entry["error_type"], entry["error"])
            span.end()


class _RunEnding(Listener):
    def __init__(self, maker: SpanMaker, span: trace.Span) -> None:
        self._maker = maker
        self._span = span

    def hear(self, entry: Entry, feed: Feed) -> None:
        if entry["type"] == "run_end":
            usage = entry["usage"]
            self._span.set_attributes({"flowgraph.status": entry["status"], "flowgraph.usage.calls": usage["calls"]})
            if usage["cost"] is not None:
                self._span.set_attribute("flowgraph.usage.cost", usage["cost"])
            if entry["status"] == "failed" or entry["error_type"] == "TimeoutError":
                self._maker.mark_failed(self._span, entry["error_type"], entry["error"])
