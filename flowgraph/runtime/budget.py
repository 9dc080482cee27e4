"""`max_calls` and `max_cost`."""

from dataclasses import dataclass

from flowgraph.common.errors import LimitError


@dataclass(slots=True)
class Budget:
    """Calls count when they are sent, so `max_calls` is exact. Cost is known later, so calls in flight can pass it."""

    max_calls: int | None
    max_cost: float | None
    calls: int = 0
    cost: float | None = 0.0

    def refusal(self) -> LimitError | None:
        if self.max_calls is not None and self.calls >= self.max_calls:
            return LimitError(f"The run has made all the model calls of max_calls={self.max_calls}.", "max_calls")
        if self.max_cost is None:
            return None
        if self.cost is None:
            return LimitError("The provider reported no usage, so max_cost cannot be kept.", "max_cost")
        if self.cost >= self.max_cost:
            return LimitError(f"The run has spent ${self.cost:.4f} of max_cost={self.max_cost:g}.", "max_cost")
        return None

    def spend(self, cost: float | None) -> None:
        self.cost = None if self.cost is None or cost is None else self.cost + cost
