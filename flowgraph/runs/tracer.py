"""What a run needs of OpenTelemetry, which is loaded only for the option `otel`."""

from abc import abstractmethod
from collections.abc import Awaitable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from flowgraph.runtime.events import Listener

T = TypeVar("T")


class Tracer(Listener):
    """It makes the spans of runs and steps from their entries. A call's span must be current while the call runs."""

    @abstractmethod
    def around_run(self, run_id: str) -> AbstractContextManager[Listener]:
        """Gives the listener for the run's own `run_end`."""

    @abstractmethod
    def around_model_call(self, model: Any, request: Any, call: Awaitable[T]) -> Awaitable[T]: ...

    @abstractmethod
    def around_tool_call(self, name: str, call_id: str, arguments: Any, call: Awaitable[T]) -> Awaitable[T]: ...
