"""The one request builder: a `Request` as the body of an OpenAI chat call, which is also what litellm takes."""

import json
from collections.abc import Sequence
from typing import Any

from flowgraph.models.base import Message, ModelError, Request, ToolSpec
from flowgraph.models.http.endpoint import Endpoint
from flowgraph.models.schemas import Schema, as_object, as_strict

Body = dict[str, Any]

_ITEM_SECTION = "\n\n<item"
_RESERVED_OPTIONS = {
    **dict.fromkeys(("model", "messages", "stream", "stream_options", "n"), "flowgraph sets it"),
    **dict.fromkeys(("base_url", "api_base"), "use the agent's base_url"),
    **dict.fromkeys(("max_retries", "num_retries"), "use the agent's retries"),
    "api_key": "use the agent's api_key",
    "tools": "use the agent's tools",
}


def build_body(request: Request, endpoint: Endpoint, *, stream: bool, offer_format: bool) -> Body:
    body: Body = {"model": endpoint.model}
    messages = list(request.messages)
    if request.schema is not None:
        schema = as_object(request.schema)
        response_format = _response_format(schema, request, endpoint) if offer_format else None
        if response_format:
            body["response_format"] = {"type": "json_schema", "json_schema": response_format}
        enforced = response_format and response_format["strict"] and endpoint.is_openai_host
        if not enforced or "response_format" in request.options:
            messages = with_instruction(messages, schema_instruction(schema, has_tools=bool(request.tools)))
    if not endpoint.speaks_openai and "claude" in endpoint.model.lower():
        messages = _mark_for_caching(messages, request)
    body["messages"] = messages
    if request.tools:
        body["tools"] = [tool_entry(tool) for tool in request.tools]
    if request.temperature is not None:
        body["temperature"] = request.temperature
    if request.max_tokens is not None:
        body["max_completion_tokens" if endpoint.is_openai_model else "max_tokens"] = request.max_tokens
    if stream:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    for option, value in request.options.items():
        if option in _RESERVED_OPTIONS:
            raise ModelError(f"{option!r} cannot be one of the options: {_RESERVED_OPTIONS[option]}")
        if request.tools or option not in ("tool_choice", "parallel_tool_calls"):  # refused when there are no tools
            body[option] = value
    return body


def tool_entry(tool: ToolSpec) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def schema_instruction(schema: Schema, *, has_tools: bool) -> str:
    what = "Once you need no more tools, give your final answer" if has_tools else "Answer"
    return f"{what} as JSON that fits this JSON Schema, and nothing else:\n{json.dumps(schema, ensure_ascii=False)}"


def with_instruction(messages: Sequence[Message], instruction: str) -> list[Message]:
    if not messages or messages[0]["role"] != "system":
        return [{"role": "system", "content": instruction}, *messages]
    content = messages[0]["content"]
    if isinstance(content, str):
        content = f"{content}\n\n{instruction}".lstrip()
    else:
        content = [*content, {"type": "text", "text": instruction}]
    return [{**messages[0], "content": content}, *messages[1:]]


def _response_format(schema: Schema, request: Request, endpoint: Endpoint) -> dict[str, Any] | None:
    # Elsewhere than at OpenAI, holding the reply to a schema either is refused beside tools or keeps them from use.
    if request.tools and not endpoint.is_openai_model:
        return None
    strict = as_strict(schema)
    listed = endpoint.listing.get("supports_response_schema", False)
    if endpoint.speaks_openai:
        supported = listed or not (endpoint.listing and endpoint.is_openai_host)
    else:  # other providers have only a strict mode, and litellm closes open objects to fit it
        supported = listed and strict is not None
    return {"name": "answer", "schema": strict or schema, "strict": strict is not None} if supported else None


def _mark_for_caching(messages: list[Message], request: Request) -> list[Message]:
    """Claude caches only up to a mark, and charges extra to do it, so only what will be sent again is marked."""
    marked = list(messages)
    for index, message in enumerate(messages):
        if message["role"] == "user" and (parts := _split_before_item(message["content"])):
            marked[index] = {**message, "content": parts}
            break
    if request.path and messages[0]["role"] == "system":  # other items and rounds start the same way
        marked[0] = _marked_at_end(marked[0])
    if request.tools:  # the next turn repeats this one
        marked[-1] = _marked_at_end(marked[-1])
    return marked


def _parts(content: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _marked(part: dict[str, Any]) -> dict[str, Any]:
    return {**part, "cache_control": {"type": "ephemeral"}}


def _marked_at_end(message: Message) -> Message:
    if not message.get("content"):
        return message
    if message["role"] == "tool":
        return _marked(message)
    *parts, last = _parts(message["content"])
    return {**message, "content": [*parts, _marked(last)]}


def _split_before_item(content: str | list[dict[str, Any]]) -> list[dict[str, Any]] | None:
    parts = _parts(content)
    for index, part in enumerate(parts):
        shared, section, item = part.get("text", "").partition(_ITEM_SECTION)
        if section and shared.strip():
            return [*parts[:index], _marked({**part, "text": shared}), *_parts(section + item), *parts[index + 1 :]]
    return None
