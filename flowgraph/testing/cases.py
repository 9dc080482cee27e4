"""A made-up flow with made-up steps, whose every output follows from what the step was given.

Each output holds tokens such as `a1@3fa9c2`. A step's own token is a hash of all that it received, so one wrong input
anywhere changes everything after it, and two runs that gave their steps the same things agree exactly.
"""

import asyncio
import hashlib
import inspect
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from itertools import count
from typing import Any, Literal

from flowgraph.agents.agent import Agent
from flowgraph.flow import Flow
from flowgraph.models import ModelError, Request
from flowgraph.steps.approval import Approval
from flowgraph.steps.marks import step, tool
from flowgraph.testing.scripted import ScriptedModel, call_tool, handoff
from flowgraph.values.text import to_json

Form = Literal["text", "record", "list"]
KINDS = ("x", "y", "z")
_TEXTS = {"type": "array", "items": {"type": "string"}}
_FIELDS = {"id": {"type": "string"}, "ok": {"type": "boolean"}, "kind": {"enum": [*KINDS]}, "items": _TEXTS}
_SCHEMAS = {"text": None, "list": _TEXTS, "record": {"type": "object", "properties": _FIELDS, "required": [*_FIELDS]}}
_TOKEN = re.compile(r"\w+@[0-9a-f]+(?:-\d)?")
_SECONDS = (0, 1, 1, 2, 2, 3, 5, 13)


@dataclass(frozen=True, repr=False)
class Spec:
    """What one step is. A `record` has the fields `id`, `ok`, `kind` and `items`."""

    kind: Literal["agent", "function", "approval", "flow"] = "agent"
    gives: Form = "text"
    # An agent sees `all`, its `input`, or `reads` as its `context` or `prompt`. A function takes its `input` or not.
    sees: Literal["all", "input", "context", "prompt"] = "all"
    reads: tuple[str, ...] = ()
    effects: bool = False  # the function, or the agent's tool, is not pure
    has_tool: bool = False
    is_sync: bool = False
    fails: Literal["never", "sometimes", "always"] = "never"
    teammates: tuple[str, ...] = ()  # whom a swarm member may hand off to
    plan: Any = None  # a lead's reply
    source: str = ""  # a nested flow's text

    def __repr__(self) -> str:
        given = (f"{f.name}={getattr(self, f.name)!r}" for f in fields(self) if getattr(self, f.name) != f.default)
        return f"Spec({', '.join(given)})"


@dataclass(slots=True)
class Call:
    """A model call, a function step or a tool call. `began` and `ended` number the moments of all calls in order."""

    name: str
    given: str
    began: int = field(default=0, compare=False)
    ended: int | None = field(default=None, compare=False)


def tokens_in(value: Any) -> list[str]:
    return _TOKEN.findall(value if isinstance(value, str) else to_json(value).replace("\\n", " "))


def gist(value: Any) -> Any:
    """`value` without the wording around the tokens in its texts."""
    if isinstance(value, dict):
        return {key: gist(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [gist(inner) for inner in value]
    return " ".join(tokens_in(value)) or value if isinstance(value, str) else value


@dataclass(frozen=True)
class FlowCase:
    """A flow's text, and a `Spec` for each of its steps. Its `repr` is code that makes it again."""

    source: str
    specs: Mapping[str, Spec]
    seed: int = 0

    @property
    def task(self) -> Any:
        return {"id": "task@0", "kind": KINDS[self.seed % 3], "items": ["task@0-0", "task@0-1"]}

    def _hash(self, *parts: Any) -> bytes:
        return hashlib.blake2s(repr((self.seed, parts)).encode()).digest()

    def token(self, name: str, given: str) -> str:
        return f"{name}@{self._hash(name, given)[:4].hex()}"

    def fails(self, name: str, given: str) -> bool:
        how_often = self.specs[name].fails
        return how_often == "always" or (how_often == "sometimes" and self._hash(name, given)[4] % 3 == 0)

    def output(self, name: str, given: str) -> Any:
        token, form = self.token(name, given), self.specs[name].gives
        if form == "text":
            return token
        size, ok, kind = self._hash(name, given)[5:8]
        items = [f"{token}-{n}" for n in range((2, 1, 2, 3, 0)[size % 5])]
        return items if form == "list" else {"id": token, "ok": ok % 3 > 0, "kind": KINDS[kind % 3], "items": items}

    def next_member(self, name: str, given: str) -> str | None:
        choices = (None, *self.specs[name].teammates)
        return choices[self._hash(name, given)[8] % len(choices)]

    def seconds(self, name: str, given: str, pace: int) -> int:
        """A call's latency. At pace 0 nothing takes time, and each other pace is another order of completion."""
        is_instant = not pace or (name in self.specs and self.specs[name].is_sync)
        return 0 if is_instant else _SECONDS[self._hash(name, given, pace)[0] % len(_SECONDS)]

    def build(self, pace: int = 0) -> "Rig":
        return Rig(self, pace)


class Rig:
    """A case, compiled: run `rig.flow` on `case.task`. `calls` grows with every run, and `pace` may be changed."""

    def __init__(self, case: FlowCase, pace: int) -> None:
        self.case = case
        self.pace = pace
        self.calls: list[Call] = []
        self.model = ScriptedModel(self._reply)
        self._moments = count()
        steps: dict[str, Any] = {}
        self.steps = steps
        for name, spec in case.specs.items():
            match spec.kind:
                case "agent":
                    steps[name] = self._agent(name, spec)
                case "function":
                    steps[name] = self._function(name, spec)
                case "approval":
                    steps[name] = Approval(name)
                case "flow":
                    steps[name] = Flow(spec.source, steps, name=name)
        self.flow = Flow(case.source, steps)

    @contextmanager
    def _recording(self, name: str, given: str) -> Iterator[None]:
        call = Call(name, given, next(self._moments))
        self.calls.append(call)
        yield
        call.ended = next(self._moments)

    async def _call(self, name: str, given: str) -> None:
        with self._recording(name, given):
            if seconds := self.case.seconds(name, given, self.pace):
                await asyncio.sleep(seconds)

    def _agent(self, name: str, spec: Spec) -> Agent:
        async def look_up(about: str) -> str:
            await self._call(f"{name}_tool", about)
            return self.case.token(f"{name}_tool", about)

        sight: dict[str, dict[str, Any]] = {
            "all": {},
            "input": {"context": "input"},
            "context": {"context": spec.reads},
            "prompt": {"prompt": " ".join(["Use", *(f"{{{text}}}" for text in spec.reads)])},
        }
        tools = [tool(look_up, pure=not spec.effects)] if spec.has_tool else []
        output = _SCHEMAS[spec.gives]
        return Agent(name, model=self.model, tools=tools, output=output, max_turns=2, **sight[spec.sees])

    async def _reply(self, request: Request) -> Any:
        case, name = self.case, request.agent
        spec = case.specs[name]
        seen = [token for message in request.messages if message["content"] for token in tokens_in(message["content"])]
        is_planning = spec.plan and request.schema and "phases" in request.schema["properties"]
        given = json.dumps([request.path, seen, *["planning"] * bool(is_planning)])
        await self._call(name, given)
        if spec.has_tool and len(request.messages) == 1:
            return call_tool("look_up", about=case.token(name, given))
        if case.fails(name, given):
            raise ModelError("a made-up failure")
        if spec.teammates and (member := case.next_member(name, given)):
            return handoff(member, case.token(name, given))
        return spec.plan if is_planning else case.output(name, given)

    def _function(self, name: str, spec: Spec) -> Callable[..., Any]:
        def finish(given: str) -> Any:
            if self.case.fails(name, given):
                raise RuntimeError("a made-up failure")
            return self.case.output(name, given)

        def call(*args: Any, **kwargs: Any) -> Any:
            with self._recording(name, given := json.dumps(gist([args, kwargs]), sort_keys=True)):
                pass
            return finish(given)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            await self._call(name, given := json.dumps(gist([args, kwargs]), sort_keys=True))
            return finish(given)

        function: Any = call if spec.is_sync else call_async
        first = [inspect.Parameter("value", inspect.Parameter.POSITIONAL_ONLY)] * (spec.sees == "input")
        named = [inspect.Parameter(text, inspect.Parameter.KEYWORD_ONLY) for text in spec.reads]
        function.__name__, function.__signature__ = name, inspect.Signature([*first, *named])
        marked: Callable[..., Any] = step(function, pure=not spec.effects)
        return marked
