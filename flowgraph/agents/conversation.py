"""An agent's exchange with its model: ask, answer its tool calls, and ask again."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from flowgraph.agents.model_calls import ModelCalls
from flowgraph.agents.prompt import Prompt
from flowgraph.agents.tool_calls import ToolCalls
from flowgraph.agents.tools import Tool, ToolSource, by_wire_name
from flowgraph.common.errors import StepError
from flowgraph.models import Message, Model, Reply, Request, ToolSpec
from flowgraph.runtime.job import Job
from flowgraph.runtime.run import Run
from flowgraph.values.file import File

if TYPE_CHECKING:
    from flowgraph.agents.agent import Agent
    from flowgraph.agents.output import Output

_REWORK = "Check your answer for mistakes and gaps, then give the whole improved answer."


def images_of(run: Run) -> list[File]:
    """The run's images. Each file is read once."""
    for image in run.images:
        if image not in run.top.loaded_images:
            run.top.loaded_images[image] = image if isinstance(image, File) else File(image)
    return [run.top.loaded_images[image] for image in run.images]


class Conversation:
    def __init__(
        self,
        job: Job,
        agent: Agent,
        model: Model,
        tools: Mapping[str, Tool],
        output: Output | None,
        prompt: Prompt,
        sources: Sequence[ToolSource] = (),
    ) -> None:
        self._job = job
        self._agent = agent
        self._output = output
        self._tools = tools
        self._sources = sources
        self._model_calls = ModelCalls(job, model, agent.base_url, agent.retries, agent.rate_limit)
        self.tool_calls = ToolCalls(job, tools)
        self.said: list[str] = []
        self._messages = self._opening(prompt, model)
        self._layout = prompt.layout(self._messages[-1]["content"])

    def _opening(self, prompt: Prompt, model: Model) -> list[Message]:
        job, system = self._job, self._agent.as_step().system(self._job)
        shared = job.run.texts
        texts = [shared.setdefault(text, text) for text in map(str, prompt.parts)]
        job.note("prompt", model=model.name, system=system, user=texts)
        user = {"role": "user", "content": prompt.content(images_of(job.run))}
        return [{"role": "system", "content": system}, user] if system.strip() else [user]

    async def answer(self, check: Callable[[Any], Any] | None = None, repairs: int | None = None) -> Any:
        """The agent's output, or what `check` makes of it. `check` may raise `InvalidReply`, `repairs` times."""

        def accept(reply: Reply) -> Any:
            if reply.message.get("tool_calls"):
                return None
            value = self._output.read(reply.text) if self._output else reply.text
            return check(value) if check else value

        if self._sources:
            found = [tool for source in self._sources for tool in await source.tools(self._job)]
            self._tools, self._sources = by_wire_name([*self._tools.values(), *found]), ()
            self.tool_calls = ToolCalls(self._job, self._tools)
        for rework in range(self._agent.max_loops):
            if rework:
                self._messages.append({"role": "user", "content": _REWORK})
                if self._job.run.listeners:
                    await self._job.emit("retry")  # the earlier answer's tokens are not the output
            value, turn_ended = await self._until_answered(accept, repairs)
            if turn_ended:
                break
        journal, codec = self._job.run.journal, self._output.codec if self._output else None
        if journal and codec and not (check or turn_ended):
            value = journal.pin(self._model_calls.key, self._job, codec, value)
        return value

    async def _until_answered(self, accept: Callable[[Reply], Any], repairs: int | None) -> tuple[Any, bool]:
        for turn in range(1, self._agent.max_turns + 1):
            reply, value = await self._model_calls.ask(self._request(), accept, repairs)
            self._messages.append(reply.message)
            self.said += filter(None, [reply.text])
            if not (calls := reply.tool_calls):
                self._job.truncated = reply.finish_reason == "length"
                return value, False
            may_end = any(self._tools[call.name].ends_turn for call in calls if call.name in self._tools)
            if turn == self._agent.max_turns and not may_end:
                break  # no turn is left to read the results, so the calls are not made
            answers, turn_ended = await self.tool_calls.answer(calls)
            if turn_ended:
                return reply.text, True
            self._messages += [{"role": "tool", "tool_call_id": a.call.id, "content": a.text} for a in answers]
        raise StepError(f"The agent was still calling tools after max_turns={self._agent.max_turns}.")

    def _request(self) -> Request:
        agent, job = self._agent, self._job
        return Request(
            tuple(self._messages),
            [ToolSpec(name, tool.description, tool.parameters) for name, tool in self._tools.items()],
            self._output.schema if self._output else None,
            agent.temperature,
            agent.max_tokens,
            agent.as_step().options_in(job.run),
            agent=agent.name,
            step=job.node.name,
            path=job.frame.path,
            layout=self._layout,
        )
