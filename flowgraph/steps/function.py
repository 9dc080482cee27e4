"""A Python function as a step."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterator
from functools import cached_property
from typing import Any

from flowgraph.common.errors import LimitError, StoreError
from flowgraph.compiler.explain.advice import input_of
from flowgraph.compiler.graph import Node, Schema
from flowgraph.compiler.schemas import Shape
from flowgraph.compiler.scope import Scope
from flowgraph.durable.work import Work, once
from flowgraph.models.throttle import back_off
from flowgraph.runtime.reading import read
from flowgraph.runtime.scheduler import Job, Runnable
from flowgraph.steps.signature import UserFunction, note_raised
from flowgraph.values.codec import decode, encode
from flowgraph.values.digests import Digests, digest
from flowgraph.values.schemas import schema_of
from flowgraph.values.text import SCALARS

_Parameter = inspect.Parameter


class FunctionStep(Runnable):
    """Its first parameter takes the input, and its keyword-only parameters are references."""

    kind = "function"

    def __init__(self, function: Callable[..., Any]) -> None:
        self.user = UserFunction(function)
        own = [p for name, p in self.user.signature.parameters.items() if name not in self.user.context_names]
        self._positional = [p for p in own if p.kind < _Parameter.KEYWORD_ONLY]
        self._keywords = [p for p in own if p.kind is _Parameter.KEYWORD_ONLY]

    @cached_property
    def schema(self) -> Schema | None:
        return schema_of(self.user.gives)

    @cached_property
    def input_schema(self) -> Schema | None:
        return schema_of(self.user.resolve(self._positional[0].annotation)) if self._positional else None

    @cached_property
    def _wanted(self) -> Shape:
        return Shape.of(self.input_schema)

    @property
    def barrier(self) -> bool:
        return not self.user.marks.pure

    @property
    def definition(self) -> Any:
        user = self.user
        return [user.definition.code, user.version, user.marks.pure and user.definition.constants]

    @property
    def constants(self) -> Any:
        return self.user.definition.constants

    def bind(self, scope: Scope) -> None:
        name = scope.node.name
        if self._positional:
            scope.read_input()
        for extra in self._positional[1:]:
            if extra.default is _Parameter.empty and extra.kind is not _Parameter.VAR_POSITIONAL:
                scope.error(
                    f"'{name}' has a second positional parameter, '{extra.name}', but gets one input (a list, after "
                    f"several steps). To read a step by name, make the parameter keyword-only: (*, {extra.name})."
                )
        for keyword in self._keywords:
            if keyword.default is _Parameter.empty or scope.knows(keyword.name):
                scope.resolve(keyword.name, f"The function '{name}'")

    def advice(self, node: Node) -> Iterator[str]:
        if self._positional and self._wanted.options:
            giver, given = input_of(node)
            if given.excludes(self._wanted):
                yield (
                    f"'{node.name}' takes {self._wanted}, but gets {given} from {giver}. "
                    "To read another step's output, give it a keyword-only parameter of that step's name."
                )

    def run(self, job: Job) -> Awaitable[Any]:
        return once(FunctionCall(job, self.user, self._positional[0] if self._positional else None))


class FunctionCall(Work[Any]):
    kind = "function"

    def __init__(self, job: Job, user: UserFunction, first: _Parameter | None) -> None:
        """`first` is the parameter that takes the step's input, if there is one."""
        self.job = job
        self.user = user
        self._first = first
        self.args: tuple[Any, ...] = (job.input,) if first else ()
        references = job.node.references
        self.kwargs = {name: read(used, job.frame) for name, used in references.items()} if references else {}
        self.effect = not user.marks.pure
        self.version = user.version

    def definition(self) -> str:
        return self.user.definition.code

    def constants(self) -> str:
        return self.user.definition.constants

    def given(self, digests: Digests) -> str:
        if self.args and not self.kwargs:
            return digests.of(self.args[0])
        return digest(
            *map(digests.of, self.args), {name: digests.of(value) for name, value in self.kwargs.items()}
        ).hex()

    def encode(self, value: Any) -> str:
        return encode(value) if type(value) in SCALARS else encode(value, (self.user.gives, self.user.defined))

    def decode(self, text: str) -> Any:
        return decode(text, (self.user.gives, self.user.defined))

    async def perform(self) -> Any:
        job, attempt = self.job, 0
        while True:
            try:
                return self.from_function(await self._call())
            except BaseException as error:
                note_raised(job, error)
                job.run.copies.explain(error, job.node)
                attempt += 1
                is_final = isinstance(error, LimitError | StoreError) or not isinstance(error, Exception)
                if is_final or attempt > self.user.marks.retries:
                    raise
                job.note("retry", error=job.run.redaction.describe(error))
            await job.wait(asyncio.sleep(back_off(attempt)))

    def from_function(self, returned: Any) -> Any:
        job = self.job
        return job.run.copies.kept(returned, job.node, job.frame.item)

    def _call(self) -> Awaitable[Any]:
        job, args, kwargs = self.job, self.args, self.kwargs
        copies = job.run.copies
        if args and type(args[0]) not in SCALARS:
            args = (copies.of(args[0], job.node, job.frame.item),)
        if kwargs:
            kwargs = {name: copies.of(value, job.node, job.frame.item) for name, value in kwargs.items()}
        if self.user.context_names:
            kwargs = kwargs | self.user.context(self)
            if first := self._first:
                kwargs[first.name] = args if first.kind is _Parameter.VAR_POSITIONAL else args[0]
            args, kwargs = self.user.arrange(kwargs)
        return self.user.call(self, args, kwargs)
