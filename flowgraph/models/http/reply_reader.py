"""The one reply reader. A whole completion is read as a stream of one chunk."""

import json
import os
from typing import Any

from flowgraph.models.base import Message, ModelError, Reply
from flowgraph.models.failures import BROKEN_OFF, body_error
from flowgraph.models.prices import Prices
from flowgraph.runtime.usage import Usage

Chunk = dict[str, Any]

_TEXT_FIELDS = ("refusal", "reasoning_content")
_SIGNED_FIELDS = ("provider_specific_fields", "extra_content", "reasoning_items", "reasoning_details")


def new_call_id() -> str:
    return f"call_{os.urandom(12).hex()}"


class ReplyReader:
    def __init__(self, prices: Prices) -> None:
        self.finish_reason: str | None = None
        self._prices = prices
        self._text: list[str] = []
        self._fields: Message = {}
        self._thinking: list[dict[str, Any]] = []
        self._calls: list[dict[str, Any]] = []
        self._call_at: dict[Any, dict[str, Any]] = {}
        self._usage = Usage(calls=1, cost=None)

    @property
    def has_begun(self) -> bool:
        return bool(self._text or self._calls or self._fields or self._thinking or self._usage.total_tokens)

    def read(self, chunk: Chunk) -> str | None:
        """Take in a chunk, and return the text that it adds."""
        try:
            if chunk.get("error"):
                raise body_error(chunk["error"])
            if usage := chunk.get("usage"):
                self._read_usage(usage, chunk.get("service_tier"))
            if not (choices := chunk.get("choices")):
                return None
            choice = choices[0]
            delta = choice.get("delta")
            if delta is None:
                delta = choice.get("message") or {}
                if delta:
                    self.finish_reason = "stop"
            if reason := choice.get("finish_reason"):
                # litellm reports a reason that it does not know as "stop", and keeps the provider's word aside.
                native = str((choice.get("provider_specific_fields") or {}).get("native_finish_reason")).lower()
                self.finish_reason = native if native in BROKEN_OFF else str(reason)
            text = delta.get("content")
            if len(delta) > 1 or text is None:
                self._read_other_fields(delta)
            if not text:
                return None
            if not isinstance(text, str):
                text = "".join(part["text"] for part in text if part["type"] == "text")
        except (AttributeError, KeyError, TypeError, ValueError):
            raise ModelError(f"the answer is not in OpenAI's chat format: {chunk!r}", retryable=True) from None
        self._text.append(text)
        return text

    def reply(self, cut_by: str = "") -> Reply:
        message: Message = {"role": "assistant", "content": "".join(self._text) or None, **self._fields}
        if self._thinking:
            message["thinking_blocks"] = self._thinking
        ids = set()
        for call in self._calls:
            if not call["id"] or call["id"] in ids:  # each answer must find its call
                call["id"] = new_call_id()
            ids.add(call["id"])
            call["function"]["arguments"] = call["function"]["arguments"] or "{}"
            message["tool_calls"] = self._calls
        return Reply(message, self._usage, self.finish_reason, cut_by)

    def _read_other_fields(self, delta: dict[str, Any]) -> None:
        for name in _TEXT_FIELDS:
            if text := delta.get(name):
                self._fields[name] = self._fields.get(name, "") + text
        _keep_signed(delta, self._fields)
        for block in delta.get("thinking_blocks") or ():
            self._read_thinking(block)
        for call in delta.get("tool_calls") or ():
            self._read_call(call)

    def _read_thinking(self, block: dict[str, Any]) -> None:
        """A thinking block comes in pieces, and its signature ends it."""
        last = self._thinking[-1] if self._thinking else {}
        if block.get("type") == last.get("type") == "thinking" and not last.get("signature"):
            so_far, piece = last.get("thinking") or "", block.get("thinking") or ""
            repeats = block.get("signature") and piece == so_far  # litellm sends the whole text with the signature
            last.update(block, thinking=so_far if repeats else so_far + piece)
        else:
            self._thinking.append(dict(block))

    def _read_call(self, piece: dict[str, Any]) -> None:
        function = piece.get("function") or {}
        call = self._call_at.get(piece.get("index"))
        # Some servers number every call 0, or none at all. Then a name starts a new one.
        if call is None or (function.get("name") and call["function"]["name"] and _starts_anew(piece, call)):
            call = {"id": "", "type": "function", "function": {"name": "", "arguments": ""}}
            self._calls.append(call)
            self._call_at[piece.get("index")] = call
        call["id"] = call["id"] or str(piece.get("id") or "")
        call["function"]["name"] = call["function"]["name"] or str(function.get("name") or "")
        if (arguments := function.get("arguments")) is not None:
            call["function"]["arguments"] += arguments if isinstance(arguments, str) else json.dumps(arguments)
        _keep_signed(piece, call)

    def _read_usage(self, usage: dict[str, Any], service_tier: str | None) -> None:
        prompt, output = int(usage.get("prompt_tokens") or 0), int(usage.get("completion_tokens") or 0)
        if not prompt and not output:  # litellm fills in zeros for a server that sent none
            return
        details = usage.get("prompt_tokens_details") or {}
        cached = int(details.get("cached_tokens") or 0)
        written = int(usage.get("cache_creation_input_tokens") or details.get("cache_write_tokens") or 0)
        reasoning = int((usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0)
        cost = self._prices.cost(
            prompt=prompt,
            cache_read=cached,
            cache_written=written,
            output=output,
            reasoning=reasoning,
            service_tier=service_tier,
        )
        self._usage = Usage(1, prompt, output, cached, reasoning, cost if prompt else None)


def _starts_anew(piece: dict[str, Any], call: dict[str, Any]) -> bool:
    if piece.get("index") is None:
        return True
    if piece.get("id"):
        return bool(piece["id"] != call["id"])
    return bool(not call["id"] and call["function"]["arguments"].endswith("}"))


def _keep_signed(source: dict[str, Any], target: dict[str, Any]) -> None:
    for name in _SIGNED_FIELDS:
        value = source.get(name)
        if isinstance(value, dict):
            # litellm repeats here, piece by piece, what it also reports in the message itself.
            value = {key: part for key, part in value.items() if part and key not in ("thinking_blocks", *_TEXT_FIELDS)}
            if value:
                target[name] = target.get(name, {}) | value
            if refusal := source[name].get("refusal"):
                target.setdefault("refusal", refusal)
        elif value:
            target[name] = [*target.get(name, ()), *value]
