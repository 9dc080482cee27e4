"""An agent's exchange with its model: ask, answer its tool calls, and ask again."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import filterfalse
from typing import Any, NamedTuple

from flowgraph.agents.model_calls import ModelCalls, ModelTurn
from flowgraph.agents.output import Output, ReadOutput
from flowgraph.agents.prompt import Prompt, note_prompt, showable
from flowgraph.agents.settings import AgentSettings
from flowgraph.agents.tool_calls import ToolCalls
from flowgraph.agents.tools import Tool, ToolSource, by_wire_name
from flowgraph.common.errors import StepError
from flowgraph.common.secrets import is_credential
from flowgraph.durable.work import keeper_of, once
from flowgraph.models import Message, Model, Reply, Request, ToolSpec
from flowgraph.runtime.run import Run
from flowgraph.runtime.scheduler import Job
from flowgraph.values.digests import digest
from flowgraph.values.file import File

_REWORK = "Check your answer for mistakes and gaps, then give the whole improved answer."


class _LoadedImages(dict[Any, File]):
    """Each file is read once for a run and all inside it."""


def images_of(run: Run) -> list[File]:
    if not run.options.images:
        return []
    loaded = run.shared(_LoadedImages)
    for image in run.options.images:
        if image not in loaded:
            loaded[image] = image if isinstance(image, File) else File(image)
    return [loaded[image] for image in run.options.images]


class Brief(NamedTuple):
    """How an agent is set up for one job."""

    model: Model
    system: str
    options: Mapping[str, Any]
    tools: Mapping[str, Tool]
    sources: Sequence[ToolSource]
    output: Output | None


class Conversation:
    def __init__(self, job: Job, agent: AgentSettings, brief: Brief, prompt: Prompt) -> None:
        self._job = job
        self._agent = agent
        self._brief = brief
        self._tools = brief.tools
        self._model_calls = ModelCalls(job, brief.model, agent.retries, agent.rate_limit)
        self.tool_calls = ToolCalls(job, brief.tools)
        self.said: list[str] = []
        note_prompt(job, shown := showable(job, prompt), brief.model.name, brief.system)
        images = images_of(job.run)
        user: Message = {"role": "user", "content": shown.content(images)}
        self._messages = [{"role": "system", "content": brief.system}, user] if brief.system.strip() else [user]
        self._layout = shown.layout(user["content"])
        self._definition = ""
        self._last_turn: ModelTurn[Any] | None = None
        # The data that the next turn is given, by which a store tells an edit.
        self._heard: Callable[[], Sequence[Any]] = lambda: [*(part for pair in prompt.given for part in pair), *images]

    def _define(self) -> str:
        """A key that is changed is no edit, and neither is what an MCP server lists today."""
        if not self._definition:
            agent, brief = self._agent, self._brief
            tools = [tool.described for tool in brief.tools.values()] + [source.definition for source in brief.sources]
            options = dict(filterfalse(is_credential, brief.options.items()))
            settings = (brief.output and brief.output.schema, agent.temperature, agent.max_tokens, options)
            self._definition = digest(brief.model.name, brief.system, tools, settings).hex()
        return self._definition

    async def answer(self, check: Callable[[Any], Any] | None = None, repairs: int | None = None) -> Any:
        """The agent's output, or what `check` makes of it. `check` may raise `InvalidReply`, `repairs` times."""
        job, output = self._job, self._brief.output

        def accept(reply: Reply) -> Any:
            if reply.message.get("tool_calls"):
                return None
            value = output.read(reply.text) if output else reply.text
            return check(value) if check else value

        if self._brief.sources:
            await self._list_tools(accept)
        for rework in range(self._agent.max_loops):
            if rework:
                self._messages.append({"role": "user", "content": _REWORK})
                job.tell("retry")  # the earlier answer's tokens are not the output
            value, turn_ended = await self._until_answered(accept, repairs)
            if turn_ended:
                return value
        if output and output.type and not check and keeper_of(job.run):
            assert self._last_turn
            return await once(ReadOutput(self._last_turn, self.said[-1], output, value))
        return value

    async def _list_tools(self, accept: Callable[[Reply], Any]) -> None:
        if keeper := keeper_of(self._job.run):  # a server that cannot be reached is a failure to keep, too
            keeper.enter(ModelTurn(self._model_calls, self._define, self._heard, None, accept, None))
        found = [tool for source in self._brief.sources for tool in await source.tools(self._job)]
        self._tools = by_wire_name([*self._tools.values(), *found])
        self.tool_calls = ToolCalls(self._job, self._tools)

    async def _ask(self, accept: Callable[[Reply], Any], repairs: int | None) -> tuple[Reply, Any]:
        turn = self._last_turn = ModelTurn(
            self._model_calls, self._define, self._heard, self._last_turn, accept, repairs
        )
        turn.request = self._request()
        reply, value = await once(turn)
        self._messages.append(reply.message)
        self._heard = [reply.message].copy
        self.said += filter(None, [reply.text])
        return reply, value

    async def _until_answered(self, accept: Callable[[Reply], Any], repairs: int | None) -> tuple[Any, bool]:
        for turn in range(1, self._agent.max_turns + 1):
            reply, value = await self._ask(accept, repairs)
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
            self._heard = [reply.message, *(answer.data for answer in answers)].copy
        raise StepError(f"The agent was still calling tools after max_turns={self._agent.max_turns}.")

    def _request(self) -> Request:
        agent, job, output = self._agent, self._job, self._brief.output
        return Request(
            tuple(self._messages),
            [ToolSpec(name, tool.description, tool.parameters) for name, tool in self._tools.items()],
            output.schema if output else None,
            agent.temperature,
            agent.max_tokens,
            self._brief.options,
            agent=agent.name,
            step=job.node.name,
            path=job.frame.path,
            layout=self._layout,
        )
