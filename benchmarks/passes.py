"""What each optimizer pass gains, in virtual time, and how the compiler's work grows. Machine load moves neither.

python benchmarks/passes.py gains --flows 2000
python benchmarks/passes.py plan
python benchmarks/passes.py growth
"""

import argparse
import random
import statistics
import sys
from unittest import mock

from flowgraph import Agent, Flow
from flowgraph.compiler.passes import optimize
from flowgraph.testing import ScriptedModel, random_flow, run_in_virtual_time
from flowgraph.testing.random_flows import BLOCKS


def seconds(case, passes, concurrency):
    with mock.patch.object(optimize, "PASSES", passes):  # a lead's plan is compiled during the run
        return run_in_virtual_time(case.build(pace=1).flow.arun(case.task, concurrency=concurrency)).seconds


def gains(arguments):
    variants = {apply.__name__: [apply] for apply in optimize.PASSES} | {"all three": optimize.PASSES}
    cases = [random_flow(seed, failures=False, blocks=arguments.blocks) for seed in range(arguments.flows)]
    print("| pass | concurrency | flows faster | flows slower | time saved, all flows | median saved where faster |")
    print("|---|---|---|---|---|---|")
    for concurrency in (16, 2):
        written = [seconds(case, [], concurrency) for case in cases]
        for name, passes in variants.items():
            pairs = list(zip(written, (seconds(case, passes, concurrency) for case in cases), strict=True))
            saved = [1 - after / before for before, after in pairs if after < before]
            slower = sum(after > before for before, after in pairs)
            overall = 1 - sum(after for _, after in pairs) / sum(written)
            print(
                f"| {name} | {concurrency} | {len(saved) / len(cases):.1%} | {slower / len(cases):.1%} "
                f"| {overall:.1%} | {statistics.median(saved or [0]):.0%} |"
            )


def plan(_):
    """A lead's plan that takes 8 items through 3 fan-outs, with log-normal latencies."""
    listing = {"type": "object", "properties": {"items": {"type": "array"}}}
    steps = [{"id": "s0", "agent": "worker", "prompt": "{task}", "output_schema": listing}]
    steps += [
        {"id": f"s{n}", "agent": "worker", "prompt": "{item}", "for_each": f"s{n - 1}.items", "output_schema": listing}
        for n in (1, 2, 3)
    ]
    script = {
        "lead": lambda request: request.schema and {"phases": [{"title": s["id"], "steps": [s]} for s in steps]},
        "worker": lambda request: {"items": list(range(8 if request.step == "s0" else 1))},
    }
    flow = Flow("plan(lead, worker)", [Agent(name="lead"), Agent(name="worker")])
    print("| seed | critical path, s | optimized / path | as written / path |\n|---|---|---|---|")
    for seed in range(10):

        def latency(step, path, seed=seed):
            return round(random.Random(f"{seed} {step} {path[:1]}").lognormvariate(0, 1), 3)

        lanes = [sum(latency(f"s{n}", (item,)) for n in (1, 2, 3)) for item in range(8)]
        limit = 2 * latency("lead", ()) + latency("s0", ()) + max(lanes)
        model = ScriptedModel(script, latency=lambda request, latency=latency: latency(request.step, request.path))
        on, off = (run_in_virtual_time(flow.arun("go", model=model, optimize=on)).seconds for on in (True, False))
        print(f"| {seed} | {limit:.1f} | {on / limit:.2f} | {off / limit:.2f} |")


def chain(parts):
    return " -> ".join(parts)


def reading(*names):
    return Agent(name="reader", context=names)


A = {"a": Agent(name="a"), "b": reading("task")}
SHAPES = {
    "chain": lambda n: (chain(["a"] * n), A),
    "narrowed chain": lambda n: (chain(["b"] * n), A),
    "wide group": lambda n: (f"a -> {', '.join(['a'] * n)} -> a", A),
    "wide group, not read": lambda n: (f"{', '.join(['a'] * n)} -> b", A),
    "a statement an edge": lambda n: (
        "\n".join(f"s{i} -> s{i + 1}" for i in range(n)),
        {f"s{i}": A["a"] for i in range(n + 1)},
    ),
    "each reads the first": lambda n: (chain(["a", *["r"] * n]), A | {"r": reading("a")}),
    "each reads halfway back": lambda n: (
        chain(f"s{i}" for i in range(n)),
        {f"s{i}": reading(f"s{i // 2}" if i else "task") for i in range(n)},
    ),
    "the last reads all pairs": lambda n: (
        chain([*(f"s{i}: a, s{i + 1}: a" for i in range(0, n, 2)), "r"]),
        A | {"r": reading(*(f"s{i}" for i in range(n)))},
    ),
    "pipelined fan-outs": lambda n: (chain(["each(task) { a }", *["each(a) { a }"] * (n // 2)]), A),
    "unrelated fan-outs": lambda n: (chain(["each(task) { a }"] * (n // 2)), A),
    "mixed blocks": lambda n: (
        chain(["try { a } else { b } -> loop(max=2) { a } -> route(a) { x => a; else => b }"] * (n // 8)),
        A,
    ),
    "one wide route": lambda n: (f"route(task) {{ {'; '.join(f'k{i} => a' for i in range(n))} }} -> a", A),
}  # fmt: skip


def work(action):
    """What `action` gives, and the lines of Python that it ran. A loop inside a built-in counts as one."""
    lines = 0

    def trace(frame, event, argument):
        nonlocal lines
        lines += 1
        return trace

    sys.settrace(trace)
    try:
        return action(), lines
    finally:
        sys.settrace(None)


def growth(arguments):
    small, large = arguments.nodes // 10, arguments.nodes
    Flow("a", A)  # the grammar is loaded once
    print(f"| shape | compile, {large:,} / {small:,} nodes | explain |\n|---|---|---|")
    for name, shape in SHAPES.items():
        counts = []
        for source, steps in map(shape, (small, large)):
            flow, compiling = work(lambda source=source, steps=steps: Flow(source, steps))
            counts.append((compiling, work(flow.explain)[1]))
        print(f"| {name} | {counts[1][0] / counts[0][0]:.1f} | {counts[1][1] / counts[0][1]:.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=["gains", "plan", "growth"])
    parser.add_argument("--flows", type=int, default=2000)
    parser.add_argument("--blocks", nargs="*", default=BLOCKS, help="the blocks that the random flows may hold")
    parser.add_argument("--nodes", type=int, default=10_000)
    chosen = parser.parse_args()
    {"gains": gains, "plan": plan, "growth": growth}[chosen.table](chosen)
