"""How many model calls a flow makes, retries apart."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

_MOST_FAN_OUTS = 12


@dataclass(frozen=True, slots=True)
class Bounds:
    """`min_calls` holds for a run that completes. `max_calls` is `math.inf` where nothing limits it."""

    min_calls: int = 0
    max_calls: float = 0
    # For `explain`: the calls outside fan-outs of unknown width, and those for each item of each such fan-out.
    fixed: tuple[int, float] = field(default=(0, 0), repr=False, compare=False)
    per_item: tuple[tuple[str, "Bounds"], ...] = field(default=(), repr=False, compare=False)

    @classmethod
    def between(cls, least: int, most: float) -> "Bounds":
        return cls(least, most, (least, most))

    @classmethod
    def total(cls, parts: Iterable["Bounds"]) -> "Bounds":
        parts = [part for part in parts if part.max_calls]
        return cls(
            sum(part.min_calls for part in parts),
            sum(part.max_calls for part in parts),
            (sum(part.fixed[0] for part in parts), sum(part.fixed[1] for part in parts)),
            tuple(fan_out for part in parts for fan_out in part.per_item),
        )

    @classmethod
    def either(cls, parts: Iterable["Bounds"]) -> "Bounds":
        parts = list(parts)
        return cls(
            min((part.min_calls for part in parts), default=0),
            max((part.max_calls for part in parts), default=0),
            (min((part.fixed[0] for part in parts), default=0), max((part.fixed[1] for part in parts), default=0)),
            tuple(fan_out for part in parts for fan_out in part.per_item),
        )

    def times(self, least: int, most: float) -> "Bounds":
        fixed = (self.fixed[0] * least, _product(self.fixed[1], most))
        return Bounds(self.min_calls * least, _product(self.max_calls, most), fixed, self.per_item)

    def for_items(self, source: str, most: int) -> "Bounds":
        return Bounds(0, _product(self.max_calls, most), (0, 0), ((source, self),)) if self.max_calls else self

    def __str__(self) -> str:
        least, most = self.fixed
        text = f"{least:,}" if least == most else f"{least:,} or more" if most == math.inf else f"{least:,} to {most:,}"
        for source, calls in self.per_item[:_MOST_FAN_OUTS]:
            each = f"({calls})" if calls.per_item else calls
            text += f", and {each} an item" + (f" of {source}" if len(self.per_item) > 1 else "")
        return text + ", and so on" * (len(self.per_item) > _MOST_FAN_OUTS)


def _product(calls: float, times: float) -> float:
    if not (calls and times):
        return 0
    # Nested fan-outs can reach a whole number too large to add to `math.inf`.
    return calls * times if max(calls, times) < 1e100 else math.inf
