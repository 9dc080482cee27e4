"""`swarm(a, b, c)` gives its members turns, each choosing who comes next. docs/patterns.md has its limits."""

import math
from collections.abc import Awaitable, Sequence
from typing import Any

from flowgraph.agents.agent_step import AgentStep
from flowgraph.agents.delegate import Delegate
from flowgraph.agents.prompt import Prompt, Worded
from flowgraph.agents.prompted import Prompted
from flowgraph.blocks.form import Block, Form
from flowgraph.blocks.handoff import Findings, Member
from flowgraph.common.errors import StepError
from flowgraph.compiler.bounds import Bounds
from flowgraph.compiler.graph import Body, Node, Step
from flowgraph.compiler.lower import Lowering, Unknown
from flowgraph.compiler.scope import Scope
from flowgraph.durable.work import Work, keeper_of, once
from flowgraph.runtime.scheduler import Frame, Job
from flowgraph.runtime.slots import Clock
from flowgraph.steps.ancestry import Section, ancestry
from flowgraph.syntax import FlowError, ast, nearest
from flowgraph.values.digests import Digests, digest


class SwarmBlock(Block):
    kind = "swarm"
    exports = False
    takes_turns = True

    def __init__(self, written: ast.Block, lowering: Lowering, node: Node) -> None:
        form = Form(written, lowering, node, "swarm(triage, logs, metrics, max_handoffs=10)")
        members = form.steps("members")
        self._members: dict[str, Body] = {}
        for word, step in members:
            others = {other.text: about.description for other, about in members if other is not word}
            try:
                member = _member(word.text, step, others)
            except FlowError as error:
                form.error(f"As a swarm member, '{word.text}' gets only text. {error.summary}", word.position)
                member = Unknown()
            except ValueError as error:
                form.error(f"The member '{word.text}': {error}", word.position)
                member = Unknown()
            self._members[word.text] = lowering.lone(word.text, member, Body(node, caught=True), word.position)
        self.arms = list(self._members.values())
        entry = form.word("entry_point")
        if entry and entry.text not in self._members:
            form.error(
                f"The entry_point '{entry.text}' is no member.", entry.position, nearest(entry.text, self._members)
            )
        self._entry = entry.text if entry else next(iter(self._members), "")
        self._max_handoffs: int = form.number("max_handoffs", 20, 0)
        self._max_turns: int | None = form.number("max_iterations", None, 1)
        self._timeouts: dict[str, float | None] = {
            name: form.number(name, default, math.ulp(0), whole=False)
            for name, default in (("execution_timeout", 900.0), ("node_timeout", 300.0))
        }
        self._window: int = form.number("repetitive_handoff_detection_window", 0, 0)
        self._min_unique: int = form.number("repetitive_handoff_min_unique_agents", 0, 0)
        self._on_limit = form.choice("on_limit", "fail", "continue", "stop")
        self.head = form.done()

    @property
    def barrier(self) -> bool:
        return True

    @property
    def weight(self) -> float:
        return super().weight * min(len(self.arms), self._max_handoffs + 1)

    def bind(self, scope: Scope) -> None:
        for arm in self.arms:
            scope.enter(arm)

    def bounds(self, node: Node) -> Bounds:
        turn = Bounds.either(arm.bounds for arm in self.arms)
        turns = min(self._max_handoffs + 1, self._max_turns or math.inf)
        return turn.times(1, turns)

    def run(self, job: Job) -> Awaitable[Any]:
        return once(SwarmTurns(job, self))

    async def take_turns(self, job: Job, work: "SwarmTurns") -> Any:
        # A conversation goes on with the member that answered last.
        spoke_last = next(
            (m.get("name") for m in reversed(job.run.options.history or ()) if m["role"] == "assistant"), None
        )
        name = spoke_last if spoke_last in self._members else self._entry
        whole = self._clock(job, "execution_timeout")
        while True:
            clocks = whole | self._clock(job, "node_timeout")
            frame = job.open(self._members[name], job.input, clocks=clocks.values())
            await frame.ended()
            late = next((reason for reason, clock in clocks.items() if clock.expired), None)
            if late and frame.status != "completed":
                return self._at_limit(job, work, late)
            output, turn = await frame.outcome(), frame.jobs[0]
            if not ((findings := turn.find(Findings)) and (handoff := findings.handoff)):
                return output
            if reason := late or self._limit_reached(job.frames):
                return self._at_limit(job, work, reason)
            name = handoff.target
            turn.note("handoff", target=name, message=handoff.message, context=handoff.context)

    def _clock(self, job: Job, name: str) -> dict[str, Clock]:
        seconds = self._timeouts[name]
        return {name: Clock(seconds, lambda: job.frames[-1].stop(cancel=True))} if seconds else {}

    def _limit_reached(self, turns: Sequence[Frame]) -> str | None:
        if len(turns) > self._max_handoffs:
            return "max_handoffs"
        if len(turns) == self._max_turns:
            return "max_iterations"
        if self._window and len(turns) >= self._window:
            agents = len({turn.body for turn in turns[-self._window :]})
            # No member can hand off to itself, so two agents in three or more turns are taking turns.
            if agents < self._min_unique or (agents == 2 and self._window > 2):
                return "repetitive_handoff"
        return None

    def _at_limit(self, job: Job, work: "SwarmTurns", reason: str) -> str:
        if self._on_limit == "fail":
            raise StepError(
                f"The swarm stopped at its limit {reason}, after {len(job.frames)} turns. "
                "To pass on what it found, write swarm(..., on_limit=continue) in the flow."
            )
        if self._on_limit == "stop":
            for run in job.run.outward():
                run.stop_reason = reason
                run.stop(False)
                if not run.is_step:
                    break
        work.timed_out = self._on_limit == "continue" and reason in self._timeouts
        keeper = keeper_of(job.run)  # a run of format 1 goes on with the text that its records were made for
        return (keeper and keeper.old_text(job, self)) or Prompt(_findings(job.frames)).text


class SwarmTurns(Work[Any]):
    """Its turns are stored one by one. It has a record of its own only if a timeout ended it, since that would not
    strike at the same moment again, and later steps build on what had been found by then.
    """

    kind = "swarm"
    is_free = True
    timed_out = False

    def __init__(self, job: Job, block: SwarmBlock) -> None:
        super().__init__(job)
        self._block = block

    def definition(self) -> str:
        return digest(self._block.definition).hex()

    def given(self, digests: Digests) -> str:
        return digest([(section.name, digests.of(section.value)) for section in ancestry(self.job)]).hex()

    def perform(self) -> Awaitable[Any]:
        return self._block.take_turns(self.job, self)

    def encode(self, value: Any) -> str | None:
        return super().encode(value) if self.timed_out else None


def _member(name: str, step: Step, others: dict[str, str]) -> Step:
    if isinstance(step, Unknown):
        return step
    member: Prompted = Member(step, others) if isinstance(step, AgentStep) else Delegate(name, step)
    own_notes = member.notes

    def notes(job: Job) -> list[Section]:
        assert job.frame.owner
        return [*(own_notes(job) if own_notes else ()), *_findings(job.frame.owner.frames[:-1])]

    return member.varied(notes=notes)


def _findings(turns: Sequence[Frame]) -> list[Section]:
    """A member that is a flow has no findings of its own, so those are the outputs of its steps."""
    found = []
    for job in (job for turn in turns for job in (turn.jobs if turn.jobs[0].find(Findings) else turn.walk())):
        if findings := job.find(Findings):
            found.append(Section("turn", job.node.name, Worded(findings.data, findings.__str__)))
        elif job.status == "completed" and job.node.step.takes_slot:
            found.append(Section("turn", job.node.name, job.value))
    return [section for section in found if not _is_blank(section.value)]


def _is_blank(value: Any) -> bool:
    return not any(value.data) if isinstance(value, Worded) else isinstance(value, str) and not value
