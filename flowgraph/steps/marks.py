"""The decorators `step` and `tool`. They leave a function callable as it was, and never change the original."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast, overload

from flowgraph.runtime.executors import Resources, is_async
from flowgraph.runtime.options import check_number

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True, slots=True)
class Marks:
    name: str | None = None
    pure: bool = False
    retries: int = 0
    version: str | int | None = None
    approval: bool | Callable[..., Any] = False
    driver: bool | None = None
    resources: Resources = Resources()  # noqa: RUF009


_UNMARKED = Marks()


def marks_of(function: Callable[..., Any]) -> Marks:
    while isinstance(function, functools.partial):
        function = function.func
    marks = getattr(function, "__flowgraph_marks__", None)
    return marks if isinstance(marks, Marks) else _UNMARKED


def name_of(function: Callable[..., Any]) -> str:
    name = marks_of(function).name
    while isinstance(function, functools.partial):
        function = function.func
    return name or str(getattr(function, "__name__", type(function).__name__))


def _marking(function: F | None, cpus: float | None, gpus: float | None, **given: Any) -> Any:
    for name, amount in (("cpus", cpus), ("gpus", gpus)):
        if amount is not None:
            check_number(name, amount, float, 0)
    if cpus is not None or gpus is not None:
        if given["driver"]:
            raise ValueError("A function that stays in the driver cannot ask Ray for cpus or gpus.")
        given["resources"] = Resources(cpus, gpus)

    def mark(function: F) -> F:
        if not callable(function):
            raise TypeError(f"Expected a function, not {function!r}. Options are given by keyword.")

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            return await function(*args, **kwargs)

        def call(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        marked: Any = functools.wraps(function)(call_async if is_async(function) else call)
        changes: dict[str, Any] = {"name": name_of(function)} | {
            name: value for name, value in given.items() if value is not None
        }
        marked.__flowgraph_marks__ = replace(marks_of(function), **changes)
        return cast(F, marked)

    return mark if function is None else mark(function)


@overload
def step(function: F, /, **options: Any) -> F: ...
@overload
def step(**options: Any) -> Callable[[F], F]: ...
def step(  # type: ignore[misc]
    function: F | None = None,
    /,
    *,
    pure: bool | None = None,
    retries: int | None = None,
    version: str | int | None = None,
    cpus: float | None = None,
    gpus: float | None = None,
    driver: bool | None = None,
) -> Any:
    """Mark a function step. `pure` says that it changes nothing outside itself, so the optimizer may move it.

    Change `version` to have a stored run do the step again though its source is the same.
    Under Ray, `cpus` and `gpus` are what a call reserves, and `driver` keeps it in this process.
    """
    if retries is not None:
        check_number("retries", retries, int, 0)
    return _marking(function, cpus, gpus, pure=pure, retries=retries, version=version, driver=driver)


@overload
def tool(function: F, /, **options: Any) -> F: ...
@overload
def tool(**options: Any) -> Callable[[F], F]: ...
def tool(  # type: ignore[misc]
    function: F | None = None,
    /,
    *,
    name: str | None = None,
    pure: bool | None = None,
    approval: bool | Callable[..., Any] | None = None,
    cpus: float | None = None,
    gpus: float | None = None,
    driver: bool | None = None,
) -> Any:
    """Mark a tool. `approval` is `True`, or a predicate that takes those of the tool's arguments that it names."""
    return _marking(function, cpus, gpus, name=name, pure=pure, approval=approval, driver=driver)
