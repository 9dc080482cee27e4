"""Makes spans, and marks how they ended."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry import trace

from flowgraph.common.errors import describe
from flowgraph.runtime.outcome import Interrupt


class SpanMaker:
    def __init__(self, content: bool) -> None:
        self.content = content  # whether prompts, replies, arguments and the text of errors are recorded
        self.tracer = trace.get_tracer("flowgraph")

    @contextmanager
    def span(self, name: str, attributes: dict[str, Any], *, client: bool = False) -> Iterator[trace.Span]:
        kind = trace.SpanKind.CLIENT if client else trace.SpanKind.INTERNAL
        known = {key: value for key, value in attributes.items() if value is not None}
        span = self.tracer.start_span(name, kind=kind, attributes=known)
        with trace.use_span(span, end_on_exit=True, record_exception=False, set_status_on_exception=False):
            try:
                yield span
            except (asyncio.CancelledError, Interrupt) as stop:
                span.set_attribute("flowgraph.status", getattr(stop, "status", "cancelled"))
                raise
            except BaseException as error:
                self.mark_failed(span, type(error).__name__, describe(error))
                raise

    def mark_failed(self, span: trace.Span, error_type: str | None, text: str) -> None:
        span.set_attribute("error.type", error_type or "_OTHER")
        # An error's text often quotes the prompt or the reply.
        span.set_status(trace.StatusCode.ERROR, text if self.content else None)
