"""Builds an outline into a real flow whose steps write all that they do in a ledger.

Every value holds a token that no other value has, and the ledger says who made each token, and from which others. So
the oracle can tell what an output was really built on, without knowing anything of the store.
"""

import asyncio
import json
import linecache
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from flowgraph import Agent, Approval, Context, Flow, step, tool
from flowgraph.testing import ScriptedModel, call_tool, handoff
from properties.edits_outline import Part, number_in, walk

TASK = "v00000000"


def tokens_in(value: Any) -> list[str]:
    return re.findall(r"v[0-9a-f]{8}", str(value))


def _hash(*things: Any) -> int:
    return zlib.crc32(zlib.compress(repr(things).encode()))


@dataclass
class Entry:
    """One call of a function or a tool, or one reply of the model."""

    part: Part  # as it was then
    around: tuple[Part, ...]
    lane: dict[int, Any]  # by the number of each block around it: the item, the round, or which call of a tool
    given: list[str]
    call: int
    time: int
    key: str = ""
    turn: int = 0
    made: list[str] = field(default_factory=list)  # empty unless it finished
    raised: bool = False
    in_doubt: bool = False  # it finished, but the call was killed before anything showed that the store knew

    @property
    def identity(self) -> tuple:
        """Which piece of work it is in the user's eyes, whatever has been edited."""
        return self.part.number, tuple(sorted(self.lane.items()))

    @property
    def has_finished(self) -> bool:
        """A tool that raises has finished too: it may have done half of its work, and the model is told."""
        return bool(self.made or (self.raised and self.part.kind == "tool")) and not self.in_doubt

    @property
    def is_effect(self) -> bool:
        return self.part.kind != "agent" and not self.part.pure


class World:
    def __init__(self) -> None:
        self.ledger: list[Entry] = []
        self.makers: dict[str, Entry] = {}
        self.lanes: dict[str, dict[int, Any]] = {TASK: {}}
        self.call = 0
        self.is_mended = False
        self.is_dead = False  # the process has been killed, so whatever still runs is as if it had not
        self.at_each_moment: Callable[[bool], None] = lambda starting: None
        self._parts: dict[int, tuple[Part, tuple[Part, ...]]] = {}
        self._built: dict[str, Any] = {}  # building takes longer than running, so what is unedited is built once
        self._model = ScriptedModel(self._reply)

    # Building.

    def build(self, outline: list[Part]) -> Flow:
        self._parts = {part.number: (part, around) for part, around in walk(outline)}
        return self._flow(outline)

    def source_of(self, outline: list[Part]) -> str:
        """The flow's text, and that of the flows inside it."""
        inner = (part for part, _ in walk(outline) if part.kind in ("flow", "starter"))
        return "; ".join([self._flow(outline).source, *(f"{p.name} = {self._flow(p.inner).source}" for p in inner)])

    def _flow(self, parts: list[Part]) -> Flow:
        if (described := repr(parts)) not in self._built:
            steps: dict[str, Any] = {}
            self._built[described] = Flow(self._text(parts, steps), steps)
        return self._built[described]

    def _text(self, parts: list[Part], steps: dict[str, Any]) -> str:
        written = [self._written(one, steps) for part in parts for one in (*part.before, part, *part.after)]
        return " -> ".join(written)

    def _written(self, part: Part, steps: dict[str, Any]) -> str:
        if part.kind in ("swarm", "plan"):
            steps |= {member.name: self._step(member) for member in part.inner}
            return f"{part.name}: {part.kind}({', '.join(member.name for member in part.inner)})"
        if part.kind in ("function", "agent", "approval", "starter", "flow"):
            steps[part.own_name] = self._step(part)
            return f"{part.name}: {part.own_name}" if part.label else part.name
        arms = [self._text(arm, steps) for arm in part.arms]
        match part.kind:
            case "each" | "chain":
                skip = ", on_error=skip" * part.option
                lists = [part.before[0].name, part.arms[0][-1].name]
                return " -> ".join(f"each({of}.items{skip}) {{ {arm} }}" for of, arm in zip(lists, arms, strict=False))
            case "route":
                keyed = [f"k{number} => {arm}" for number, arm in enumerate(arms[:-1])]
                return f"route({part.before[0].name}.key) {{ {'; '.join(keyed)}; else => {arms[-1]} }}"
            case "loop":
                return f"loop(until={part.arms[0][-1].name}.done, max=2, on_limit=continue) {{ {arms[0]} }}"
            case "try":
                return f"try {{ {arms[0]} }} else {{ {arms[1]} }}"
        return f"(({arms[0]}), ({arms[1]}))"

    def _step(self, part: Part) -> Any:
        match part.kind:
            case "approval":
                return Approval(part.name, on_reject="continue" if part.option else "stop")
            case "flow":
                return self._flow(part.inner)
            case "agent" if repr(part) in self._built:
                return self._built[repr(part)]
            case "agent":
                tools = [self._step(inner) for inner in part.inner]
                settings = {"system_prompt": f"You are {part.number}, take {part.code}.", "retries": 0}
                sees = "input" if part.option else None
                agent = Agent(name=part.own_name, model=self._model, tools=tools, context=sees, **settings)
                return self._built.setdefault(repr(part), agent)
        # A fan-out may give nothing that tells which lane it is in, so the step after it reads the list as well.
        reads = self._parts[part.serves][0].before[0].name if part.role == "gather" else ""
        scope = {"world": self, "Context": Context, "LIMIT": part.constant, "ITEMS": part.items}
        exec(_compiled(part.own_name, part.number, part.code, part.comment, reads), scope)
        function = step(scope[part.own_name], pure=part.pure, version=part.version or None)
        return tool(function, approval=part.option) if part.kind == "tool" else function

    # What the steps do.

    def _begin(self, number: int, given: list[str], **facts: Any) -> Entry:
        part, around = self._parts[number]
        known = {block: where for token in given for block, where in self.lanes[token].items()}
        lane = {block.number: known[block.number] for block in (*around, part) if block.number in known}
        if part.role == "count":
            lane[part.serves] = lane.get(part.serves, -1) + 1
        entry = Entry(part, around, lane, given, self.call, len(self.ledger), **facts)
        if not self.is_dead:
            self.ledger.append(entry)
        return entry

    async def _work(self, entry: Entry) -> None:
        try:
            self.at_each_moment(True)
        except Exception:
            entry.raised = True
            raise
        for _ in range(_hash(entry.identity) % 4):
            await asyncio.sleep(0)

    def _token(self, entry: Entry, *made_of: Any, lane: dict[int, Any] | None = None) -> str:
        token = f"v{_hash(entry.identity, lane, *made_of):08x}"
        self.lanes[token] = entry.lane | (lane or {})
        if not self.is_dead:
            entry.made.append(token)
            self.makers[token] = entry
        return token

    async def act(self, number: int, code: int, constants: tuple, given: Any, key: str) -> Any:
        entry = self._begin(number, tokens_in(given), key=key)
        part = entry.part
        assert (code, *constants) == (part.code, part.constant, part.items)
        await self._work(entry)
        if part.fragile and not self.is_mended and _hash(entry.identity, code) % 3 == 0:
            entry.raised = True
            raise OSError("The code is wrong for this item.")
        inside = tokens_in((await self._flow(part.inner).arun(given[0])).output) if part.kind == "starter" else []
        # An effect gives a new receipt each time.
        token = self._token(entry, part.revision, entry.given, inside, entry.is_effect and entry.time)
        value: dict[str, Any] = {"token": token}
        if part.role == "list":
            worded = token if part.option else ""  # the items either change with all before them, or never
            value["items"] = [self._token(entry, worded, lane={part.serves: item}) for item in part.items]
        elif part.role == "pass_on":
            value = {"items": [token]}
        elif part.role in ("pick", "judge"):
            value |= {"key": choice_of(token), "done": choice_of(token) == "k0"}
        self.at_each_moment(False)
        return value

    async def _reply(self, request: Any) -> Any:
        """The model never words anything as it did before, neither a reply nor a tool's arguments."""
        results = [message["content"] for message in request.messages if message["role"] == "tool"]
        number = number_in(request.messages[0]["content"])
        entry = self._begin(number, tokens_in([request.prompt, results]), turn=len(results))
        part, team = entry.part, entry.around[-1] if entry.around else None
        entry.turn -= bool(request.schema)
        await self._work(entry)
        calls = [(tool, nth) for tool in part.inner for nth in range(1 + (tool.twice and tool.kind == "tool"))]
        if calls := calls[len(results) :][: 1 if part.twice else None]:
            made = []
            for called, nth in calls:
                token = self._token(entry, entry.time, lane={called.number: nth})
                made.append(call_tool(called.name, **{"request" if called.kind == "agent" else "value": token}))
            return sum(made[1:], made[0])
        token = self._token(entry, entry.time)
        if request.schema:
            worker = team.inner[1].name
            work = {"id": f"job{number_in(worker)}{'ab'[entry.time % 2]}", "agent": worker, "prompt": token}
            return json.dumps({"phases": [{"title": "Work", "steps": [work]}]})
        if team and team.kind == "swarm" and part is team.inner[0]:
            return handoff(team.inner[1].name, token)
        return token


def choice_of(token: str) -> str:
    return f"k{int(token[1:], 16) % 3}"


@cache
def _compiled(name: str, number: int, code: int, comment: int, reads: str) -> Any:
    source = (
        f"async def {name}(value: object, context: Context{f', *, {reads}' if reads else ''}):\n"
        + "    # A remark.\n" * comment
        + f"    return await world.act({number}, {code}, (LIMIT, ITEMS), [value, {reads}], context.key)\n"
    )
    file = f"<{name} {code} {comment} {reads}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    return compile(source, file, "exec")
