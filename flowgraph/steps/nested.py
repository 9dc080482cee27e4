"""Steps that run a flow of their own."""

from collections.abc import Callable
from typing import Any

from flowgraph.agents.output import Output
from flowgraph.agents.prompted import Prompted
from flowgraph.common.errors import StepError
from flowgraph.compiler.compile import compile_step
from flowgraph.compiler.graph import Body, Schema, Step
from flowgraph.models import InvalidReply, ModelError
from flowgraph.runs.launch import Program
from flowgraph.runs.result import RunError, RunResult
from flowgraph.runtime.job import Job
from flowgraph.runtime.options import Options
from flowgraph.runtime.outcome import FailedInside
from flowgraph.values.text import plain

Change = Callable[[Step], Step]


class NestedFlow(Step):
    """A flow as a step: the input is its task."""

    kind = "flow"
    takes_slot = False
    inner: Body

    def __init__(self, program: Program[Any], description: str, rebuilt: Callable[[Change], "NestedFlow"]) -> None:
        """`rebuilt` gives the same flow with a change made to each of its steps."""
        self.rebuilt = rebuilt
        self.inner = program.body
        self.description = description
        self._program = program

    @property
    def schema(self) -> Schema | None:
        return self.inner.schema

    async def run(self, job: Job) -> Any:
        return (await self._program.run_inline(job, job.input, Options())).output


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
        text = self.prompt(job).text
        asked = text
        for _ in range(self._retries):
            result = await self._program.run(asked, Options(images=job.run.images))
            jobs = list(result.frame.walk())
            logged = {entry["type"] for inner in jobs for entry in inner.log}
            if failure := result.failure:
                # A model's faults have had their tries, and a new start must not repeat what was paid for or done.
                done = "reply" in logged or any(inner.status == "completed" for inner in jobs)
                if done or isinstance(failure.exception, ModelError | RunError):
                    raise FailedInside(failure)
                await job.report("retry", error=str(failure))
                continue
            result.raise_for_status()
            try:
                return self._checked(result.output)
            except StepError as error:
                if self.inner.barrier and (len(jobs) > 1 or "tool_call" in logged):
                    raise StepError(f"{error}. The flow is not run again, as not all its steps are pure.") from error
                await job.report("retry", error=str(error))
                asked = f"{text}\n\nAn earlier answer could not be used: {error}"
        return self._checked((await self._program.run_inline(job, asked, Options())).output)

    def _checked(self, value: Any) -> Any:
        if self._output is None:
            return value
        try:
            return self._output.read(value) if isinstance(value, str) else self._output.check(plain(value))
        except InvalidReply as error:
            raise StepError(str(error)) from error
