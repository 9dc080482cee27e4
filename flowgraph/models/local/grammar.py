"""Holding an embedded model's tokens to a JSON Schema."""

from collections.abc import Sequence
from typing import Any

import torch
from llguidance import LLMatcher, LLTokenizer

from flowgraph.models.base import ModelError, ToolSpec
from flowgraph.models.schemas import Schema, map_schema, moved

_LONGEST_STRING = 1000
_MOST_ITEMS = 20
_MOST_CALLS = 8
_CLOSERS = ('"', "]", "}", ",")
# Fixed separators, since a small model that may write any amount of white space often writes nothing else.
_STYLE: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
    "lenient": True,  # the reply is validated afterwards anyway
}


def calls_schema(tools: Sequence[ToolSpec]) -> Schema:
    calls = [
        {
            "type": "object",
            "properties": {
                "name": {"const": tool.name},
                "arguments": {
                    "type": "object",
                    **({} if tool.parameters.get("properties") else {"additionalProperties": False}),
                    **moved(tool.parameters, f"/items/anyOf/{index}/properties/arguments"),
                },
            },
            "required": ["name", "arguments"],
        }
        for index, tool in enumerate(tools)
    ]
    return {"type": "array", "items": {"anyOf": calls}, "minItems": 1, "maxItems": _MOST_CALLS}


class Constraint:
    def __init__(self, vocabulary: LLTokenizer, schema: Schema, *, bounded: bool) -> None:
        """A `bounded` schema also limits the strings and arrays that the user left open."""
        self._closers = [vocabulary.tokenize_str(closer)[-1] for closer in _CLOSERS]
        for change in ([_bound] if bounded else []) + [_close]:
            grammar = LLMatcher.grammar_from_json_schema(map_schema(schema, change), overrides=_STYLE)
            self._matcher = LLMatcher(vocabulary, grammar, log_level=0)
            if not self._matcher.is_error():
                return
        raise self._failure()

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def allowed(self, *, closing: bool) -> torch.Tensor:
        """The tokens that may come next. If `closing`, only one that ends the present value, where there is one."""
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8) > 0
        if self._matcher.is_error():
            raise self._failure()
        if closing and (closers := [token for token in self._closers if allowed[token]]):
            allowed = torch.zeros_like(allowed)
            allowed[closers[0]] = True
        return allowed

    def take(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            raise self._failure()

    def _failure(self) -> ModelError:
        return ModelError(f"the reply cannot be held to this schema: {self._matcher.get_error().splitlines()[0]}")


def _close(node: Schema) -> Schema:
    """A model that may add fields of its own tends never to stop."""
    fields = node.get("properties")
    if fields and fields.keys() >= set(node.get("required", ())):
        return {"additionalProperties": False, **node}
    return node


def _bound(node: Schema) -> Schema:
    types = node.get("type", ())
    if "string" in types and not node.keys() & {"enum", "const", "format", "pattern"}:
        node.setdefault("maxLength", node.get("minLength", 0) + _LONGEST_STRING)
    if "array" in types:
        node.setdefault("maxItems", node.get("minItems", 0) + _MOST_ITEMS)
    return _close(node)
