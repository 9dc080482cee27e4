"""A Python function as a step."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from flowgraph.common.errors import LimitError, StoreError
from flowgraph.compiler.explain.advice import input_of
from flowgraph.compiler.graph import Node, Schema, Step
from flowgraph.compiler.schemas import Shape
from flowgraph.compiler.scope import Scope
from flowgraph.durable.places import place_of
from flowgraph.models.throttle import back_off
from flowgraph.runtime.job import Job
from flowgraph.runtime.reading import read
from flowgraph.steps.signature import UserFunction
from flowgraph.values.codec import Codec
from flowgraph.values.text import SCALARS

_Parameter = inspect.Parameter
_Named = dict[str, Any]


class FunctionStep(Step):
    """Its first parameter takes the input, and its keyword-only parameters are references."""

    kind = "function"

    def __init__(self, function: Callable[..., Any]) -> None:
        self.user = UserFunction(function)
        own = [p for name, p in self.user.signature.parameters.items() if name not in self.user.context_names]
        self._positional = [p for p in own if p.kind < _Parameter.KEYWORD_ONLY]
        self._keywords = [p for p in own if p.kind is _Parameter.KEYWORD_ONLY]

    @cached_property
    def _codec(self) -> Codec:
        function = self.user.function
        return Codec(
            function if inspect.isclass(function) else self.user.resolve(self.user.signature.return_annotation)
        )

    @cached_property
    def schema(self) -> Schema | None:
        return self._codec.schema

    @cached_property
    def input_schema(self) -> Schema | None:
        return Codec(self.user.resolve(self._positional[0].annotation)).schema if self._positional else None

    @cached_property
    def _wanted(self) -> Shape:
        return Shape.of(self.input_schema)

    @property
    def barrier(self) -> bool:
        return not self.user.marks.pure

    @property
    def definition(self) -> Any:
        return self.user.definition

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

    async def run(self, job: Job) -> Any:
        user, journal = self.user, job.run.journal
        args: tuple[Any, ...] = (job.input,) if self._positional else ()
        references = job.node.references
        kwargs = {name: read(reference, job.frame) for name, reference in references.items()} if references else {}
        received: Any = (args, kwargs)
        if journal:
            given = (*zip([""], args, strict=False), *kwargs.items())
            received = [f"{name}={journal.digests.of(value)}" for name, value in given]
            if record := journal.begin_step(job, user.definition, received):
                with suppress(ValueError):  # its return type has been edited, so it runs again
                    value = self._codec.load(*record)
                    job.replayed = True
                    journal.replay_inside(job.key or b"", job)
        if not job.replayed:
            context = user.context(job, place_of(job), received) if user.context_names else None
            call = self._retrying if user.marks.retries else self._call
            try:
                value = job.run.copies.kept(await call(job, args, kwargs, context), job.node, job.frame.item)
            except BaseException as error:
                job.run.redaction.note_raised(job.run, error)
                job.run.copies.explain(error, job.node)
                raise
            if journal and job.key:
                kind, text, value = self._codec.round_trip(value)
                if job.frames:
                    journal.keep_inside(job.key, job, job.frames)
                journal.put(job.key, job.node.name, kind, text)
        return value

    def _call(self, job: Job, args: tuple[Any, ...], kwargs: _Named, context: _Named | None) -> Awaitable[Any]:
        copies = job.run.copies
        if args and type(args[0]) not in SCALARS:
            args = (copies.of(args[0], job.node, job.frame.item),)
        if kwargs:
            kwargs = {name: copies.of(value, job.node, job.frame.item) for name, value in kwargs.items()}
        if context:
            kwargs = kwargs | context
            for first in self._positional[:1]:
                kwargs[first.name] = args if first.kind is _Parameter.VAR_POSITIONAL else args[0]
            args, kwargs = self.user.arrange(kwargs)
        return self.user.call(job, args, kwargs)

    async def _retrying(self, job: Job, args: tuple[Any, ...], kwargs: _Named, context: _Named | None) -> Any:
        for attempt in range(self.user.marks.retries):
            try:
                return await self._call(job, args, kwargs, context)
            except (LimitError, StoreError):
                raise
            except Exception as error:
                job.run.redaction.note_raised(job.run, error)
                await job.report("retry", error=job.run.redaction.describe(error))
            await job.wait(asyncio.sleep(back_off(attempt + 1)))
        return await self._call(job, args, kwargs, context)
