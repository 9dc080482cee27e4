"""Spans for model calls and tool calls, under OpenTelemetry's GenAI conventions."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import Any

from flowgraph.integrations.otel.maker import SpanMaker
from flowgraph.models import Message, Model, Reply, Request
from flowgraph.models.resolve import name_without_address
from flowgraph.values.text import to_json, to_text

_PROVIDERS = {
    "azure": "azure.ai.openai", "bedrock": "aws.bedrock", "gemini": "gcp.gemini", "mistral": "mistral_ai",
    "vertex_ai": "gcp.vertex_ai", "xai": "x_ai",
}  # fmt: skip


async def traced_reply(spans: SpanMaker, model: Model, request: Request, completing: Awaitable[Reply]) -> Reply:
    provider, name = _provider_and_name(model)
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": provider,
        "gen_ai.request.model": name,
        "gen_ai.request.temperature": request.temperature,
        "gen_ai.request.max_tokens": request.max_tokens,
        "gen_ai.output.type": "json" if request.schema else "text",
        "gen_ai.input.messages": to_json(list(map(_message, request.messages))) if spans.content else None,
    }
    with spans.span(f"chat {name}", attributes, client=True) as span:
        reply = await completing
        usage, reason = reply.usage, reply.finish_reason or "error"
        span.set_attribute("gen_ai.response.finish_reasons", [reason])
        if usage.total_tokens:  # or else the server reported none
            span.set_attribute("gen_ai.usage.input_tokens", usage.input_tokens)
            span.set_attribute("gen_ai.usage.output_tokens", usage.output_tokens)
            span.set_attribute("gen_ai.usage.cache_read.input_tokens", usage.cached_tokens)
        if usage.cost is not None:
            span.set_attribute("flowgraph.usage.cost", usage.cost)
        if spans.content:
            span.set_attribute("gen_ai.output.messages", to_json([_message(reply.message) | {"finish_reason": reason}]))
        return reply


async def traced_tool_call(spans: SpanMaker, name: str, call_id: str, arguments: Any, calling: Awaitable[Any]) -> Any:
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": name,
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": call_id,
        "gen_ai.tool.call.arguments": to_json(arguments) if spans.content else None,
    }
    with spans.span(f"execute_tool {name}", attributes) as span:
        result = await calling
        if spans.content:
            span.set_attribute("gen_ai.tool.call.result", to_text(result))
        return result


def _provider_and_name(model: Model) -> tuple[str, str]:
    from flowgraph.models.catalog import is_provider, listing_of

    name = name_without_address(model)
    prefix, _, bare = name.partition("/")
    if bare and (prefix == "local" or is_provider(prefix)):
        return _PROVIDERS.get(prefix, prefix), bare
    listed: str = listing_of(name).get("litellm_provider", "custom")
    return _PROVIDERS.get(listed, listed), name


def _message(message: Message) -> dict[str, Any]:
    content = message.get("content") or ()
    parts: list[dict[str, Any]]
    if message["role"] == "tool":
        parts = [{"type": "tool_call_response", "id": message["tool_call_id"], "response": content}]
    else:
        blocks = [{"text": content}] if isinstance(content, str) else content
        parts = [{"type": "text", "content": b["text"]} if "text" in b else {"type": b["type"]} for b in blocks]
    for call in message.get("tool_calls") or ():
        function = call["function"]
        parts.append(
            {"type": "tool_call", "id": call["id"], "name": function["name"], "arguments": function["arguments"]}
        )
    return {"role": message["role"], "parts": parts}
