"""A model that replies as it is told to."""

import asyncio
import inspect
import re
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from flowgraph.blocks.example_replies import example_reply
from flowgraph.models import Message, Model, ModelError, OnToken, Reply, Request
from flowgraph.runtime.usage import Usage
from flowgraph.testing.faults import Fault
from flowgraph.values.text import to_json, to_text


@dataclass(frozen=True)
class ToolCalls:
    """A reply that calls tools. Add two to make both calls in one reply."""

    calls: tuple[tuple[str, str], ...]

    def __add__(self, other: "ToolCalls") -> "ToolCalls":
        return ToolCalls(self.calls + other.calls)

    def __str__(self) -> str:
        return " + ".join(f"{name}({arguments})" for name, arguments in self.calls)


def call_tool(name: str, arguments: str | None = None, /, **named: Any) -> ToolCalls:
    """`arguments` is the raw text, for a model that writes broken JSON."""
    return ToolCalls(((name, to_json(named) if arguments is None else arguments),))


def handoff(agent_name: str, message: str = "Over to you.", context: Any = None) -> ToolCalls:
    shared = {} if context is None else {"context": context}
    return call_tool("handoff_to_agent", agent_name=agent_name, message=message, **shared)


class ScriptedModel(Model):
    """`script` is a dict from an agent's name to its script, or one script for all.

    A script is a reply, a list of replies for successive calls (the last repeats), or a function of the request.
    A reply is text, a JSON value, `call_tool(...)`, `handoff(...)`, a fault or an exception to raise.
    Where the script has none, the reply is made up to fit the agent's output schema.
    """

    def __init__(
        self,
        script: Any = None,
        *,
        latency: float | Mapping[str, float] | Callable[[Request], float] = 0.0,
        cost: float | None = 0.0,
        name: str = "scripted",
    ) -> None:
        self.name = name
        self.requests: list[Request] = []
        self._script = script
        self._latency = latency
        self._cost = cost
        self._asked: Counter[str] = Counter()
        self._lock = threading.Lock()

    @property
    def priced(self) -> bool:
        return self._cost is not None

    def prompts(self, agent: str | None = None) -> list[str]:
        """The first user message of each request, or of one agent's."""
        return [request.prompt for request in self.requests if agent in (None, request.agent)]

    async def complete(self, request: Request, on_token: OnToken | None) -> Reply:
        by_agent = isinstance(self._script, Mapping)
        reply = self._script.get(request.agent) if by_agent else self._script
        if by_agent and request.agent not in self._script:
            self._refuse_a_slip(request)
        with self._lock:
            self.requests.append(request)
            number = self._asked[request.agent * by_agent]
            self._asked[request.agent * by_agent] += 1
        if seconds := self._seconds(request):
            await asyncio.sleep(seconds)
        if isinstance(reply, list):
            reply = reply[min(number, len(reply) - 1)]
        if callable(reply):
            reply = reply(request)
            reply = await reply if inspect.isawaitable(reply) else reply
        if isinstance(reply, BaseException):
            raise reply
        fault = reply if isinstance(reply, Fault) else None
        message = _message(await fault.strike() if fault else reply, request)
        tokens = re.findall(r"\S+\s*|\s+", message["content"] or "")
        if on_token:
            for token in tokens:
                await on_token(token)
        read = sum(len(to_text(sent["content"])) for sent in request.messages) // 4
        usage = Usage(1, read, len(tokens), cost=self._cost)
        return Reply(message | fault.extras, usage, fault.finish_reason) if fault else Reply(message, usage)

    def _refuse_a_slip(self, request: Request) -> None:
        """A script that was meant for this agent must not give way to a made-up reply."""
        keys = set(self._script)
        if keys and keys <= set((request.schema or {}).get("properties", ())) and not keys & set(self._asked):
            raise ModelError(f"a dict is a script for each agent. For one JSON reply, write [{self._script!r}].")
        # Only swapped letters or another case: names such as judge1 and judge2 are near each other too.
        for key in keys:
            if sorted(key.casefold()) == sorted(request.agent.casefold()) and key not in self._asked and key.isalpha():
                raise ModelError(f"the script has '{key}', and the agent is called '{request.agent}'.")

    def _seconds(self, request: Request) -> float:
        latency = self._latency
        if isinstance(latency, Mapping):
            return latency.get(request.agent, 0.0)
        return latency(request) if callable(latency) else latency


def _message(reply: Any, request: Request) -> Message:
    if isinstance(reply, ToolCalls):
        calls = [
            {
                "id": f"call_{len(request.messages)}_{n}",
                "type": "function",
                "function": {"name": name, "arguments": text},
            }
            for n, (name, text) in enumerate(reply.calls)
        ]
        return {"role": "assistant", "content": None, "tool_calls": calls}
    try:
        return {"role": "assistant", "content": example_reply(request) if reply is None else to_text(reply)}
    except ValueError as error:
        raise ModelError(f"the script has no reply for '{request.agent}', and none can be made up. {error}") from error
