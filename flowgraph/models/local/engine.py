"""Writing one reply with a transformers model, token by token."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from jinja2 import TemplateError
from llguidance import LLTokenizer
from llguidance.hf import from_tokenizer
from tokenizers.decoders import DecodeStream  # type: ignore[import-untyped, unused-ignore]
from transformers import TopPLogitsWarper

from flowgraph.models.base import Message, ModelError, Reply, Request, ToolSpec
from flowgraph.models.http.reply_reader import new_call_id
from flowgraph.models.local.grammar import Constraint, calls_schema
from flowgraph.models.local.prompt import CALLS_OPEN, plain_turns, without_system_turn
from flowgraph.runtime.usage import Usage

_OPTIONS = ("max_tokens", "repetition_penalty", "seed", "tool_choice", "top_p")
_LONGEST_REPLY = 4096
_PROMPT_CHUNK = 512
_TOP_K = 50
_SMALL_MODEL = 1_000_000_000  # parameters
_MOST_CHARACTERS_A_TOKEN = 100


class Engine:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model = model
        self.tokenizer = tokenizer
        config = model.config.get_text_config()
        self.context: int = getattr(config, "max_position_embeddings", None) or tokenizer.model_max_length
        self.is_small: bool = model.num_parameters() < _SMALL_MODEL
        ends = model.generation_config.eos_token_id
        self.ends: list[int] = [
            end for end in (tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])) if end is not None
        ]
        self._checkpoint: Callable[[], None] = lambda: None
        for layers in model.modules():  # a long prompt takes seconds, and a cancelled call should not
            if isinstance(layers, torch.nn.ModuleList):
                for layer in layers:
                    layer.register_forward_pre_hook(lambda *_: self._checkpoint())

    @cached_property
    def vocabulary(self) -> LLTokenizer:
        size = self.model.get_output_embeddings().weight.shape[0]
        return from_tokenizer(self.tokenizer, n_vocab=size, eos_token=self.ends)

    def write(self, request: Request, on_text: Callable[[str], None], checkpoint: Callable[[], None]) -> Reply:
        self._checkpoint = checkpoint
        checkpoint()
        if unknown := request.options.keys() - set(_OPTIONS):
            raise ModelError(f"an embedded model has no option {min(unknown)!r}, only {', '.join(_OPTIONS)}")
        with torch.inference_mode():
            reply = _Writing(self, request, on_text).reply()
            if not _only_repeats_calls(reply, request):
                return reply
            # A small model tends to make its last call again forever. Without the tools, it has to answer.
            answer = _Writing(self, replace(request, tools=()), on_text).reply()
            return replace(answer, usage=replace(reply.usage + answer.usage, calls=1))

    def encode(self, turns: list[Message]) -> list[int]:
        try:
            text = self._render(turns)
        except TemplateError:
            if turns[0]["role"] != "system":
                raise
            text = self._render(without_system_turn(turns))
        size = f"{len(text):,} characters"
        if len(text) < self.context * _MOST_CHARACTERS_A_TOKEN:
            tokens: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
            if len(tokens) < self.context:
                return tokens
            size = f"{len(tokens):,} tokens"
        raise ModelError(f"the prompt is too long: {size}, and the model's context holds {self.context:,} tokens")

    def _render(self, turns: list[Message]) -> str:
        def as_text(content: str) -> str:
            """Text that spells a control token must not end its turn, so a zero-width space goes in."""
            for token in self._control_tokens:
                content = content.replace(token, f"{token[0]}\u200b{token[1:]}")
            return content.encode(errors="replace").decode()

        turns = [{**turn, "content": as_text(turn["content"])} for turn in turns]
        options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
        return str(self.tokenizer.apply_chat_template(turns, **options))

    @cached_property
    def _control_tokens(self) -> list[str]:
        return [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]


@dataclass
class _Sampler:
    temperature: float
    top_p: float
    repetition_penalty: float
    random: torch.Generator

    def pick(self, logits: torch.Tensor, written: Sequence[int]) -> int:
        seen = torch.tensor(sorted(set(written)), dtype=torch.long)
        scores = logits[seen]
        logits[seen] = torch.where(scores > 0, scores / self.repetition_penalty, scores * self.repetition_penalty)
        if self.temperature <= 0:
            return int(logits.argmax())
        best: Any = logits.topk(_TOP_K)
        kept = TopPLogitsWarper(self.top_p)(best.indices[None], best.values[None] / self.temperature)[0]
        return int(best.indices[torch.multinomial(kept.softmax(-1), 1, generator=self.random)])


class _Writing:
    """One reply: text or JSON, and then perhaps tool calls."""

    def __init__(self, engine: Engine, request: Request, on_text: Callable[[str], None]) -> None:
        self.engine = engine
        self.schema = request.schema
        self.on_text = on_text
        self.tools, self.must_call = _tools_on_offer(request)
        self.unread = engine.encode(plain_turns(request, self.tools))
        self.prompt_size = len(self.unread)
        wanted = request.options.get("max_tokens") or request.max_tokens or _LONGEST_REPLY
        self.most_tokens = min(wanted, engine.context - self.prompt_size)
        self.sampler = _sampler_for(request, engine.model.generation_config)
        self.written: list[int] = []
        self.cache: Any = None
        self.logits = torch.empty(0)
        self.text = ""
        self.cut = False

    def reply(self) -> Reply:
        if self.must_call:
            wants_tools = self._open_calls()
        elif self.schema is None:
            wants_tools = self._write_text()
        else:
            wants_tools = self._write_answer()
        message: Message = {"role": "assistant", "content": self.text or None}
        if wants_tools:
            calls = self._write_json(self._constraint(calls_schema(self.tools)), lambda _: None)
            if self.cut:
                raise ModelError(f"the limit of {self.most_tokens} tokens ran out in a tool call")
            message["tool_calls"] = _as_tool_calls(json.loads(calls))
        usage = Usage(calls=1, input_tokens=self.prompt_size, output_tokens=len(self.written), cost=0.0)
        return Reply(message, usage, "length" if self.cut else "tool_calls" if wants_tools else "stop")

    def _write_text(self) -> bool:
        """Free text, up to the tag that opens tool calls if that comes. What may be its start is held back."""
        decode = self._decoder()
        held = ""
        while (token := self._next(None)) is not None:
            held += decode(token)
            if not self.tools:
                self._say(held)
                held = ""
                continue
            before, tag, after = held.partition(CALLS_OPEN[:-1])
            if tag:  # its last character would come joined to the JSON, unchecked
                self._say(before)
                if not after:
                    self._force(CALLS_OPEN[-1])
                return True
            start = held.rfind(CALLS_OPEN[0])
            sure = start if start >= 0 and CALLS_OPEN.startswith(held[start:]) else len(held)
            self._say(held[:sure])
            held = held[sure:]
        self._say(held)
        return False

    def _write_answer(self) -> bool:
        assert self.schema is not None
        constraint = self._constraint(self.schema)
        if self.tools:
            logits = self._scores()
            if logits[self._tokens(CALLS_OPEN)[0]] > logits[constraint.allowed(closing=False)].max():
                return self._open_calls()
        self._write_json(constraint, self._say)
        return False

    def _write_json(self, constraint: Constraint, on_text: Callable[[str], None]) -> str:
        decode = self._decoder()
        pieces = []
        while not constraint.is_complete:
            token = self._next(constraint.allowed(closing=_is_looping(self.written)))
            if token is None:
                break
            constraint.take(token)
            pieces.append(decode(token))
            on_text(pieces[-1])
        return "".join(pieces)

    def _open_calls(self) -> bool:
        self._force(CALLS_OPEN)
        return True

    def _next(self, allowed: torch.Tensor | None) -> int | None:
        if len(self.written) >= self.most_tokens:
            self.cut = True
            return None
        logits = self._scores()
        if allowed is not None:
            logits[~allowed] = -torch.inf
        token = self.sampler.pick(logits, self.written)
        self.written.append(token)
        self.unread.append(token)
        return None if token in self.engine.ends else token

    def _scores(self) -> torch.Tensor:
        model = self.engine.model
        while self.unread:
            chunk, self.unread = self.unread[:_PROMPT_CHUNK], self.unread[_PROMPT_CHUNK:]
            tokens = torch.tensor([chunk], device=model.device)
            output = model(input_ids=tokens, cache=self.cache, use_cache=True, logits_to_keep=1)
            self.cache, self.logits = output.cache, output.logits[0, -1].float().cpu()
        return self.logits

    def _force(self, text: str) -> None:
        tokens = self._tokens(text)
        self.written += tokens
        self.unread += tokens

    def _say(self, text: str) -> None:
        if text:
            self.text += text
            self.on_text(text)

    def _tokens(self, text: str) -> list[int]:
        return list(self.engine.tokenizer.encode(text, add_special_tokens=False))

    def _constraint(self, schema: dict[str, Any]) -> Constraint:
        return Constraint(self.engine.vocabulary, schema, bounded=self.engine.is_small)

    def _decoder(self) -> Callable[[int], str]:
        stream = DecodeStream(skip_special_tokens=True)
        return lambda token: stream.step(self.engine.tokenizer.backend_tokenizer, token) or ""


def _tools_on_offer(request: Request) -> tuple[Sequence[ToolSpec], bool]:
    """The tools that may be called, and whether one must be."""
    match request.options.get("tool_choice", "auto") if request.tools else "none":
        case "none":
            return (), False
        case "auto" | "required" as choice:
            return request.tools, choice == "required"
        case {"function": {"name": name}} if named := [tool for tool in request.tools if tool.name == name]:
            return named, True
        case other:
            raise ModelError(f"tool_choice is auto, none, required or one of the tools, not {other!r}")


def _only_repeats_calls(reply: Reply, request: Request) -> bool:
    if reply.text or not reply.tool_calls or _tools_on_offer(request)[1]:
        return False
    last = next((message for message in reversed(request.messages) if message["role"] != "tool"), {})
    made = [call["function"] for call in last.get("tool_calls") or ()]
    return all(call["function"] in made for call in reply.message["tool_calls"])


def _sampler_for(request: Request, defaults: Any) -> _Sampler:
    options = request.options
    random = torch.Generator()
    if options.get("seed") is None:
        random.seed()
    else:
        random.manual_seed(options["seed"])
    temperature, top_p = (defaults.temperature, defaults.top_p) if defaults.do_sample else (0.3, 0.9)
    return _Sampler(
        (temperature or 1.0) if request.temperature is None else request.temperature,
        options.get("top_p", top_p or 1.0),
        options.get("repetition_penalty", defaults.repetition_penalty or 1.1),
        random,
    )


def _is_looping(tokens: list[int]) -> bool:
    """Whether the last few dozen tokens or more are one stretch over and over."""
    for period in range(1, min(len(tokens) // 3, 100) + 1):
        span = max(2 * period, 48)
        if tokens[-span:] == tokens[-span - period : -period] and len(tokens) >= span + period:
            return True
    return False


def _as_tool_calls(calls: list[dict[str, Any]]) -> list[dict[str, Any]]:
    # A small model often writes one call several times, and its effect must not happen as often.
    distinct = dict.fromkeys((call["name"], json.dumps(call["arguments"], ensure_ascii=False)) for call in calls)
    return [
        {"id": new_call_id(), "type": "function", "function": {"name": name, "arguments": arguments}}
        for name, arguments in distinct
    ]
