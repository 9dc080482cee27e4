"""The keys, the places and the request ids that 0.1 gave to the work of a run."""

import json
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from flowgraph.agents.agent_step import AgentStep
from flowgraph.agents.conversation import images_of
from flowgraph.agents.model_calls import ModelTurn
from flowgraph.agents.output import ReadOutput
from flowgraph.agents.tool_calls import ToolUse
from flowgraph.agents.tools import FlowTool, FunctionTool
from flowgraph.blocks.plan import LeadTurn
from flowgraph.compiler.graph import Body
from flowgraph.durable.work import Work, current_work
from flowgraph.format_1.definitions import (
    HANDOFF,
    described,
    described_handoff,
    function_definition,
    step_definition,
    tool_definition,
)
from flowgraph.format_1.plans import lead_sections, plan_schema
from flowgraph.format_1.prompts import prompt_of, render, told, transcript_of
from flowgraph.format_1.values import SCALARS, digest, to_text
from flowgraph.format_1.view import ancestry
from flowgraph.integrations.frameworks.base import ForeignAnswer
from flowgraph.models import Message
from flowgraph.runtime.items import Rows
from flowgraph.runtime.scheduler import Frame, Job
from flowgraph.steps.function import FunctionCall
from flowgraph.syntax.names import canonical

T = TypeVar("T")

_REWORK = "Check your answer for mistakes and gaps, then give the whole improved answer."
_LONG_TEXT = 1000
_MOST_DIGESTS_KEPT = 64


def starts_stored_run(frame: Frame) -> bool:
    return not frame.owner or not (frame.outer or frame.run.is_step or not frame.run.options.store)


def agent_of(job: Job) -> AgentStep:
    step = job.node.step
    agent = step.lead if isinstance(step, LeadTurn) else step
    assert isinstance(agent, AgentStep)
    return agent


class Keys:
    """One is shared by a run and all inside it, and remembers what many of their keys have in common."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}
        self._digests: dict[int, tuple[Any, str]] = {}  # the value is kept, so that its id stays

    def _once(self, about: Hashable, make: Callable[[], T]) -> T:
        found: T = self._known[about] if about in self._known else self._known.setdefault(about, make())
        return found

    def _digest_of(self, value: Any) -> str:
        """Every item of a fan-out may read the same large value."""
        if type(value) in SCALARS and not (type(value) is str and len(value) > _LONG_TEXT):
            return digest(value).hex()
        known = self._digests[id(value)] = self._digests.get(id(value)) or (value, digest(value).hex())
        if len(self._digests) > _MOST_DIGESTS_KEPT:
            self._digests.clear()
        return known[1]

    # Places.

    def place(self, job: Job) -> str:
        body = job.node.body
        return f"{self._frame_place(job.frame)}/{self._once(body, lambda: _node_places(body))[job.node.index]}"

    def _frame_place(self, frame: Frame) -> str:
        if (owner := frame.owner) is None or starts_stored_run(frame):
            return ""
        return self._once(frame, lambda: digest(self.place(owner), self._tag(frame, owner)).hex())

    def _tag(self, frame: Frame, owner: Job) -> str:
        if frame.body.item_name and (item := frame.item):
            tags = [self._row_tags(rows)[index] for rows, index in item.rows]
            return " ".join([*map(self._frame_place, item.sources), *tags])
        if frame.outer:
            return str(frame.path[-1]) if owner.node.step.repeats or owner.node.step.takes_turns else frame.body.title
        if frame.run.is_step:
            return frame.tag
        work = frame.run.context.get(current_work)
        call = self.identity(work) if isinstance(work, ToolUse) and work.job is owner else ""
        return f"{digest(call, frame.run.flow, frame.task).hex()}.{frame.tag.rpartition('.')[2]}"

    def _row_tags(self, rows: Rows) -> list[str]:
        def tags() -> Iterator[str]:
            seen: Counter[bytes] = Counter()
            for key in map(digest, rows.values):
                seen[key] += 1
                yield f"{key.hex()}.{seen[key]}"

        return self._once(rows, lambda: list(tags()))

    # Keys of records. There are several only where it is unclear which system prompt 0.1 sent.

    def of(self, work: Work[Any]) -> list[bytes]:
        if isinstance(work, ModelTurn):
            return self._of_turn(work)
        if isinstance(work, ReadOutput):
            return [digest(key.hex(), "output") for key in self.of(work.turn)]
        if isinstance(work, ToolUse):
            return [digest(self.identity(work), work.tool and tool_definition(work.tool))]
        return self.of_step(work)

    def of_step(self, work: Work[Any]) -> list[bytes]:
        """The keys of the job that begins with this work, under which its failure is kept too."""
        job = work.job
        place, step = self.place(job), job.node.step
        if isinstance(work, ModelTurn):
            return [digest(place, key.hex(), None) for key in self._of_turn(work)]
        if isinstance(work, FunctionCall):
            user = work.user
            return [digest(place, self._once(user, lambda: function_definition(user)), self._received(work))]
        if isinstance(work, ForeignAnswer):
            return [digest(place, step_definition(step), prompt_of(work.step, job))]
        if work.kind == "swarm":
            return [digest(place, (step.head, self._once(step, lambda: step_definition(step))), list(ancestry(job)))]
        if work.kind == "memory":
            return [digest(place, "memory", transcript_of(job.frame) if work.effect else to_text(job.input))]
        return []

    def _received(self, call: FunctionCall) -> list[str]:
        given = (*zip([""], call.args, strict=False), *call.kwargs.items())
        return [f"{name}={self._digest_of(value)}" for name, value in given]

    def identity(self, use: ToolUse) -> str:
        key = digest(self.place(use.job), use.call.name, json.dumps(use.arguments, sort_keys=True))
        return f"{key.hex()}.{use.number}"

    def _of_turn(self, turn: ModelTurn[Any]) -> list[bytes]:
        if not hasattr(turn, "request"):  # an MCP server has yet to list its tools, which are a part of the key
            return []
        unknown: list[ModelTurn[Any]] = []
        earlier: ModelTurn[Any] | None = turn
        while earlier and (earlier.job, earlier.number) not in self._known:
            unknown.append(earlier)
            earlier = earlier.before
        keys: list[bytes] = self._known[earlier.job, earlier.number] if earlier else []
        for each in reversed(unknown):
            keys = [digest(key.hex(), _since_last_turn(each)) for key in keys] if each.number else self._opening(each)
            self._known[each.job, each.number] = keys
        return keys

    def _opening(self, turn: ModelTurn[Any]) -> list[bytes]:
        job, request, step, agent = turn.job, turn.request, turn.job.node.step, agent_of(turn.job)
        tools = []
        for spec in request.tools:
            if isinstance(tool := agent.tools.get(spec.name), FunctionTool | FlowTool):
                tools.append((spec.name, *self._described(tool)))
            elif spec.name == HANDOFF and (others := _teammates(job)):
                tools.append((spec.name, *described_handoff(others)))
            else:
                tools.append((spec.name, spec.description, spec.parameters))
        schema = plan_schema(step.team) if isinstance(step, LeadTurn) and step.team else request.schema
        settings = (schema, request.temperature, request.max_tokens, dict(request.options))
        start = digest(self.place(job), turn.calls.model.name, tools, settings).hex()
        text = render(list(lead_sections(step))) if isinstance(step, LeadTurn) else prompt_of(agent, job)
        text = text if text.strip() else "(empty)"
        images = [image.part for image in images_of(job.run)]
        user = {"role": "user", "content": [{"type": "text", "text": text}, *images] if images else text}
        # 0.1 sent doubled braces as they were. Today some must be doubled, and are then sent as they were before.
        systems = dict.fromkeys([agent.system(job), agent.system_prompt])
        return [digest(start, ({"role": "system", "content": s}, user) if s.strip() else (user,)) for s in systems]

    def _described(self, tool: FunctionTool | FlowTool) -> tuple[str, dict[str, Any]]:
        return self._once(tool, lambda: described(tool))

    # What a user's code and a person were given to know work by.

    def context_key(self, work: Work[Any]) -> str:
        if isinstance(work, FunctionCall):
            return digest(work.job.run.id, self.place(work.job), self._received(work)).hex()
        assert isinstance(work, ToolUse)
        identity = self.identity(work)
        return digest(work.job.run.id, identity).hex() if isinstance(work.tool, FunctionTool) else identity

    def request_id(self, job: Job, shown: Any, about: Work[Any] | None) -> str:
        call = ""
        if isinstance(about, ToolUse) and about.tool:
            call = f"{self.identity(about)} {tool_definition(about.tool)}"
        history: list[str] = []
        asker: Job | None = job
        while asker:
            history += [part for _, name, value, _ in ancestry(asker) for part in (name, self._digest_of(value))]
            first = asker.frame
            while first.outer:
                first = first.outer
            asker = None if starts_stored_run(first) else first.owner
        return digest(self.place(job), self._digest_of(shown), call, history).hex()[:12]


def _node_places(body: Body) -> list[str]:
    """A step was known by its name, and a block without a label by its kind and its first step."""
    places, uses = [], Counter[str]()
    for node in body.nodes:
        arm = next((arm for arm in node.step.arms if arm.nodes), None)
        place = name = node.name if node.named else f"{node.name}({_node_places(arm)[0] if arm else ''})"
        while place in uses:
            uses[name] += 1
            place = f"{name}#{uses[name]}"
        uses[place] = 1
        places.append(place)
    return places


def _teammates(job: Job) -> dict[str, str]:
    """For a member of a swarm, the others and their descriptions."""
    swarm = job.node.body.owner
    members = [arm.nodes[0] for arm in swarm.step.arms] if swarm and swarm.step.takes_turns else []
    return {member.name: member.step.description for member in members if member is not job.node}


def _since_last_turn(turn: ModelTurn[Any]) -> tuple[Message, ...]:
    reply, *results = turn.heard()
    if not results:
        return reply, {"role": "user", "content": _REWORK}
    answers = []
    for call, result in zip(reply["tool_calls"], results, strict=True):
        others = call["function"]["name"] == HANDOFF and _teammates(turn.job)
        content = f"Error: {_fault_in_handoff(call['function']['arguments'], others)}" if others else told(result)
        answers.append({"role": "tool", "tool_call_id": call["id"], "content": content})
    return reply, *answers


def _fault_in_handoff(text: str, others: dict[str, str]) -> str:
    """A handoff has no record, and an agent is asked again only if it went wrong."""
    arguments = None
    with suppress(ValueError, RecursionError):
        arguments = json.loads(text or "{}")
    if not isinstance(arguments, dict):
        return "The arguments must be one JSON object."
    if (target := canonical(str(arguments.get("agent_name")))) not in others:
        return f"You cannot hand off to '{target}'. agent_name must be one of: {', '.join(others)}."
    return "Bad arguments: 'message' is required."
