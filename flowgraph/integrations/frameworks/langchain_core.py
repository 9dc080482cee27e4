"""A LangChain runnable or tool, or a LangGraph graph over messages."""

import re
import uuid
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import BaseModel

from flowgraph.agents.tools import Tool, ToolError
from flowgraph.common.errors import StepError
from flowgraph.durable.work import Work
from flowgraph.integrations.frameworks.base import Adapter
from flowgraph.integrations.frameworks.meter import UNREPORTED, Meter
from flowgraph.models import schema_errors
from flowgraph.runtime.scheduler import Job
from flowgraph.runtime.usage import Usage
from flowgraph.values.text import plain


class AgentAdapter(Adapter):
    def __init__(self, runnable: Any) -> None:
        self._runnable = runnable
        self._is_graph = "messages" in getattr(runnable, "channels", ())
        self.name = (getattr(runnable, "config", None) or {}).get("run_name") or runnable.get_name()
        self.description = getattr(runnable, "description", None) or ""
        parser: Any = getattr(runnable, "last", None)  # the one behind `with_structured_output` declares no type
        parser = getattr(parser, "parser", parser)
        given = parser.tools[0] if getattr(parser, "first_tool_only", False) and hasattr(parser, "tools") else None
        given = given or (parser if isinstance(parser, Runnable) else runnable).OutputType
        if isinstance(given, type) and issubclass(given, BaseModel) and not issubclass(given, BaseMessage):
            self.output_type = given

    @property
    def settings(self) -> Any:
        nodes = list(self._runnable.nodes) if self._is_graph else []
        return [re.sub(r" at 0x[0-9a-fA-F]+", "", repr(self._runnable)), nodes]

    async def answer(self, text: str, job: Job, meter: Meter) -> Any:
        # Checkpointers and message histories keep a conversation under these ids, so each call has new ones.
        conversation = dict.fromkeys(("thread_id", "session_id"), uuid.uuid4().hex)
        config = {"callbacks": [_Counting(meter)], "configurable": conversation}
        if not self._is_graph:
            return _unwrapped(await self._runnable.ainvoke(text, config))
        state = await self._runnable.ainvoke({"messages": [{"role": "user", "content": text}]}, config)
        if state.get("__interrupt__"):
            raise StepError("The LangGraph graph was interrupted, and a flow cannot resume it. Use an Approval step.")
        structured = state.get("structured_response")
        return _unwrapped(state["messages"][-1]) if structured is None else plain(structured)


def _unwrapped(output: Any) -> Any:
    output = output.text if isinstance(output, BaseMessage) else output
    return str(output) if isinstance(output, str) else output  # LangChain's text is a subclass


class _Counting(BaseCallbackHandler):  # type: ignore[misc,unused-ignore]
    run_inline = True

    def __init__(self, meter: Meter) -> None:
        self._meter = meter

    def on_chat_model_start(self, *_: Any, **__: Any) -> None:
        self._meter.begin()

    on_llm_start = on_chat_model_start

    def on_llm_end(self, response: Any, **_: Any) -> None:
        first = next((generation for group in response.generations for generation in group), None)
        if counts := getattr(getattr(first, "message", None), "usage_metadata", None):
            cached = counts.get("input_token_details", {}).get("cache_read") or 0
            reasoning = counts.get("output_token_details", {}).get("reasoning") or 0
            self._meter.end(Usage(1, counts["input_tokens"], counts["output_tokens"], cached, reasoning, None))
        else:
            self._meter.end(UNREPORTED)


class ToolAdapter(Tool):
    def __init__(self, tool: Any) -> None:
        self._tool = tool
        self.name = tool.name
        self.description = tool.description
        self.parameters = convert_to_openai_tool(tool)["function"]["parameters"]

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if faults := schema_errors(arguments, self.parameters):
            raise ToolError("Bad arguments: " + "; ".join(faults))
        return arguments

    async def call(self, job: Job, arguments: dict[str, Any], use: Work[Any]) -> Any:
        with Meter(job) as meter:
            return _unwrapped(await self._tool.ainvoke(arguments, {"callbacks": [_Counting(meter)]}))
