"""Answers the tool calls of one reply. Every call gets an answer, and each result is stored as soon as it is in."""

import asyncio
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from flowgraph.agents.tools import Tool, ToolError
from flowgraph.common.errors import LimitError, StoreError
from flowgraph.durable.approvals import ask
from flowgraph.durable.places import place_of
from flowgraph.models import ToolCall
from flowgraph.runs.launch import tool_call_key
from flowgraph.runtime.job import Job
from flowgraph.values.digests import digest
from flowgraph.values.text import to_text


@dataclass(slots=True)
class Answer:
    call: ToolCall
    tool: Tool | None
    arguments: Any
    text: str = ""  # what the model is told
    error: str | None = None  # the whole cause, for the user alone

    def refuse(self, told: str, cause: str | None = None) -> None:
        self.text, self.error = f"Error: {told}", cause or told


class ToolCalls:
    def __init__(self, job: Job, tools: Mapping[str, Tool]) -> None:
        self._job = job
        self._tools = tools
        self._made: Counter[bytes] = Counter()
        self.answered: list[Answer] = []

    async def answer(self, calls: Sequence[ToolCall]) -> tuple[list[Answer], bool]:
        """The answers in the order of the calls, and whether one of them ended the agent's turn."""
        answers = [Answer(call, self._tools.get(call.name), _parsed(call.arguments)) for call in calls]
        ending = [answer for answer in answers if answer.tool and answer.tool.ends_turn]
        ordinary = [answer for answer in answers if not (answer.tool and answer.tool.ends_turn)]
        try:
            # One call's pause must not cut the others short, or their effects would go unrecorded.
            settling = [self._settle(answer, self._identity(answer)) for answer in ordinary]
            outcomes = await asyncio.gather(*settling, return_exceptions=True)
        finally:
            self.answered += [answer for answer in ordinary if answer.text]
        if ended := [outcome for outcome in outcomes if outcome is not None]:
            raise next((error for error in ended if isinstance(error, Exception)), ended[0])  # not hidden by a pause
        for answer in ending:
            await self._perform(answer, "")
            if answer.error is None:
                return answers, True
            await self._report(answer)
        return answers, False

    def _identity(self, answer: Answer) -> str:
        # Not the model's id for the call: after an edit to the agent, the same call must not have its effect again.
        key = digest(place_of(self._job), answer.call.name, json.dumps(answer.arguments, sort_keys=True))
        self._made[key] += 1
        return f"{key.hex()}.{self._made[key]}"

    async def _settle(self, answer: Answer, identity: str) -> None:
        job, journal = self._job, self._job.run.journal
        key = digest(identity, answer.tool and answer.tool.definition) if journal else b""
        if journal and (stored := journal.get(key)):
            answer.text, answer.error = stored
            journal.replay_inside(key, job)
        else:
            job.check_not_stopped()
            tool_call_key.set((job, identity))
            refused = await self._perform(answer, identity)
            job.replayed = False
            # A refusal is already stored, as an answer that lapses when what came before it changes.
            if journal and not refused:
                own = (frame for frame in job.frames if frame.run.context.get(tool_call_key) == (job, identity))
                journal.keep_inside(key, job, own)
                error = answer.error and journal.redaction.error(answer.error)
                journal.put(key, job.node.name, "tool", json.dumps([answer.text, error]))
        await self._report(answer)

    async def _perform(self, answer: Answer, identity: str) -> bool:
        """Fill in the answer. Says whether a person refused the call."""
        tool, redaction = answer.tool, self._job.run.redaction
        try:
            if tool is None:
                known = ", ".join(self._tools) or "none"
                raise ToolError(f"There is no tool '{answer.call.name}'. The tools are: {known}.")
            if not isinstance(answer.arguments, dict):
                raise ToolError("The arguments must be one JSON object.")
            arguments = tool.check(answer.arguments)
            if await tool.needs_approval(arguments):
                # An edited tool runs again, so a yes to the old one must not hold for it.
                refusal = ask(self._job, answer.arguments, tool.name, f"{identity} {tool.definition}")
                if refusal is not None:
                    answer.refuse(f"A person refused this call. {refusal.reason}".strip())
                    return True
            answer.text = to_text(await tool.perform(self._job, arguments, identity, answer.call.id)) or "(no output)"
        except ToolError as error:
            # It is sent to the model and stored, and often quotes another library's error.
            answer.refuse(redaction.message(str(error)))
        except (StoreError, LimitError):
            raise
        except (Exception, SystemExit) as error:  # argparse, for one, exits on bad arguments
            redaction.note_raised(self._job.run, error)
            answer.refuse(f"The tool raised {type(error).__name__}.", redaction.describe(error))
        return False

    async def _report(self, answer: Answer) -> None:
        name = answer.tool.name if answer.tool else answer.call.name
        await self._job.report(
            "tool_call", tool=name, arguments=answer.arguments, output=answer.text, error=answer.error
        )


def _parsed(arguments: str) -> Any:
    try:
        return json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        return arguments
