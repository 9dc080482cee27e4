"""A user's function, as a step or a tool needs to know it, and the one way to call it."""

import functools
import inspect
import re
import typing
from collections.abc import Awaitable, Callable
from typing import Any

from flowgraph.durable.work import Work, idempotency_key, keeper_of
from flowgraph.runtime.executors import Host, completed, is_async, left_behind, on_thread
from flowgraph.runtime.scheduler import Job
from flowgraph.steps.context import Context
from flowgraph.steps.definition import Definition
from flowgraph.steps.marks import marks_of, name_of

_NAMES_CONTEXT = re.compile(r"""['"]?(\w+\.)*Context\b""")


class UserFunction:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name = name_of(function)
        self.marks = marks_of(function)
        self.definition = Definition(function)
        self.version = "" if self.marks.version is None else repr(self.marks.version)
        self.is_async = is_async(function)
        try:
            self.signature = inspect.signature(function)
        except ValueError:  # a built-in such as `str`
            self.signature = inspect.Signature([inspect.Parameter("value", inspect.Parameter.POSITIONAL_ONLY)])
        self.context_names = [name for name, p in self.signature.parameters.items() if self._is_context(p.annotation)]

    def _is_context(self, annotation: Any) -> bool:
        if isinstance(annotation, str):
            if not _NAMES_CONTEXT.match(annotation):
                return False
            annotation = self.resolve(annotation, unknown=Context)
        return any((typing.get_origin(a) or a) is Context for a in (annotation, *typing.get_args(annotation)))

    @functools.cached_property
    def gives(self) -> Any:
        """The type of what it returns, as far as that is known."""
        return self.function if inspect.isclass(self.function) else self.resolve(self.signature.return_annotation)

    @functools.cached_property
    def defined(self) -> Any:
        """The function or class whose source and globals count."""
        function = inspect.unwrap(self.function)
        while isinstance(function, functools.partial):
            function = inspect.unwrap(function.func)
        return function if inspect.isroutine(function) or inspect.isclass(function) else type(function).__call__

    def resolve(self, annotation: Any, unknown: Any = Any) -> Any:
        """An annotation as a type. One that names what is not at hand, such as a local class, is `unknown`."""
        if annotation is inspect.Parameter.empty:
            return Any

        def holder() -> None: ...

        holder.__annotations__ = {"it": annotation}
        scope = getattr(self.defined, "__globals__", {})
        try:
            enclosing = inspect.getclosurevars(self.defined).nonlocals if isinstance(annotation, str) else {}
            return typing.get_type_hints(holder, scope, dict(enclosing), include_extras=True)["it"]
        except (NameError, TypeError, SyntaxError, AttributeError, ValueError):
            return unknown

    def context(self, work: Work[Any]) -> dict[str, Context[Any]]:
        """The `Context` arguments of the call that is `work`."""
        if not self.context_names:
            return {}
        run = work.job.run
        if keeper := keeper_of(run):
            keeper.require_deps()
        return dict.fromkeys(self.context_names, Context(run.options.deps, run.id, idempotency_key(work)))

    def arrange(self, arguments: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        bound = inspect.BoundArguments(self.signature, arguments)
        return bound.args, bound.kwargs

    def call(self, work: Work[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Awaitable[Any]:
        if work.on_left_behind and not self.is_async:
            left_behind.set(work.on_left_behind)
        if (executor := work.job.run.executor) and not (self.marks.driver and isinstance(executor, Host)):
            return completed(executor.call(self.function, args, kwargs, self.marks.resources))
        if self.is_async:
            return completed(self.function(*args, **kwargs))
        return on_thread(self.function, *args, **kwargs)


def note_raised(job: Job, error: BaseException) -> None:
    """For what a user's function raised."""
    if job.run.options.deps is not None:
        job.run.redaction.withhold(error)
