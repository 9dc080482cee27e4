"""A Strands `Agent` or tool. An agent cannot be copied, so calls take turns, and each is undone afterwards."""

import asyncio
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from strands.hooks import AfterModelCallEvent, BeforeModelCallEvent

from flowgraph.agents.tools import Tool, ToolError
from flowgraph.common.errors import StepError
from flowgraph.durable.work import Work, idempotency_key
from flowgraph.integrations.frameworks.base import Adapter
from flowgraph.integrations.frameworks.meter import UNREPORTED, Meter
from flowgraph.models import schema_errors
from flowgraph.runtime.scheduler import Job
from flowgraph.runtime.usage import Usage
from flowgraph.values.text import to_json

_STATE = ["messages", "state", "conversation_manager_state", "interrupt_state", "system_prompt", "model_state"]
_METER = "flowgraph_meter"

_lock = threading.Lock()
_last_turns: WeakKeyDictionary[Any, Future[None]] = WeakKeyDictionary()
_answering: ContextVar[tuple[Any, ...]] = ContextVar("flowgraph_strands_agents", default=())


class AgentAdapter(Adapter):
    def __init__(self, agent: Any) -> None:
        self._agent = agent
        self.name = agent.name
        self.description = agent.description or ""
        self.output_type = agent._default_structured_output_model or Any
        if agent._session_manager:
            raise ValueError(
                f"The Strands agent '{self.name}' has a session_manager, which would carry one run's conversation "
                "into the next. Leave it out, or call the agent from a function step."
            )

    @property
    def settings(self) -> Any:
        agent, config = self._agent, self._agent.model.get_config()
        model = config.get("model_id") if isinstance(config, dict) else None
        return [agent.system_prompt, model, sorted(agent.tool_names)]

    async def answer(self, text: str, job: Job, meter: Meter) -> Any:
        agent = self._agent
        async with _turn(agent, job):
            before = agent.take_snapshot(include=_STATE)
            try:
                result = await agent.invoke_async(text, invocation_state={_METER: (agent, meter)})
            finally:
                agent.load_snapshot(before)
        if result.structured_output is not None:
            return result.structured_output
        if result.stop_reason not in ("end_turn", "stop_sequence"):
            raise StepError(f"The Strands agent stopped without an answer: {result.stop_reason}.")
        return str(result).removesuffix("\n")


@asynccontextmanager
async def _turn(agent: Any, job: Job) -> AsyncIterator[None]:
    """First come, first served, across all threads and loops."""
    if agent in _answering.get():
        raise StepError("A Strands agent cannot answer a call made by its own tool. Wrap it in PerCall.")
    mine: Future[None] = Future()
    mine.set_running_or_notify_cancel()  # so that a follower who gives up cannot cancel it
    with _lock:
        ahead, _last_turns[agent] = _last_turns.get(agent), mine
    if ahead is None:
        agent.hooks.add_callback(BeforeModelCallEvent, _before_call)
        agent.hooks.add_callback(AfterModelCallEvent, _after_call)
    token = _answering.set((*_answering.get(), agent))
    try:
        if ahead:
            await job.wait(asyncio.wrap_future(ahead), queued=True)
        yield
    finally:
        _answering.reset(token)
        if ahead:
            ahead.add_done_callback(lambda _: mine.set_result(None))
        else:
            mine.set_result(None)


def _meter_of(event: Any) -> Meter | None:
    """Hooks cannot be removed, so they stay on the agent and do nothing outside a flow."""
    agent, meter = event.invocation_state.get(_METER, (None, None))
    return meter if agent is event.agent else None


def _before_call(event: Any) -> None:
    if meter := _meter_of(event):
        meter.begin()


def _after_call(event: Any) -> None:
    if meter := _meter_of(event):
        counts = event.stop_response and event.stop_response.message.get("metadata", {}).get("usage")
        if counts:
            cached = counts.get("cacheReadInputTokens", 0)
            meter.end(Usage(1, counts["inputTokens"], counts["outputTokens"], cached, cost=None))
        else:
            meter.end(UNREPORTED)


class ToolAdapter(Tool):
    def __init__(self, tool: Any) -> None:
        self._tool = tool
        self.name = tool.tool_name
        self.description = tool.tool_spec["description"]
        self.parameters = tool.tool_spec["inputSchema"]["json"]

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if faults := schema_errors(arguments, self.parameters):
            raise ToolError("Bad arguments: " + "; ".join(faults))
        return arguments

    async def call(self, job: Job, arguments: dict[str, Any], use: Work[Any]) -> str:
        asked = {"toolUseId": idempotency_key(use), "name": self.name, "input": arguments}
        *_, last = [event async for event in self._tool.stream(asked, {"agent": None})]
        if error := getattr(last, "exception", None):
            raise error  # Strands would show the model its text
        result = last.get("tool_result", last)
        text = "\n".join(map(_text_of, result["content"]))
        if result["status"] == "error":
            raise ToolError(text)
        return text


def _text_of(block: dict[str, Any]) -> str:
    if "text" in block:
        return str(block["text"])
    return to_json(block["json"]) if "json" in block else f"[{', '.join(block)} left out]"
