"""What every contestant is given, what it must give back, and how it is timed.

A contestant is a file with a function for each workload that it enters. The function builds what can be built
ahead of the input, and returns the call to time, sync or async. This module runs in every contestant's
environment, so it needs the standard library alone.
"""

import asyncio
import gc
import inspect
import json
import math
import os
import random
import sqlite3
import statistics
import sys
import time
import tracemalloc
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from provider import script, take_counts

MODEL = "gpt-4o-mini"
API_KEY = "simulated"
TASK = "Find out why checkout has been slow since this morning's release."
CONCURRENCY = 16
CHAIN_LENGTH = 1000
RESULT_MARK = "benchmark result: "  # sets the result apart from whatever a framework prints

ITEMS = [f"item-{number}" for number in range(200)]
ECHO_PROMPT = "Repeat the item. " + script(echo=r"item-\d+")

STREAMS = 20
TOKENS = [f" word{number}" for number in range(200)]
STREAM_PROMPT = "Write a report. " + script(say="".join(TOKENS))

FIRST_ANSWER = "The cache is cold."
FIRST_PROMPT = "Answer in a sentence. " + script(say=FIRST_ANSWER)


def base_url() -> str:
    return os.environ["OPENAI_BASE_URL"]


SLOW, QUICK, LANE_DEPTH = 0.6, 0.05, 4
LANES_LIMIT = SLOW + (LANE_DEPTH - 1) * QUICK


def _lane(lane: int) -> dict[str, str]:
    notes = [f"note-{lane}-{depth}" for depth in range(LANE_DEPTH)]
    return {
        f"lane{lane}_{depth}": "Carry the work on. "
        + script(latency=SLOW if depth == lane else QUICK, needs=notes[:depth][-1:], say=notes[depth])
        for depth in range(LANE_DEPTH)
    }


LANES = [_lane(lane) for lane in range(LANE_DEPTH)]  # each maps its agents' names to their system prompts
LANE_OUTPUTS = [f"note-{lane}-{LANE_DEPTH - 1}" for lane in range(LANE_DEPTH)]

SWARM_LATENCY = 0.2
_TURNS = [
    ("triage", "Decides where to look first.", "Only checkout is slow, and it began with the release at nine."),
    ("logs", "Reads the service logs.", "The checkout service logs timeouts on its calls to the orders database."),
    ("metrics", "Reads the dashboards.", "The orders database has been at full CPU since the release went out."),
    ("database", "Examines queries and indexes.", "A new query scans the orders table, for want of an index."),
    ("writer", "Writes the conclusion.", "The release added a query with no index; add one on orders.customer_id."),
]
SWARM_LIMIT = SWARM_LATENCY * len(_TURNS)
SWARM_ANSWER = _TURNS[-1][2]


def _member(turn: int) -> tuple[str, str, str]:
    name, description, finding = _TURNS[turn]
    behaviour = {"latency": SWARM_LATENCY, "needs": [_TURNS[turn - 1][2] if turn else TASK], "say": finding}
    if turn + 1 < len(_TURNS):
        handoff = {"agent_name": _TURNS[turn + 1][0], "message": finding}
        behaviour |= {"calls": [("handoff_to_agent", handoff)], "say": "Handed over."}
    return name, description, f"You are the {name} agent of an incident team. {script(**behaviour)}"


MEMBERS = [_member(turn) for turn in range(len(_TURNS))]  # name, description, system prompt

PLAN_SEEDS = range(10)
PLAN_ITEMS = 8
PLAN_ANSWER = "Every file is mended."
_SINGLE_CALL = 0.1  # the latency of the lead's two calls, and of the one that lists the items
_FAN_OUTS = [("find", "list", "file", "bug"), ("verify", "find", "bug", "proof"), ("mend", "verify", "proof", "patch")]


def _plan_latencies(seed: int) -> list[list[float]]:
    """For each item, its latency in each fan-out: log-normal, with a median of 0.2 s."""
    draw = random.Random(seed).lognormvariate
    return [[round(draw(math.log(0.2), 0.8), 3) for _ in _FAN_OUTS] for _ in range(PLAN_ITEMS)]


def plan_limit(seed: int) -> float:
    return 3 * _SINGLE_CALL + max(map(sum, _plan_latencies(seed)))


def plan_prompts(seed: int) -> tuple[str, dict[str, str]]:
    """The lead's system prompt, and each worker's by name."""

    def named(kind: str) -> list[str]:
        return [f"{kind}-{item}" for item in range(PLAN_ITEMS)]

    schema = {
        "type": "object",
        "properties": {"results": {"type": "array", "items": {"type": "string"}}},
        "required": ["results"],
    }
    workers = {"list": script(latency=_SINGLE_CALL, say={"results": named("file")})}
    steps = [{"id": "list", "prompt": "List the files for: {task}"}]
    by_fan_out = zip(*_plan_latencies(seed), strict=True)
    for (name, source, takes, gives), latencies in zip(_FAN_OUTS, by_fan_out, strict=True):
        items = zip(named(takes), named(gives), latencies, strict=True)
        cases = {item: {"latency": latency, "say": {"results": [result]}} for item, result, latency in items}
        workers[name] = script(cases=cases)
        steps.append({"id": name, "prompt": f"Please {name}: {{item}}", "for_each": f"{source}.results"})
    plan = {
        "name": "repair",
        "description": "Find, verify and mend the bugs of each file.",
        "inline_agents": [],
        "phases": [
            {"title": step["id"], "steps": [step | {"agent": f"{step['id']}_worker", "output_schema": schema}]}
            for step in steps
        ],
        "return_steps": ["mend"],
    }
    final = {"needs": named("patch"), "say": PLAN_ANSWER}
    lead = script(latency=_SINGLE_CALL, say=plan, cases={"patch-0": final})
    return f"You lead a repair team. {lead}", {f"{name}_worker": f"Do your step. {s}" for name, s in workers.items()}


def _stored_every_step(output: tuple[int, str], length: int) -> bool:
    value, path = output
    with closing(sqlite3.connect(path)) as database:
        tables = database.execute("select name from sqlite_master where type = 'table'").fetchall()
        rows = max(database.execute(f'select count(*) from "{table}"').fetchone()[0] for (table,) in tables)
    return value == length and rows >= length


def _doubled(output: list[int], count: int) -> bool:
    return output == [2 * number for number in range(count)]


@dataclass(frozen=True)
class Workload:
    is_right: Callable[..., bool]  # given the output, then the case
    cases: Sequence[tuple[int, ...]] = ((),)  # the arguments of the contestant's function; each is timed by itself
    calls: int | None = 0  # the model calls that a run must make; None where that is a result
    rebuild: bool = False  # before every run, since some peers' agents would bring the last run's conversation
    memory: bool = False


_LANES = Workload(lambda output: output == LANE_OUTPUTS, calls=sum(map(len, LANES)), rebuild=True)
_SWARM = Workload(lambda output: output == SWARM_ANSWER, calls=None, rebuild=True)
WORKLOADS = {
    "chain": Workload(lambda output, length: output == length, [(CHAIN_LENGTH,)]),
    "fanout": Workload(_doubled, [(2000,)]),
    "store": Workload(_stored_every_step, [(CHAIN_LENGTH,)]),
    "effects": Workload(_stored_every_step, [(CHAIN_LENGTH,)]),
    "calls": Workload(lambda output: output == ITEMS, calls=len(ITEMS)),
    "streams": Workload(lambda output: Counter(output) == Counter(TOKENS * STREAMS), calls=STREAMS),
    "lanes": _LANES,
    "nested_lanes": _LANES,
    "swarm": _SWARM,
    "swarm_by_default": _SWARM,
    "plan": Workload(
        lambda output, _: output == PLAN_ANSWER,
        [(seed,) for seed in PLAN_SEEDS],
        calls=3 + PLAN_ITEMS * len(_FAN_OUTS),
        rebuild=True,
    ),
    "compile_nodes": Workload(lambda flow, nodes: len(flow.graph) == nodes, [(1000,), (10_000,)], memory=True),
    "run_items": Workload(_doubled, [(10_000,), (100_000,)], memory=True),
}


def measure(workload: Workload, build: Callable[..., Any], repeat: int) -> list[dict[str, float]]:
    """For each case, the median time of `repeat` runs and a run's counts. One more run comes first, as a warm-up."""

    def run_once(run: Callable[[], Any], case: tuple[int, ...]) -> dict[str, float]:
        take_counts(base_url())
        gc.collect()
        start = time.perf_counter()
        output = loop.run_until_complete(run()) if inspect.iscoroutinefunction(run) else run()
        seconds = time.perf_counter() - start
        peak = tracemalloc.get_traced_memory()[1]
        counts = take_counts(base_url())
        if not workload.is_right(output, *case):
            raise SystemExit(f"Wrong output: {output!r:.500}")
        if workload.calls not in (None, counts["calls"]):
            raise SystemExit(f"Made {counts['calls']} model calls in place of {workload.calls}.")
        return counts | {"seconds": seconds, "peak_bytes": peak}

    results = []
    with asyncio.Runner() as runner:  # one loop for all runs, so that connections last
        loop = runner.get_loop()
        for case in workload.cases:
            run = build(*case)
            if not results:
                run_once(run, case)
            samples = [run_once(build(*case) if workload.rebuild else run, case) for _ in range(repeat)]
            result = samples[-1] | {"seconds": statistics.median(sample["seconds"] for sample in samples)}
            if workload.memory:  # in a run of its own, since tracing is slow
                tracemalloc.start()
                result["peak_bytes"] = run_once(run, case)["peak_bytes"]
                tracemalloc.stop()
            results.append(result)
    return results


def main(contestant: dict[str, Any]) -> None:
    """Run the workload named on the command line, and print its result."""
    name, repeat = sys.argv[1:]
    result = contestant[name]() if name == "first_answer" else measure(WORKLOADS[name], contestant[name], int(repeat))
    print(f"\n{RESULT_MARK}{json.dumps(result)}", flush=True)
