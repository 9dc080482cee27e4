"""A swarm member's turn: the handoff tool that it is given, and what it leaves for the members after it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from flowgraph.agents.agent_step import AgentStep
from flowgraph.agents.conversation import Conversation
from flowgraph.agents.tools import Tool, ToolError, by_wire_name
from flowgraph.compiler.bounds import Bounds
from flowgraph.compiler.graph import Node
from flowgraph.durable.work import Work
from flowgraph.runtime.scheduler import Job
from flowgraph.syntax.names import canonical
from flowgraph.values.text import to_json, to_text


@dataclass(frozen=True, slots=True)
class Handoff:
    source: str
    target: str
    message: str
    context: Any = None


class HandoffTool(Tool):
    name = "handoff_to_agent"
    ends_turn = True

    def __init__(self, others: Mapping[str, str]) -> None:
        self._others = others
        listed = "".join(f"\n- {name}" + (f": {about}" if about else "") for name, about in others.items())
        self.description = (
            f"Pass the task to a teammate, which ends your turn. To finish the task, answer instead.{listed}"
        )
        self.parameters = {
            "type": "object",
            "properties": {
                "agent_name": {"type": "string", "enum": list(others)},
                "message": {"type": "string", "description": "What they should do."},
                "context": {"type": "object", "description": "Facts to share."},
            },
            "required": ["agent_name", "message"],
        }

    @property
    def described(self) -> Any:
        return [self.name, dict(self._others)]

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        target = canonical(str(arguments.get("agent_name")))
        if target not in self._others:
            raise ToolError(f"You cannot hand off to '{target}'. agent_name must be one of: {', '.join(self._others)}.")
        if arguments.get("message") is None:
            raise ToolError("Bad arguments: 'message' is required.")
        return {"target": target, "message": to_text(arguments["message"]), "context": arguments.get("context")}

    async def call(self, job: Job, arguments: dict[str, Any], use: Work[Any]) -> str:
        findings = job.find(Findings)
        assert findings
        findings.handoff = Handoff(job.node.name, **arguments)
        return "Handed off."


class Findings:
    """Filled as the turn goes, so that a turn that is cut short keeps what it had."""

    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self.handoff: Handoff | None = None

    @property
    def data(self) -> list[Any]:
        """What the turn found, without the words that join it."""
        calls = [[a.call.name, a.arguments, a.data] for a in self._conversation.tool_calls.answered]
        handoff = self.handoff and [self.handoff.target, self.handoff.message, self.handoff.context]
        return [calls, [*self._conversation.said], handoff]

    def __str__(self) -> str:
        answers = self._conversation.tool_calls.answered
        lines = [f"{a.call.name}({to_text(a.arguments)}) gave: {a.text}" for a in answers] + self._conversation.said
        if handoff := self.handoff:
            lines.append(f"Handed off to {handoff.target}: {handoff.message}")
            lines += [f"Context: {to_json(handoff.context)}"] if handoff.context else []
        return "\n".join(lines)


class Member(AgentStep):
    def __init__(self, step: AgentStep, others: Mapping[str, str]) -> None:
        vars(self).update(vars(step))
        self._handoff = [HandoffTool(others)] if others else []
        by_wire_name([*self.tools.values(), *self._handoff])  # a clash is found now, and not on its turn

    def bounds(self, node: Node) -> Bounds:
        # A handoff ends the rework early, and a handoff to no one costs a further call.
        return Bounds.between(1, max(super().bounds(node).max_calls, self.agent.max_loops * self.agent.max_turns))

    async def run(self, job: Job) -> Any:
        conversation = self.converse(job, self.prompt(job), self._handoff)
        job.attach(Findings(conversation))
        return await conversation.answer()
