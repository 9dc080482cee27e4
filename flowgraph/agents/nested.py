"""Steps that run a flow of their own."""

from collections.abc import Callable
from typing import Any

from flowgraph.agents.output import Output
from flowgraph.agents.prompted import Prompted
from flowgraph.compiler.compile import compile_step
from flowgraph.compiler.graph import Body, Schema, Step
from flowgraph.models import InvalidReply
from flowgraph.runtime.job import Job
from flowgraph.runtime.launch import Program
from flowgraph.runtime.options import Options
from flowgraph.runtime.outcome import RunError, StepError
from flowgraph.runtime.result import RunResult
from flowgraph.runtime.values import plain


class NestedFlow(Step):
    """A flow as a step: the input is its task. `on_end` is shown the job, however it ended."""

    kind = "flow"
    takes_slot = False
    inner: Body

    def __init__(self, program: Program[Any], description: str = "", on_end: Callable[[Job], None] | None = None):
        self.inner = program.body
        self.description = description
        self._program = program
        self._on_end = on_end

    @property
    def schema(self) -> Schema | None:
        return self.inner.schema

    async def run(self, job: Job) -> Any:
        try:
            return (await self._program.run_inline(job, job.input, Options())).output
        finally:
            if self._on_end:
                self._on_end(job)


class Delegate(Prompted):
    """Gives a flow or a function the text that an agent would see, so that it can be a swarm member or a worker."""

    kind = "flow"
    takes_slot = False
    inner: Body

    def __init__(
        self, name: str, step: Step, prompt: str | None = None, output: Schema | None = None, retries: int = 0
    ) -> None:
        super().__init__(prompt)
        self._retries = retries
        if isinstance(step, Prompted):  # another framework's agent, which is to get that text and no more
            step = step.varied(context="input")
        self.inner = step.inner if isinstance(step, NestedFlow) else compile_step(name, step)
        self.description = step.description
        self._program = Program(self.inner, name, RunResult)
        self._output = None if output is None else Output(output)

    @property
    def schema(self) -> Schema | None:
        return self._output.schema if self._output else self.inner.schema

    async def run(self, job: Job) -> Any:
        text = "".join(self.parts(job))
        for _ in range(self._retries):
            result = await self._program.run(text, Options(images=job.run.images))
            try:
                result.raise_for_status()
                return self._checked(result.output)
            except (RunError, StepError) as error:
                await job.report("retry", error=str(error))
        return self._checked((await self._program.run_inline(job, text, Options())).output)

    def _checked(self, value: Any) -> Any:
        if self._output is None:
            return value
        try:
            return self._output.read(value) if isinstance(value, str) else self._output.check(plain(value))
        except InvalidReply as error:
            raise StepError(str(error)) from error
