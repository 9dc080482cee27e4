"""What a function or a tool can ask for by annotating a parameter."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

Deps = TypeVar("Deps")


@dataclass(frozen=True)
class Context(Generic[Deps]):
    """`deps` is the run's option of that name. `key` is an idempotency key that is the same after a resume."""

    deps: Deps = field(repr=False)
    run_id: str
    key: str
