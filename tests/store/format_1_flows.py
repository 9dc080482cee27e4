"""The flows whose runs are in format_1_runs.db. They work with flowgraph 0.1.0 and with every later version.

The store's keys cover the source of the steps and tools here, so never change that, nor any prompt.
"""

import datetime as dt
import os
import signal
import sys
import uuid
from dataclasses import dataclass, field
from functools import partial

from pydantic import BaseModel, Field

from flowgraph import Agent, AgentRearrange, Approval, Context, Flow, MCPServer, ModelError, PhasedFanOutWorkflow, tool
from flowgraph.testing import ScriptedModel, call_tool, faults, handoff

PICTURE = "https://example.com/shelf.png"
SERVER = "from mcp.server.mcpserver import MCPServer as S; s = S('s'); s.add_tool(lambda: 'rung', name='ring'); s.run()"


@dataclass
class World:
    """Notes each call and each effect. The process is killed at the one called `kill_at`, and `fail_at` raises."""

    edit: str = ""
    kill_at: str = ""
    fail_at: str = ""
    done: list = field(default_factory=list)
    keys: dict = field(default_factory=dict)

    def do(self, what, context=None):
        if what == self.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        if what == self.fail_at:
            raise ModelError(f"{what} went wrong")
        self.done.append(what)
        self.keys |= {what: context.key} if context else {}

    def agents(self, script):
        """Gives a maker of agents. `script` has their replies by name, each turn's in a list."""

        def reply(request):
            turn = sum(message["role"] == "assistant" for message in request.messages)
            self.do(f"{request.agent}{list(request.path) or ''} turn {turn}")
            replies = script.get(request.agent, [])
            replies = replies(request) if callable(replies) else replies
            return replies[turn] if turn < len(replies) else f"{request.agent} is done"

        return partial(Agent, model=ScriptedModel(reply))


class Ticket(BaseModel):
    kind: str
    id: str = Field(default_factory=lambda: uuid.uuid4().hex)


@dataclass
class Receipt:
    row: str
    day: dt.date
    marks: set[str]


def _pay(world):
    if world.edit == "comment":

        def pay(row, context: Context) -> Receipt:
            # Each row is paid once.
            world.do(f"pay {row}", context)
            return Receipt(str(row), dt.date(2026, 3, 1), {"paid", "filed"})

        return pay

    def pay(row, context: Context) -> Receipt:
        world.do(f"pay {row}", context)
        return Receipt(str(row), dt.date(2026, 3, 1), {"paid", "filed"})

    return pay


def _mail(world):
    def mail(value, context: Context):
        world.do("mail", context)
        return "mailed"

    return mail


def payroll(world):
    text = "each(task) { try { pay } else { pass } }" if world.edit == "try" else "each(task) { pay }"
    return Flow(f"{text} -> mail", [_pay(world), _mail(world)]), ["ann", "bob", "cy", "di"], {}


def once(world):
    agent = world.agents({"writer": ["a new draft" if world.edit == "prompt" else "a draft"]})
    writer = agent("writer", prompt="Write it better: {task}" if world.edit == "prompt" else "Write: {task}")
    steps = {
        "writer": writer,
        "pay": _pay(world),
        "charge": _pay(world),
        "mail": _mail(world),
        "sign": Approval("sign"),
    }
    return Flow(f"writer -> {'charge' if world.edit == 'name' else 'pay'} -> sign -> mail", steps), "a bill", {}


def desk(world):
    """Tools, their approvals, typed outputs, rework, a history, a picture and an agent as a tool."""
    if world.edit == "comment":

        @tool(approval=True)
        def refund(amount: int, context: Context) -> str:
            """Pay it back."""
            world.do(f"refund {amount}", context)  # in euros
            return f"refunded {amount}"
    else:

        @tool(approval=True)
        def refund(amount: int, context: Context) -> str:
            """Pay it back."""
            world.do(f"refund {amount}", context)
            return f"refunded {amount}"

    def look(order: int, deep: bool = False) -> dict:
        """Find an order.

        Args:
            order: Its number.

        It may take a while.
        """
        world.do(f"look {order}")
        return {"order": order}

    first = call_tool("look", order=1) + call_tool("look", order=1) + call_tool("lose") + call_tool("refund", amount=5)
    clerk = [first, call_tool("refund", amount=900), call_tool("porter", request="Fetch it."), call_tool("look", "{")]
    agent = world.agents({"sorter": [{"kind": "refund"}], "clerk": clerk, "porter": [call_tool("look", order=2)]})
    agents = [
        agent("sorter", output=Ticket, system_prompt="Keep {{task.topic}} as it is.", temperature=0.5),
        agent(
            "clerk",
            tools=[refund, look, agent("porter", tools=[look])],
            system_prompt="Kind." * bool(world.edit == "prompt"),
        ),
        agent("editor", max_loops=2, prompt="{{clerk}} is {clerk}, {sorter.id} and not {task.people[0]} or {3}"),
        agent("filer", context=["task.topic", "sorter"]),
    ]
    text = "sorter -> route(sorter.kind) { refund, credit => clerk; else => pass } -> editor, filer -> mail"
    history = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Yes?"}]
    task = {"topic": "Bolts. " * 90, "people": ["Zoë"]}
    return Flow(text, [*agents, _mail(world)]), task, {"history": history, "images": [PICTURE]}


def lists(world):
    """0.1.0 left out of each item's prompt the lists that it guessed the items came from."""

    def load(task):
        world.do("load")
        return {"rows": task["rows"], "rules": ["be brief", "be fair"], "title": "Rows"}

    def keep(loaded):
        world.do("keep")
        return [row for row in loaded["rows"] if row["n"]]

    def split(row):
        world.do(f"split {row['n']}")
        if row["n"] == 2:
            raise LookupError("no parts")
        return [f"{row['n']}a", f"{row['n']}a"]

    agent = world.agents({})
    text = """
        load -> keep -> each(keep, on_error=skip) { judge -> parts: pick -> split }
        -> each(split, flatten=true, as=part) { check } -> loop(max=2) { each(2) { vote } -> chair } -> mail
    """

    def pick(*, item):
        return item

    steps = [load, keep, split, pick, _mail(world), *map(agent, ("judge", "check", "vote", "chair"))]
    return Flow(text, steps), {"rows": [{"n": 0}, {"n": 1}, {"n": 2}]}, {}


def raw(world):
    """Bytes reached a model as base64, and have no form today."""

    def scan(task) -> bytes:
        world.do("scan")
        return b"plain bytes"

    agent = world.agents({})
    return Flow("scan -> reader -> mail", [scan, agent("reader"), _mail(world)]), "a page", {}


def swarms(world):
    """Handoffs that go wrong, a member that is a function, and swarms that end at a limit and at a timeout."""

    def archive(text):
        world.do("archive")
        return "archived"

    def look(order: int) -> str:
        world.do(f"look {order}")
        return "found"

    script = {
        "triage": [handoff("nobody") + call_tool("look", order=1), handoff("archive", "File it.", {"order": 1})],
        "ping": [handoff("pong")],
        "pong": [handoff("ping")],
        "quick": [handoff("slow")],
        "slow": [faults.hang(600)],
    }
    agent = world.agents(script)
    team = [
        agent("triage", tools=[look]),
        *(agent(n, description=f"Is {n}.") for n in ("ping", "pong", "quick", "slow")),
    ]
    text = """
        swarm(triage, archive) -> swarm(ping, pong, max_handoffs=1, on_limit=continue) -> note
        -> swarm(quick, slow, node_timeout=0.5, on_limit=continue) -> mail
    """

    def note(found):
        world.do("note")
        return len(found)

    return Flow(text, [*team, archive, note, _mail(world)]), "an outage", {}


def planned(world):
    def stamp(text):
        world.do(f"stamp {text}")
        if text.endswith("b"):
            raise LookupError("no ink")
        return text.upper()

    listing = {"id": "names", "agent": "lister", "prompt": "List {task}", "output_schema": {"type": "array"}}
    stamping = {"id": "stamps", "agent": "stamp", "prompt": "Stamp {item}", "for_each": "names"}
    plan = {
        "inline_agents": [{"name": "lister", "system_prompt": "Mind {task.topic}."}],
        "phases": [{"title": "List", "steps": [listing]}, {"title": "Stamp", "steps": [stamping]}],
    }
    agent = world.agents({"lead": lambda request: [plan] if request.schema else [], "lister": [["a", "b"]]})
    pattern = PhasedFanOutWorkflow(lead_agent=agent("lead"), agents=[stamp])
    text = "scout -> plan(lead, stamp, size_guideline=small) -> pattern -> mail"
    steps = {"scout": agent("scout"), "lead": agent("lead"), "stamp": stamp, "pattern": pattern, "mail": _mail(world)}
    return Flow(text, steps), "some names", {}


def team(world):
    class Memory:
        def query(self, text):
            world.do("recall")
            return ["It rained."]

        def add(self, text):
            world.do("remember")

    agent = world.agents({})
    agents = [agent("a"), agent("b", prompt="Go on from {a}"), agent("c", context="input")]
    inner = AgentRearrange(agents, "a -> b, c", max_loops=2, team_awareness=True, memory_system=Memory())
    looped = AgentRearrange([agent("d")], "loop(max=1) { d }", team_awareness=True, max_loops=2)
    return (
        Flow("inner -> looped -> mail", {"inner": inner, "looped": looped, "mail": _mail(world)}),
        {"city": "Ulm"},
        {},
    )


def nested(world):
    """A function that runs a flow of its own for each row, in which a failure is caught."""

    def shaky(row):
        world.do(f"shaky {row}")
        raise LookupError("no luck")

    agent = world.agents({})
    inner = Flow("try { shaky } else { pass } -> pay -> teller", [shaky, _pay(world), agent("teller")])

    def settle(rows):
        return [inner.run(row).output for row in rows]

    return Flow("settle -> mail", [settle, _mail(world)]), ["ann", "bob"], {}


def twice(world):
    """One step is in the flow, and also in a flow that a function before it runs."""
    pay = _pay(world)
    inner = Flow("pay", [pay])

    def advance(rows):
        return [inner.run(row).output.row for row in rows]

    return Flow("advance -> pay", [advance, pay]), ["ann", "bob"], {}


def served(world):
    server = MCPServer([sys.executable, "-c", SERVER])
    agent = world.agents({"ringer": [call_tool("ring")], "dud": [faults.http_status(400)]})
    agents = [agent("ringer", tools=[server]), agent("dud", tools=[server]), agent("spare")]
    return Flow("ringer -> try { dud } else { spare } -> mail", [*agents, _mail(world)]), "a bell", {}


def foreign(world):
    from langchain_core.runnables import RunnableLambda

    def shout(text):
        world.do("shout")
        return {"length": len(text)}

    agent = world.agents({})
    steps = {"scout": agent("scout"), "shout": RunnableLambda(shout), "mail": _mail(world)}
    return Flow("scout -> shout -> mail", steps), "a word", {}
