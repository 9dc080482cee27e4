"""What model calls used and cost."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Usage:
    """`cached_tokens` are part of the input and `reasoning_tokens` part of the output. `cost` is in US dollars.

    `cost` is `None` where a price or a token count is unknown, and a sum that holds an unknown is unknown.
    """

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    cost: float | None = 0.0

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.calls + other.calls,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            None if self.cost is None or other.cost is None else self.cost + other.cost,
        )

    def to_dict(self) -> dict[str, int | float | None]:
        return {name: getattr(self, name) for name in (*self.__slots__, "total_tokens")}

    @classmethod
    def from_dict(cls, counts: Mapping[str, Any]) -> "Usage":
        return cls(*(counts[name] for name in cls.__slots__))
