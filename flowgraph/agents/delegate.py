"""A flow or a function in the place of an agent."""

from typing import Any

from flowgraph.agents.output import Output
from flowgraph.agents.prompted import Prompted
from flowgraph.common.errors import StepError
from flowgraph.compiler.compile import compile_step
from flowgraph.compiler.graph import Body, Schema, Step
from flowgraph.models import InvalidReply, ModelError
from flowgraph.runs.launch import Program
from flowgraph.runs.result import RunError, RunResult
from flowgraph.runtime.options import Options
from flowgraph.runtime.outcome import FailedInside
from flowgraph.runtime.scheduler import Job
from flowgraph.steps.nested import NestedFlow
from flowgraph.values.text import plain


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
        text = self.text_to_hand_on(job)
        asked = text
        for _ in range(self._retries):
            result = await self._program.run(asked, Options(images=job.run.options.images))
            jobs = list(result.frame.walk())
            logged = {entry["type"] for inner in jobs for entry in inner.log}
            if failure := result.failure:
                # A model's faults have had their tries, and a new start must not repeat what was paid for or done.
                done = "reply" in logged or any(inner.status == "completed" for inner in jobs)
                if done or isinstance(failure.exception, ModelError | RunError):
                    raise FailedInside(failure)
                job.note("retry", error=str(failure))
                continue
            result.raise_for_status()
            try:
                return self._checked(result.output)
            except StepError as error:
                if self.inner.barrier and (len(jobs) > 1 or "tool_call" in logged):
                    raise StepError(f"{error}. The flow is not run again, as not all its steps are pure.") from error
                job.note("retry", error=str(error))
                asked = f"{text}\n\nAn earlier answer could not be used: {error}"
        return self._checked((await self._program.run_as_step(job, asked, Options())).output)

    def _checked(self, value: Any) -> Any:
        if self._output is None:
            return value
        try:
            return self._output.read(value) if isinstance(value, str) else self._output.check(plain(value))
        except InvalidReply as error:
            raise StepError(str(error)) from error
