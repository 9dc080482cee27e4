"""Answers the tool calls of one reply. Every call gets an answer, and each result is stored as soon as it is in."""

import asyncio
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from flowgraph.agents.tools import Tool, ToolError
from flowgraph.common.errors import LimitError, StepError, StoreError
from flowgraph.compiler.addresses import escaped
from flowgraph.durable.requests import Reject, ask
from flowgraph.durable.work import NotStored, Work, current_work, keeper_of, once
from flowgraph.models import ToolCall
from flowgraph.runs.tracer import Tracer
from flowgraph.runtime.scheduler import Job
from flowgraph.steps.approval import came_before
from flowgraph.steps.signature import note_raised
from flowgraph.values.digests import Digests, digest
from flowgraph.values.shown import shown_text

_Outcome = tuple[str, str | None]  # what the model is told, and for the user alone the whole cause of an error


class ToolUse(Work[_Outcome]):
    """One call of a tool, and its answer. It is known by its arguments, and not by the model's id for it."""

    kind = "tool"

    def __init__(self, job: Job, call: ToolCall, tools: Mapping[str, Tool], made: Counter[str]) -> None:
        """`made` counts the job's earlier calls, so that equal ones are told apart."""
        super().__init__(job)
        self.call = call
        self.tool = tool = tools.get(call.name)
        self._tools = tools
        self.arguments = _parsed(call.arguments)
        self.effect = not (tool and tool.pure)  # one that an edit has taken away may have had an effect
        self.version = tool.version if tool else ""
        known_as = f"/tool:{escaped(call.name)}:{digest(json.dumps(self.arguments, sort_keys=True)).hex()}"
        made[known_as] += 1
        self.number = made[known_as]
        self.suffix = f"{known_as}.{self.number}"
        self.text = ""
        self.error: str | None = None
        self._refusal: Reject | None = None
        self._unshown: StepError | None = None

    @property
    def name(self) -> str:
        return self.tool.name if self.tool else self.call.name

    @property
    def key_place(self) -> str:
        """Without the arguments, which a model that is asked again after an edit may word differently."""
        return self.place.rpartition(":")[0]

    @property
    def data(self) -> Any:
        """Its answer, apart from flowgraph's wording."""
        if self.tool and self.tool.ends_turn:
            return None  # it has no record, and its answer follows from the call
        return self.text if self._refusal is None else [self._refusal.reason]

    def definition(self) -> str:
        return self.tool.definition if self.tool else ""

    def constants(self) -> str:
        return self.tool.constants if self.tool else ""

    def given(self, digests: Digests) -> str:
        return self.suffix.rpartition(":")[2]

    async def perform(self) -> _Outcome:
        job, tool, redaction = self.job, self.tool, self.job.run.redaction
        if not (tool and tool.ends_turn):
            job.check_not_stopped()
            job.replayed = False
        current_work.set(self)
        may_have_effect, self.effect = self.effect, False
        try:
            if tool is None:
                raise ToolError(
                    f"There is no tool '{self.call.name}'. The tools are: {', '.join(self._tools) or 'none'}."
                )
            if not isinstance(self.arguments, dict):
                raise ToolError("The arguments must be one JSON object.")
            arguments = tool.check(self.arguments)
            if await tool.needs_approval(arguments) and (refused := await self._refused()):
                return refused
            self.effect = may_have_effect
            calling, tracer = tool.call(job, arguments, self), job.run.attached.get(Tracer)
            returned = await (
                tracer.around_tool_call(tool.name, self.call.id, arguments, calling) if tracer else calling
            )
        except ToolError as error:
            # It is sent to the model and stored, and often quotes another library's error.
            return _error(redaction.message(str(error)))
        except (StoreError, LimitError):
            raise
        except (Exception, SystemExit) as error:  # argparse, for one, exits on bad arguments
            note_raised(job, error)
            return _error(f"The tool raised {type(error).__name__}.", redaction.describe(error))
        return self.from_function(returned)

    async def _refused(self) -> _Outcome | None:
        self._refusal = await ask(self.job, self.arguments, came_before(self.job), self)
        return None if self._refusal is None else _error(f"A person refused this call. {self._refusal.reason}".strip())

    async def assume(self) -> _Outcome:
        """A refused call has no record but the refusal, which lapses when what came before it changes."""
        keeper = keeper_of(self.job.run)
        if keeper and keeper.has_answer(self) and (refused := await self._refused()):
            return refused
        raise NotStored

    def from_function(self, returned: Any) -> _Outcome:
        try:
            return shown_text(returned, f"The result of the tool '{self.name}'") or "(no output)", None
        except StepError as error:
            if not (self.effect and keeper_of(self.job.run)):
                raise
            self._unshown = error  # raised once the store knows that the tool ran
            return "", None

    def encode(self, value: _Outcome) -> str | None:
        if self._unshown:
            raise self._unshown
        text, error = value
        return json.dumps([text, error and self.job.run.redaction.error(error)]) if self._refusal is None else None

    def decode(self, text: str) -> _Outcome:
        told, error = json.loads(text)
        return told, error

    def replayed(self, value: _Outcome) -> None:
        """Its agent's turns say whether the step was replayed."""

    def report(self) -> None:
        self.job.note("tool_call", tool=self.name, arguments=self.arguments, output=self.text, error=self.error)


def _error(told: str, cause: str | None = None) -> _Outcome:
    return f"Error: {told}", cause or told


class ToolCalls:
    def __init__(self, job: Job, tools: Mapping[str, Tool]) -> None:
        self._job = job
        self._tools = tools
        self._made: Counter[str] = Counter()
        self._serials: Counter[str] = Counter()
        self.answered: list[ToolUse] = []

    async def answer(self, calls: Sequence[ToolCall]) -> tuple[list[ToolUse], bool]:
        """The answers in the order of the calls, and whether one of them ended the agent's turn."""
        uses = list(map(self._use, calls))
        ending = [use for use in uses if use.tool and use.tool.ends_turn]
        ordinary = [use for use in uses if not (use.tool and use.tool.ends_turn)]
        try:
            # One call's pause must not cut the others short, or their effects would go unrecorded.
            outcomes = await asyncio.gather(*map(self._settle, ordinary), return_exceptions=True)
        finally:
            self.answered += [use for use in ordinary if use.text]
        if ended := [outcome for outcome in outcomes if outcome is not None]:
            raise next((error for error in ended if isinstance(error, Exception)), ended[0])  # not hidden by a pause
        for use in ending:
            use.text, use.error = await use.perform()
            if use.error is None:
                return uses, True
            use.report()
        return uses, False

    def _use(self, call: ToolCall) -> ToolUse:
        use = ToolUse(self._job, call, self._tools, self._made)
        use.serial = self._serials[call.name]
        self._serials[call.name] += 1
        return use

    async def _settle(self, use: ToolUse) -> None:
        use.text, use.error = await once(use) or use.from_function(None)  # a result that was lost is kept as None
        use.report()


def _parsed(arguments: str) -> Any:
    try:
        return json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        return arguments
