"""One run of a user's flow in which every reply, latency, fault and approval is a choice."""

import asyncio
import inspect
import json
import random
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any, Literal, TypeVar

from flowgraph.agents.agent_step import AgentStep
from flowgraph.blocks.example_replies import example_reply
from flowgraph.common.errors import StoreError
from flowgraph.compiler.examples import Choose, Matching, example_of
from flowgraph.flow import Flow
from flowgraph.models import InvalidReply, Request
from flowgraph.result import Result
from flowgraph.runs.result import SetupError
from flowgraph.runtime.executors import Resources, is_async, on_thread
from flowgraph.runtime.options import Options
from flowgraph.runtime.scheduler import current_job
from flowgraph.steps.context import Context
from flowgraph.steps.marks import name_of
from flowgraph.testing import faults
from flowgraph.testing.faults import Fault
from flowgraph.testing.names import check_name, names_in
from flowgraph.testing.scripted import ScriptedModel, ToolCalls, call_tool
from flowgraph.values.copies import Copies
from flowgraph.values.text import brief, to_json

T = TypeVar("T")
FAULTS = (
    faults.http_status(500), faults.http_status(429, retry_after=5), faults.http_status(400), faults.dropped(),
    faults.cut(), faults.broken_json(), faults.empty(), faults.refusal(), faults.hang(600),
)  # fmt: skip
_SECONDS = (0, 1, 2, 10)
_MOST_PAUSES = 50
_MOST_TRIES = 30  # at a reply that passes its validators
_TICK = 1e-5


@dataclass(frozen=True)
class Happening:
    """`value` is a model's reply or fault, a function's or a tool's arguments by name, or a person's answer."""

    kind: Literal["model", "function", "tool", "answer"]
    name: str
    value: Any
    path: tuple[int, ...]
    time: float

    def __str__(self) -> str:
        shown = str(self.value) if isinstance(self.value, Fault | ToolCalls | str) else brief(self.value, 200)
        return f"{self.time:6.0f} s  {self.kind} {self.name}{[*self.path] or ''}: {shown}"


@dataclass(repr=False)
class Scenario:
    """What happened in a run, in order and across its pauses, and the last `Result`."""

    result: Result = field(init=False)
    happenings: list[Happening] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)

    def _named(self, name: str) -> list[Happening]:
        found = [happening for happening in self.happenings if happening.name == name]
        if not found:
            check_name(name, set(names_in(self.result.frame.body)))
        return found

    def calls(self, name: str) -> list[Happening]:
        """Each time that the agent replied, or that the function step or tool was called."""
        return [found for found in self._named(name) if found.kind != "answer"]

    def approved(self, name: str) -> list[Happening]:
        """Each yes to the approval step or tool."""
        return [found for found in self._named(name) if found.kind == "answer" and found.value]

    def __repr__(self) -> str:
        ending = self.result.error or self.result.status
        return "\n".join(["<Scenario", *map(str, self.happenings), f"  {ending}>"])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))  # Hypothesis would otherwise list every field of a dataclass


class Player:
    """Stands in for the models, the people and the passing of time. It is the run's executor too, to see each call."""

    def __init__(
        self, choose: Choose, matching: Matching, replies: Mapping[str, Callable[[], Any]], faults: Sequence[Fault]
    ) -> None:
        self._choose = choose
        self._matching = matching
        self._at_a_loss: ValueError | None = None
        self._replies = replies
        self._faults = faults
        self._model = ScriptedModel(self._reply, latency=lambda _: self._pick(_SECONDS))
        self._scenario = Scenario(requests=self._model.requests)
        self._ticks = count(1)

    def _pick(self, options: Sequence[T]) -> T:
        return options[self._choose(len(options))]

    def _note(self, kind: Any, name: str, value: Any, path: tuple[int, ...]) -> None:
        self._scenario.happenings.append(Happening(kind, name, value, path, asyncio.get_running_loop().time()))

    def _reply(self, request: Request) -> Any:
        reply: Any
        shown: Any
        if self._faults and self._choose(6) == 5:
            shown = reply = self._pick(self._faults)
        elif request.agent in self._replies:
            shown = reply = self._replies[request.agent]()
        else:
            try:
                shown = reply = self._tool_call(request) or self._answer(request)
            except Exception as error:
                advice = f"Give some: runs(..., replies={{'{request.agent}': strategy}})."
                self._at_a_loss = ValueError(f"No reply can be made up for '{request.agent}'. {error} {advice}")
                raise
            if request.schema is not None and isinstance(reply, str):
                shown = json.loads(reply)
        self._note("model", request.agent, shown, request.path)
        return reply

    def _tool_call(self, request: Request) -> ToolCalls | None:
        has_called = request.messages[-1]["role"] == "tool"
        if not (request.tools and self._choose(2 if has_called else 6)):
            return None
        tool = self._pick(request.tools)
        return call_tool(tool.name, to_json(example_of(tool.parameters, tool.name, self._choose, self._matching)))

    def _answer(self, request: Request) -> str:
        """A schema does not show a model's own validators, so a reply that one refuses is made up again."""
        job = current_job.get()
        output = job.node.step.output if job and isinstance(job.node.step, AgentStep) else None
        for attempt in range(_MOST_TRIES):
            choose = random.Random(attempt).randrange if attempt else self._choose
            text = example_reply(request, choose, self._matching)
            try:
                if output:
                    output.read(text)
                return text
            except InvalidReply as error:
                refusal = error
        raise ValueError(f"{refusal}.")

    async def call(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], resources: Resources
    ) -> Any:
        job = current_job.get()
        assert job
        # The clock stands still while a thread works. With an instant of its own to start and to end, a sync function
        # races with nothing, and the same choices give the same run.
        await asyncio.sleep(self._pick(_SECONDS) + next(self._ticks) * _TICK)
        kind, name = ("function", job.node.name) if job.node.step.kind == "function" else ("tool", name_of(function))
        self._note(kind, name, Copies().of(_by_name(function, args, kwargs)), job.frame.path)
        try:
            return await (function(*args, **kwargs) if is_async(function) else on_thread(function, *args, **kwargs))
        finally:
            await asyncio.sleep(_TICK / 10)

    async def play(self, flow: Flow, task: Any, given: dict[str, Any]) -> Scenario:
        await self._run(flow, task, Options.of({**given, "model": self._model, "executor": self}))
        if self._at_a_loss:  # as a failed run, it would let any invariant pass untried
            raise self._at_a_loss
        return self._scenario

    async def _run(self, flow: Flow, task: Any, options: Options) -> None:
        if not options.store:
            try:
                self._scenario.result = await flow.program.run(task, options)
                return
            except SetupError as error:
                if not isinstance(error.cause, StoreError):
                    raise
        with tempfile.TemporaryDirectory() as folder:
            await self._with_answers(flow, task, replace(options, store=Path(folder, "runs.db"), run_id="scenario"))

    async def _with_answers(self, flow: Flow, task: Any, options: Options) -> None:
        answers: dict[str, bool] = {}
        for _ in range(_MOST_PAUSES):
            result = self._scenario.result = await flow.program.run(task, replace(options, answers=answers))
            answers = {}
            for request in result.pending if result.status == "paused" else ():
                if (answer := self._pick((False, True, True, True, None))) is not None:
                    answers[request.id] = answer
                    self._note("answer", request.tool or request.step, answer, request.path)
            if not answers:
                return


def _by_name(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Without a `Context`, whose `deps` must not be printed."""
    named = {"value": args[0]} if args else {}
    with suppress(ValueError):  # a built-in such as `str` has no signature
        named = inspect.signature(function).bind(*args, **kwargs).arguments
    return {name: value for name, value in named.items() if not isinstance(value, Context)}
