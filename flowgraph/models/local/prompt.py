"""A request as plain turns of text, which every chat template takes, whether it knows of tools or not."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from flowgraph.models.base import Message, ModelError, Request, ToolSpec
from flowgraph.models.http.request_body import schema_instruction, tool_entry, with_instruction

CALLS_OPEN, CALLS_CLOSE = "<tool_call>", "</tool_call>"
_KINDS = "task|conversation|output|item|turn|team|memory|agents|missing|instructions"
_TAG = rf'<(?P<kind>{_KINDS})(?: \w+="(?P<name>.*?)".*)?>\n'
_FIRST_TAG, _NEXT_TAG, _LAST_TAG = map(re.compile, (rf"\A{_TAG}", rf"\n</\w+>\n\n{_TAG}", r"\n</\w+>\Z"))


def plain_turns(request: Request, tools: Sequence[ToolSpec]) -> list[Message]:
    turns: list[Message] = []
    called: dict[str, str] = {}
    for message in request.messages:
        role, text = message["role"], _text_of(message)
        if role == "user":
            text = _with_headings(text, turns[0]["content"] if turns and turns[0]["role"] == "system" else "")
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


def _with_headings(prompt: str, job: str) -> str:
    """Shown tagged sections, a small model writes one more. Headings, and its job at the end, get an answer."""
    if not (_FIRST_TAG.match(prompt) and _LAST_TAG.search(prompt)):
        return prompt

    def heading(tag: re.Match[str]) -> str:
        return f"\n\n{tag['kind'].capitalize()}{' of ' + tag['name'] if tag['name'] else ''}:\n"

    text = _NEXT_TAG.sub(heading, _FIRST_TAG.sub(heading, _LAST_TAG.sub("", prompt))).lstrip()
    return text if prompt.endswith("</instructions>") else f"{text}\n\nYour turn. {job or 'Do the task.'}"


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
