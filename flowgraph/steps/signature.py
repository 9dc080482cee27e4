"""A user's function, as a step or a tool needs to know it, and the one way to call it."""

import functools
import inspect
import re
import typing
from collections.abc import Awaitable, Callable
from types import CodeType
from typing import Any

from flowgraph.runtime.executors import Host, completed, is_async, on_thread
from flowgraph.runtime.job import Job
from flowgraph.steps.context import Context
from flowgraph.steps.marks import marks_of, name_of
from flowgraph.values.digests import digest

_NAMES_CONTEXT = re.compile(r"""['"]?(\w+\.)*Context\b""")


class UserFunction:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name = name_of(function)
        self.marks = marks_of(function)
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
    def _defined(self) -> Any:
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
        scope = getattr(self._defined, "__globals__", {})
        try:
            enclosing = inspect.getclosurevars(self._defined).nonlocals if isinstance(annotation, str) else {}
            return typing.get_type_hints(holder, scope, dict(enclosing), include_extras=True)["it"]
        except (NameError, TypeError, SyntaxError, AttributeError, ValueError):
            return unknown

    @functools.cached_property
    def definition(self) -> str:
        """Changes when the function's name, its own source, the arguments of a `partial` or its `version` do."""
        code = getattr(self._defined, "__code__", None)
        partial = inspect.unwrap(self.function)
        given = (*partial.args, *partial.keywords.values()) if isinstance(partial, functools.partial) else ()
        # An object's text may hold its address, which is another in each process.
        bound = [value for value in given if isinstance(value, str | int | float | list | dict | tuple)]
        return digest(self.name, _source(code) if code else "", bound, self.marks.version).hex()

    def context(self, job: Job, *identity: Any) -> dict[str, Context[Any]]:
        """The `Context` arguments of the call that `identity` tells from all others in the run."""
        if job.run.journal:
            job.run.journal.require_deps(job)
        context = Context(job.run.deps, job.run.id, digest(job.run.id, *identity).hex())
        return dict.fromkeys(self.context_names, context)

    def arrange(self, arguments: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        bound = inspect.BoundArguments(self.signature, arguments)
        return bound.args, bound.kwargs

    def call(self, job: Job, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Awaitable[Any]:
        if (executor := job.run.executor) and not (self.marks.driver and isinstance(executor, Host)):
            return completed(executor.call(self.function, args, kwargs, self.marks.resources))
        if self.is_async:
            return completed(self.function(*args, **kwargs))
        return on_thread(self.function, *args, **kwargs)


@functools.lru_cache(maxsize=4096)
def _source(code: CodeType) -> str:
    try:
        return inspect.getsource(code)
    except OSError:  # typed at a prompt, or made by `exec`
        constants = [_source(c) if isinstance(c, CodeType) else c for c in code.co_consts]
        return digest(code.co_code.hex(), code.co_names, constants).hex()
