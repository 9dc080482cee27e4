"""A request as plain turns of text, which every chat template takes, whether it knows of tools or not."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from flowgraph.models.base import Message, ModelError, PromptSection, Request, ToolSpec
from flowgraph.models.http.request_body import schema_instruction, tool_entry, with_instruction

CALLS_OPEN, CALLS_CLOSE = "<tool_call>", "</tool_call>"


def plain_turns(request: Request, tools: Sequence[ToolSpec]) -> list[Message]:
    turns: list[Message] = []
    called: dict[str, str] = {}
    for message in request.messages:
        role, text = message["role"], _text_of(message)
        # A model that wraps this one may have rewritten the message, and then the layout no longer describes it.
        if role == "user" and request.layout and message["content"] == request.layout.content:
            text = _with_headings(
                request.layout.sections, turns[0]["content"] if turns and turns[0]["role"] == "system" else ""
            )
        if role == "tool":
            role, text = "user", f"{called.get(message['tool_call_id'], 'The tool')} returned: {text}"
        calls = message.get("tool_calls") or ()
        called |= {call["id"]: "{name}({arguments})".format(**call["function"]) for call in calls}
        if calls and not tools and not text:  # shown the format of a call, a small model copies it
            continue
        if calls and tools:
            text += f"{CALLS_OPEN}{json.dumps([_written(call) for call in calls], ensure_ascii=False)}{CALLS_CLOSE}"
        if turns and turns[-1]["role"] == role:  # many templates insist that roles alternate
            turns[-1]["content"] += f"\n\n{text}"
        else:
            turns.append({"role": role, "content": text})
    if request.messages[-1]["role"] == "tool":
        turns[-1]["content"] += "\n\nNow use that to answer."
    if tools:
        turns = with_instruction(turns, _tool_instruction(tools))
    if request.schema is not None:
        turns = with_instruction(turns, schema_instruction(request.schema, has_tools=bool(tools)))
    return turns


def _with_headings(sections: Sequence[PromptSection], job: str) -> str:
    """Shown tagged sections, a small model writes one more. Headings, and its job at the end, get an answer."""
    blocks = []
    for section in sections:
        heading = section.kind.capitalize() + ("" if section.name == section.kind else f" of {section.name}")
        blocks.append(f"{heading}:\n" + "".join(map(str, section.pieces)))
    if sections[-1].kind != "instructions":
        blocks.append(f"Your turn. {job or 'Do the task.'}")
    return "\n\n".join(blocks)


def without_system_turn(turns: list[Message]) -> list[Message]:
    system, first, *rest = turns
    return [{**first, "content": f"{system['content']}\n\n{first['content']}"}, *rest]


def _text_of(message: Message) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    if any(part["type"] != "text" for part in content):
        raise ModelError("an embedded model reads only text, and this prompt holds an image or a PDF")
    return "\n\n".join(part["text"] for part in content)


def _written(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    with suppress(ValueError):
        arguments = json.loads(arguments)
    return {"name": call["function"]["name"], "arguments": arguments}


def _tool_instruction(tools: Sequence[ToolSpec]) -> str:
    listed = json.dumps([tool_entry(tool) for tool in tools], ensure_ascii=False)
    return (
        f"You have access to these tools:\n<tools>{listed}</tools>\n\n"
        "To call tools, reply in exactly this format:\n"
        f'{CALLS_OPEN}[{{"name": "tool_name", "arguments": {{"argument": "value"}}}}]{CALLS_CLOSE}\n'
        "When a tool has returned what you need, or no tool is needed, answer without a call."
    )
