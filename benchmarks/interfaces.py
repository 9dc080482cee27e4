"""Times each feature through each interface, at two sizes ten times apart, against a provider of no latency.

python benchmarks/interfaces.py [WORD ...]      # only the rows whose title holds a word
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from pydantic import BaseModel

import provider
from flowgraph import Agent, AgentRearrange, Flow, PhasedFanOutWorkflow, Swarm
from provider import script

ROWS = {}
URL = ""


def row(title, small):
    def register(build):
        ROWS[title] = (build, small)

    return register


def agent(name="a", model="gpt-4o-mini", tools=(), output=None, **behaviour):
    prompt = script(**{"say": "Done."} | behaviour)
    return Agent(name=name, system_prompt=prompt, model=model, base_url=URL, api_key="none", tools=tools, output=output)


async def same(value):
    return value


def fan_out(body, steps, size, **options):
    return partial(Flow(f"each(task) {{ {body} }}", steps).run, [f"row {n}" for n in range(size)], **options)


def each_in_turn(run, times):
    for _ in range(times):
        run("Go.")


def streamed(flow):
    return lambda: list(flow.stream("Go."))


class Review(BaseModel):
    approved: bool
    notes: list[str]


def look(query: str) -> str:
    """Look something up."""
    return query


REVIEW = {"approved": True, "notes": ["fine"] * 5}
row("`run` of one async function, a run", 100)(lambda n: partial(each_in_turn, Flow("same", [same]).run, n))
row("`map` of one async function, a task", 500)(lambda n: partial(Flow("same", [same]).map, range(n)))
row("sync function, an item", 500)(lambda n: fan_out("len", [len], n))
row("a function's copy of its input, a row of five fields", 10_000)(
    lambda n: partial(Flow("same", [same]).run, [dict.fromkeys("abcde", number) for number in range(n)])
)
row("`route`, an item", 500)(lambda n: fan_out("route(item) { x => pass; else => same }", [same], n))
row("`try`, an item", 500)(lambda n: fan_out("try { same } else { pass }", [same], n))
row("`loop`, a round", 500)(lambda n: Flow(f"loop(max={n}) {{ same }}", [same]).run)
row("nested flow, an item", 500)(lambda n: fan_out("inner", {"inner": Flow("same", [same])}, n))
row("streamed function, an item", 500)(lambda n: streamed(Flow(f"each({n}) {{ same }}", [same])))
row("agent, a call", 100)(lambda n: fan_out("a", [agent()], n))
row("agent with a 1 MB context, a call", 10)(
    lambda n: partial(Flow(f"each({n}) {{ a }}", [agent()]).run, "A long text. " * 80_000)
)
row("pydantic output, a call", 100)(lambda n: fan_out("a", [agent(output=Review, say=REVIEW)], n))
row("JSON Schema output, a call", 100)(
    lambda n: fan_out("a", [agent(output=Review.model_json_schema(), say=REVIEW)], n)
)
row("two tool calls and two model calls, an item", 50)(
    lambda n: fan_out("a", [agent(tools=[look], calls=[("look", {"query": "x"}), ("look", {"query": "y"})])], n)
)
row("sync `stream`, a token", 2000)(lambda n: streamed(Flow("a", [agent(say="word " * n)])))
row("stored agent, a call", 100)(lambda n: fan_out("a", [agent()], n, store=True))
row("stored `map` of one agent, a task", 50)(lambda n: partial(Flow("a", [agent()]).map, range(n), store=True))


@row("stored chain, a step", 1000)
def stored(size):
    return partial(Flow(" -> ".join(["same"] * size), [same]).run, 0, store=True)


@row("resuming that chain when finished, a step", 1000)
def resumed(size):
    return partial(Flow(" -> ".join(["same"] * size), [same]).run, 0, store=True, run_id=f"chain-{size}")


@row("through litellm, a call", 20)
def through_litellm(size):
    run = fan_out("a", [agent()], size)

    def timed():
        os.environ["FLOWGRAPH_FAST_PATH"] = "0"
        try:
            run()
        finally:
            del os.environ["FLOWGRAPH_FAST_PATH"]

    return timed


@row("`AgentRearrange` of three agents with `autosave`, a run", 10)
def rearranged(size):
    team = AgentRearrange([agent(name) for name in "abc"], "a -> b, c", verbose=False)
    return partial(each_in_turn, team.run, size)


@row("`Swarm`, a handoff", 10)
def swarmed(size):
    members = [agent(a, calls=[("handoff_to_agent", {"agent_name": b, "message": "Go."})]) for a, b in ("ab", "ba")]
    return partial(Swarm(members, max_handoffs=size), "Go.")


@row("`PhasedFanOutWorkflow`, a worker", 90)
def planned(size):
    steps = [{"id": "work", "agent": "a", "prompt": "{item}", "for_each": "task"}]
    lead = agent("lead", say={"phases": [{"title": "Work", "steps": steps}]})
    return partial(PhasedFanOutWorkflow(lead_agent=lead, agents=[agent()]).run, list(range(size)))


row("`explain`, a node", 500)(lambda n: Flow(" -> ".join("a" * n), [agent()]).explain)
row("`draw` a flow as SVG, a node", 50)(lambda n: partial(Flow(" -> ".join("a" * n), [agent()]).draw, "flow.svg"))
row("`draw` a run as SVG, an item", 300)(lambda n: partial(fan_out("same", [same], n)().draw, "run.svg"))
row("`view` a run, an item", 1000)(lambda n: partial(fan_out("same", [same], n)().view, "run.html"))


def median_seconds(run, repeat=5):
    run()
    times = []
    for _ in range(repeat):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def commands():
    Path("flow.yaml").write_text(f"flow: a -> b\nmodel: m@{URL}\nagents:\n  a: {{}}\n  b: {{}}\n")
    Path("rows.csv").write_text("id,text\n" + "".join(f"{n},row {n}\n" for n in range(1000)))
    print("\n| command | seconds |\n|---|---|")
    for line in (
        *("--version", "check flow.yaml", "explain flow.yaml", "draw flow.yaml -o flow.svg"),
        *("run flow.yaml Go --store one.db", "runs --store one.db", "show last --store one.db"),
        *("view last -o run.html --store one.db", "resume last --store one.db"),
        "run flow.yaml --tasks rows.csv -o out.csv",
    ):
        command = [sys.executable, "-m", "flowgraph", *line.split()]
        seconds = median_seconds(partial(subprocess.run, command, check=True, capture_output=True), 3)
        print(f"| `flowgraph {line.removesuffix(' --store one.db')}` | {seconds:.2f} |", flush=True)


if __name__ == "__main__":
    with provider.running() as URL, tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["FLOWGRAPH_HOME"] = folder
        print("| feature | size | µs each | at ten times the size |\n|---|---|---|---|")
        for title, (build, small) in ROWS.items():
            if any(word in title for word in sys.argv[1:] or [""]):
                each = [median_seconds(build(size)) / size * 1e6 for size in (small, small * 10)]
                print(f"| {title} | {small:,} | {each[0]:,.0f} | {each[1]:,.0f} |", flush=True)
        if not sys.argv[1:] or "commands" in sys.argv:
            commands()
