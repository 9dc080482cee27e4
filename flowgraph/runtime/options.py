"""A run's options, checked."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from flowgraph.common.extras import require_extra
from flowgraph.runtime.executors import check_executor
from flowgraph.syntax import did_you_mean, nearest
from flowgraph.values.file import File

DEFAULT_CONCURRENCY = 16
StorePath = str | os.PathLike[str] | bool | None


@dataclass(frozen=True, slots=True)
class Options:
    """`None` means the outer run's value, or else the default."""

    concurrency: int | None = None
    timeout: float | None = None
    step_timeout: float | None = None
    max_calls: int | None = None
    max_cost: float | None = None
    model: Any = field(default=None, repr=False)
    images: Sequence[Any] | None = None
    history: Sequence[dict[str, Any]] | None = None
    deps: Any = field(default=None, repr=False)
    targets: Sequence[str] | None = None
    optimize: bool | None = None
    store: StorePath = None
    run_id: str | None = None
    cache: StorePath = None
    answers: Mapping[str, Any] | None = None
    retry_failed: bool = False
    redo: Sequence[str] | None = None
    keep: bool = False
    executor: Any = None
    otel: bool | Literal["content"] | None = None
    # For a front end: JSON kept with a stored run, which says how to build its flow again.
    # Keys are taken out of it, but for its `tasks`, which are the run's data.
    origin: dict[str, Any] | None = None

    @classmethod
    def of(cls, given: dict[str, Any]) -> Options:
        for name, value in given.items():
            if name not in cls.__slots__:
                near = nearest(name, [*(option.name for option in fields(cls)), "progress"])
                raise TypeError(f"'{name}' is not a run option." + did_you_mean(near))
            if value is not None and name in _NUMBERS:
                check_number(name, value, *_NUMBERS[name])
        lone: dict[str, Any] = {
            name: [given[name]]
            for name in ("images", "targets", "redo")
            if isinstance(given.get(name), str | os.PathLike | File)
        }
        options = cls(**given | lone)
        if options.run_id is not None and not (isinstance(options.run_id, str) and options.run_id):
            raise ValueError(f"run_id must be text, not {options.run_id!r}.")
        if options.answers and not (options.store and options.run_id):
            raise ValueError("answers are for a stored run, so they go with its store and run_id.")
        redo = options.redo or ()
        if not (isinstance(redo, list | tuple | set) and all(isinstance(name, str) for name in redo)):
            raise ValueError(f"redo is a list of the names of steps or tools, such as ['pay'], not {redo!r}.")
        if not isinstance(options.keep, bool):
            raise ValueError(f"keep must be True or False, not {options.keep!r}.")
        if (redo or options.keep) and not (options.store and options.run_id):
            raise ValueError("redo and keep are for a stored run, so they go with its store and run_id.")
        check_executor(options.executor)
        if options.otel not in (None, False, True, "content"):
            raise ValueError(f"otel must be True, False or 'content', not {options.otel!r}.")
        if options.otel:
            require_extra("otel", "opentelemetry", "The option otel")
        history = options.history or ()
        if isinstance(history, str) or not all(isinstance(m, dict) and {"role", "content"} <= set(m) for m in history):
            raise ValueError("history must be a list of messages with 'role' and 'content', such as result.history.")
        return options

    def inside(self, outer: Options, *, as_step: bool) -> Options:
        """The options of a run that joins one with the options `outer`.

        Only a flow that is a step sees the images and the history. An agent that is called as a tool, or by a function,
        sees just the request put to it.
        """
        names = (*_INHERITED, "images", "history") if as_step else _INHERITED
        taken = {name: value for name in names if (value := getattr(outer, name)) is not None}
        taken = {name: value for name, value in taken.items() if getattr(self, name) is None}
        return replace(self, **taken) if taken else self


_INHERITED = ("step_timeout", "model", "deps", "optimize")


_NUMBERS: dict[str, tuple[type, float]] = {
    "concurrency": (int, 1),
    "max_calls": (int, 0),
    "max_cost": (float, 0),
    "timeout": (float, math.ulp(0)),
    "step_timeout": (float, math.ulp(0)),
}


def check_number(name: str, value: Any, kind: type, least: float) -> None:
    if isinstance(value, bool) or not (
        isinstance(value, int | float) and isinstance(value, kind | int) and least <= value
    ):
        bound = "above 0" if 0 < least < 1 else f"of at least {least:g}"
        raise ValueError(f"{name} must be a {'whole ' if kind is int else ''}number {bound}, not {value!r}.")
