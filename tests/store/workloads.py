"""Flows in which every unit of work announces itself, and gives a mark that depends on all that it was given.

A unit is a function step, a model turn or a tool call. Each ends in one record in the store.
"""

import asyncio
import hashlib
import json
import time

from flowgraph import Agent, AgentRearrange, Context, Flow, PhasedFanOutWorkflow, Swarm
from flowgraph.testing import ScriptedModel, call_tool, handoff
from helpers import agents, schema

CONCURRENCY = 3
# A slot may hold two tool calls. `delegate` comes on top, since it holds no slot while it waits for its agent.
MOST_IN_FLIGHT = 2 * CONCURRENCY
PLAN = {
    "phases": [
        {
            "title": "list",
            "steps": [{"id": "all", "agent": "lister", "prompt": "{task}", "output_schema": schema(rows=list)}],
        },
        {"title": "read", "steps": [{"id": "read", "agent": "user", "prompt": "read {item}", "for_each": "all.rows"}]},
        {"title": "check", "steps": [{"id": "check", "agent": "a", "prompt": "check {read}"}]},
    ],
    "return_steps": ["read", "check"],
}


def workloads(announce):
    """A function for each workload, from run options to its output. `announce(mark, given)` is told of each unit."""

    def unit(name, given):
        given = json.dumps(given)
        mark = f"{name}-{hashlib.sha256(given.encode()).hexdigest()[:10]}"
        announce(mark, given)
        return mark

    def seconds(mark):
        return int(mark[-1], 16) / 8000

    async def reply(request):
        mark = unit(request.agent, [request.path, request.messages])
        await asyncio.sleep(seconds(mark))
        is_first, turn = request.messages[-1]["role"] == "user", request.path[-1] if request.path else 0
        match request.agent:
            case "lister":
                return {"rows": [f"{mark}/{number}" for number in range(5)]}
            case "critic":
                return {"approved": turn == 3, "note": mark}
            case "lead" if request.schema:
                return PLAN
            case "user" if is_first:
                return call_tool("look", query=f"{mark}/1") + call_tool("look", query=f"{mark}/2")
            case "boss" if is_first:
                return call_tool("flow", request=mark)
            case "left" | "right" if is_first:
                return call_tool("look", query=mark)
            case "left" | "right" if turn < 4:
                return handoff("left" if request.agent == "right" else "right", mark)
        return mark

    def look(query: str, context: Context) -> str:
        time.sleep(seconds(mark := unit("look", [query, context.key])))
        return mark

    def work(value, context: Context):
        time.sleep(seconds(mark := unit("work", [value, context.key])))
        return mark

    async def shaky(value):
        mark = unit("shaky", value)
        if str(value).endswith(("1", "3")):
            raise ValueError(mark)
        return mark

    def delegate(value):
        return f"{a.run(mark := unit('delegate', value))} {mark}"

    model = ScriptedModel(reply)
    a, b, c, lead = agents("a b c lead", model=model)
    user, left, right = agents("user left right", model=model, tools=[look])
    lister = Agent(name="lister", model=model, output=schema(rows=list))
    critic = Agent(name="critic", model=model, output=schema(approved=bool, note=str))
    inner = Flow("b -> work -> c", [b, c, work])
    boss = Agent(name="boss", model=model, tools=[inner])
    steps = [a, b, c, lead, user, left, right, lister, critic, boss, work, shaky, delegate, inner]

    def flow(text):
        compiled = Flow(text, steps)
        return lambda **options: compiled.run("task", **options).outputs

    swarm, chain = Swarm([left, right]), Flow("a -> work -> user", steps)
    rearrange = AgentRearrange([a, b, user], "a -> b, user", max_loops=2, verbose=False)
    phased = PhasedFanOutWorkflow(lead_agent=lead, agents=[lister, user, a], output_type="dict")
    return {
        "fan-out": flow("lister -> each(lister.rows, on_error=skip) { shaky -> user } -> each(user) { work } -> a"),
        "loop": flow("loop(until=critic.approved, max=6) { user -> work -> critic } -> try { shaky } else { b } -> c"),
        "nested": flow("lister -> each(lister.rows) { flow -> boss -> delegate } -> c"),
        "blocks": flow("a -> swarm(left, right), plan(lead, lister, user, a) -> c"),
        "swarm": lambda **options: swarm.run("task", **options).output,
        "plan": lambda **options: phased.run("task", **options),
        "rearrange": lambda **options: rearrange.run("task", **options),
        "map": lambda **options: [result.outputs for result in chain.map(["p", "q", "r", "s"], **options)],
    }
