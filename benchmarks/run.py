"""Time flowgraph and its peers on the same workloads, and print a Markdown table."""

import argparse
import json
import os
import platform
import re
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import workloads as w

import provider

HERE = Path(__file__).resolve().parent
US = "flowgraph"
PACKAGES = {
    US: ["flowgraph-agents", "openai"],
    "langgraph": ["langgraph", "langchain-openai", "langgraph-checkpoint-sqlite"],
    "strands-agents": ["strands-agents[openai]"],
    "swarms": ["swarms"],
    "pydantic-graph": ["pydantic-graph"],
}
PEERS_VARIANTS = ("nested_lanes", "swarm_by_default")  # other ways for a peer to write a workload
BATCH_ROWS = 1_000_000
AGENT_PEERS = ["langgraph", "strands-agents", "swarms"]
FUNCTION_PEERS = ["pydantic-graph", "langgraph"]
NO_TELEMETRY = {
    "SWARMS_TELEMETRY_ON": "false",
    "LANGSMITH_TRACING": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}
# All else is left out, so that none of the user's keys, proxies or tracing settings reaches a contestant.
INHERITED = ["PATH", "HOME", "LANG", "LD_LIBRARY_PATH", "SYSTEMROOT", "USERPROFILE"]
WORKFLOW_FILE = f"""\
flow: researcher -> writer, reviewer
model: {w.MODEL}
agents:
  researcher: {{system_prompt: Gather the facts.}}
  writer: {{system_prompt: Write the report.}}
  reviewer: {{system_prompt: Say what the facts leave open.}}
"""

Cases = list[dict[str, float]]  # what `workloads.measure` gives
Results = dict[str, Cases | None]  # by contestant; None for one that failed
Verdict = tuple[str, bool] | None  # the figure that a target is about, and whether it is met; None with no peer
Judge = Callable[[Cases, list[Cases]], Verdict]  # given flowgraph's result and the peers'


class Failed(Exception):
    """A contestant crashed, or gave a wrong output."""


@cache
def python_of(contestant: str) -> str:
    """The contestant's interpreter; a peer's environment is made on first use."""
    if contestant == US:
        return sys.executable
    home = HERE / f".venv-{contestant}"
    python = str(home / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))
    if not home.exists():
        print(f"Installing {contestant} in {home}", file=sys.stderr)
        if shutil.which("uv"):
            create, install = ["uv", "venv", "--python", sys.executable], ["uv", "pip", "install", "--python", python]
        else:
            create, install = [sys.executable, "-m", "venv"], [python, "-m", "pip", "install"]
        try:
            subprocess.run([*create, home], check=True, stdout=sys.stderr)
            subprocess.run([*install, "--quiet", *PACKAGES[contestant]], check=True, stdout=sys.stderr)
        except BaseException:
            shutil.rmtree(home, ignore_errors=True)  # or the next run would take it for a whole one
            raise
    return python


@dataclass
class Bench:
    """Runs contestants, each workload in a new process, in a folder that is thrown away."""

    url: str
    folder: Path
    repeat: int
    contestants: list[str]
    entered: set[str] = field(default_factory=set)
    failures: int = 0

    def results(self, workload: str, peers: list[str]) -> Results:
        results: Results = {}
        for contestant in filter(self.contestants.__contains__, [US, *peers]):
            if contestant != US or workload not in PEERS_VARIANTS:
                results[contestant] = self._attempt(contestant, workload)
        return results

    def _attempt(self, contestant: str, workload: str) -> Cases | None:
        print(f"{workload}: {contestant}", file=sys.stderr)
        self.entered.add(contestant)
        try:
            match workload:
                case "first_answer":
                    return self._median(partial(self._first_answer, contestant))
                case "check":
                    return self._median(self._check)
                case "batch":
                    return self._batch()
                case _:
                    return self._launch(contestant, workload)[0]
        except Failed as failure:
            print(f"{contestant} failed {workload}:\n{failure}", file=sys.stderr)
            self.failures += 1
            return None

    def _median(self, time_once: Callable[[], float]) -> Cases:
        time_once()  # writes the bytecode and fills the file cache
        return [{"seconds": statistics.median(time_once() for _ in range(self.repeat))}]

    def _start(self, *command: str | Path) -> subprocess.Popen[str]:
        environment = {name: os.environ[name] for name in INHERITED if name in os.environ} | NO_TELEMETRY
        environment |= {"OPENAI_BASE_URL": self.url, "OPENAI_API_KEY": w.API_KEY, "FLOWGRAPH_HOME": str(self.folder)}
        return subprocess.Popen(
            command, cwd=self.folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    def _launch(self, contestant: str, workload: str) -> tuple[Cases | str, float]:
        """A contestant's result, and the time from the start of its process until it printed that."""
        command = [python_of(contestant), HERE / f"with_{contestant.replace('-', '_')}.py", workload, str(self.repeat)]
        printed, result = [], None
        start = time.perf_counter()
        with self._start(*command) as process:
            for line in process.stdout:
                printed.append(line)
                if line.startswith(w.RESULT_MARK):
                    result = json.loads(line.removeprefix(w.RESULT_MARK)), time.perf_counter() - start
        if process.returncode or result is None:
            raise Failed("".join(printed[-40:]))
        return result

    def _first_answer(self, contestant: str) -> float:
        answer, seconds = self._launch(contestant, "first_answer")
        if answer != w.FIRST_ANSWER:
            raise Failed(f"Wrong output: {answer!r}")
        return seconds

    def _batch(self) -> Cases:
        """Once each, since the batch takes minutes."""
        (self.folder / "double.py").write_text("def double(task):\n    return 2 * int(task['number'])\n")
        (self.folder / "batch.yaml").write_text('flow: double\nsteps: {double: "double:double"}\n')
        with (self.folder / "rows.csv").open("w") as rows:
            rows.writelines(
                f"{number},row {number}\n" if number >= 0 else "number,note\n" for number in range(-1, BATCH_ROWS)
            )
        commands = [["run", "batch.yaml", "--tasks", "rows.csv", "-o", "out.jsonl", "-q"], ["show", "last"], ["runs"]]
        cases, said = zip(*map(self._peak_of, commands), strict=True)
        with (self.folder / "out.jsonl").open() as results:
            right = sum(json.loads(row)["output"] == 2 * number for number, row in enumerate(results))
        if right != BATCH_ROWS or not all(f"{BATCH_ROWS:,} completed" in text for text in said[1:]):
            raise Failed(f"{right:,} right results.\n{''.join(said)}")
        return list(cases)

    def _peak_of(self, arguments: list[str]) -> tuple[dict[str, float], str]:
        start = time.perf_counter()
        with self._start(sys.executable, "-m", "flowgraph", *arguments) as process:
            printed = process.stdout.read()
            _, status, used = os.wait4(process.pid, 0)
            process.returncode = status
        if status:
            raise Failed(printed)
        peak = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return {"seconds": time.perf_counter() - start, "peak_bytes": peak}, printed

    def _check(self) -> float:
        def check(text: str, status: int) -> float:
            (self.folder / "flow.yaml").write_text(text)
            start = time.perf_counter()
            with self._start(Path(sysconfig.get_path("scripts"), "flowgraph"), "check", "flow.yaml") as process:
                printed = process.stdout.read()
            if process.returncode != status:
                raise Failed(f"Exit status {process.returncode} in place of {status}:\n{printed}")
            return time.perf_counter() - start

        check(WORKFLOW_FILE.replace("-> writer", "-> writr"), status=2)  # a check that passes anything has no time
        return check(WORKFLOW_FILE, status=0)


def mean_seconds(cases: Cases) -> float:
    return statistics.fmean(case["seconds"] for case in cases)


def show_seconds(cases: Cases) -> str:
    return f"{mean_seconds(cases):#.3g} s"


def faster(factor: float, quantity: str = "seconds") -> tuple[str, Judge]:
    def judge(ours: Cases, peers: list[Cases]) -> Verdict:
        if not peers:
            return None
        ratio = min(peer[0][quantity] for peer in peers) / ours[0][quantity]
        return f"{ratio:.2f}x", ratio >= factor

    return f"{factor:g}x the best peer", judge


def at_most(target: str, bound: float, figure: Callable[[Cases], float], form: str) -> tuple[str, Judge]:
    return target, lambda ours, _: (form.format(figure(ours)), figure(ours) <= bound)


def near(*limits: float) -> tuple[str, Judge]:
    def worst(ours: Cases) -> float:
        return max(case["seconds"] / limit for case, limit in zip(ours, limits, strict=True)) - 1

    return at_most("within 3% of the limit", 0.03, worst, "{:+.1%}" + (" at worst" if len(limits) > 1 else ""))


def line(title: str, results: Results, target: tuple[str, Judge], show: Callable[[Cases], str] = show_seconds) -> str:
    cells = {name: show(cases) if cases else "failed" for name, cases in results.items()}
    wanted, judge = target
    peers = [cases for name, cases in results.items() if name != US]
    # A peer that failed might have been the best, so there is then nothing to compare with.
    verdict = judge(results[US], peers if all(peers) else []) if results.get(US) else None
    figure, met = (verdict[0], "yes" if verdict[1] else "**no**") if verdict else ("", "")
    others = ", ".join(f"{name} {cell}" for name, cell in cells.items() if name != US)
    return f"| {title} | {cells.get(US, '')} | {others} | {figure} | {wanted} | {met} |"


def race(title: str, workload: str, peers: list[str], factor: float, bench: Bench) -> Iterator[str]:
    yield line(title, bench.results(workload, peers), faster(factor))


def lanes(bench: Bench) -> Iterator[str]:
    results = bench.results("lanes", AGENT_PEERS)
    nested = bench.results("nested_lanes", AGENT_PEERS)
    results |= {f"{peer} with a subgraph a lane": cases for peer, cases in nested.items()}
    yield line(f"4 lanes of 4 agents, one slow in each; limit {w.LANES_LIMIT:.2f} s", results, near(w.LANES_LIMIT))


def swarm(bench: Bench) -> Iterator[str]:
    def count(quantity: str) -> Callable[[Cases], str]:
        return lambda cases: f"{cases[0][quantity]:,}"

    results = bench.results("swarm", ["strands-agents"])
    by_default = bench.results("swarm_by_default", ["strands-agents"])
    timed = results | {f"{peer} with a new client a call": cases for peer, cases in by_default.items()}
    yield line(f"swarm with 4 handoffs; limit {w.SWARM_LIMIT:.2f} s", timed, near(w.SWARM_LIMIT))
    yield line("its model calls", results, at_most("5 calls", 5, lambda ours: ours[0]["calls"], "{}"), count("calls"))
    yield line("its prompt characters", results, faster(1.5, "characters"), count("characters"))


def plan(bench: Bench) -> Iterator[str]:
    limits = [w.plan_limit(seed) for seed in w.PLAN_SEEDS]
    title = f"a lead's plan, 8 items through 3 fan-outs, mean of 10 seeds; limit {statistics.fmean(limits):.2f} s"
    yield line(title, bench.results("plan", ["swarms"]), near(*limits))


def startup(bench: Bench) -> Iterator[str]:
    results = bench.results("first_answer", AGENT_PEERS)
    yield line("new process to first answer", results, faster(1.25))
    yield line("`flowgraph check`, against the peers' first answer", results | bench.results("check", []), faster(2))


def growth(title: str, workload: str, bench: Bench) -> Iterator[str]:
    def time_ratio(cases: Cases) -> float:
        return cases[1]["seconds"] / cases[0]["seconds"]

    def kilobytes_a_node(cases: Cases) -> float:
        return cases[1]["peak_bytes"] / large / 1000

    (small,), (large,) = w.WORKLOADS[workload].cases
    results = bench.results(workload, [])
    yield line(
        title.format(f"{small:,} and {large:,}"),
        results,
        at_most("at most 15x the time", 15, time_ratio, "{:.1f}x"),
        lambda cases: " and ".join(show_seconds([case]) for case in cases),
    )
    yield line(
        f"peak memory, {title.format(f'{large:,}')}",
        results,
        at_most("5 KB a node", 5, kilobytes_a_node, "{:.2f} KB a node"),
        lambda cases: f"{cases[1]['peak_bytes'] / 1e6:.1f} MB",
    )


def scale(bench: Bench) -> Iterator[str]:
    yield from growth("compiling {} nodes", "compile_nodes", bench)
    yield from growth("running {} items", "run_items", bench)


def batch(bench: Bench) -> Iterator[str]:
    def megabytes(cases: Cases) -> float:
        return cases[0]["peak_bytes"] / 1e6

    results = bench.results("batch", [])
    target = at_most("300 MB", 300, megabytes, "{:.0f} MB")
    for number, title in enumerate(
        ["`run --tasks` over {:,} rows, each an effect", "`show last` of that batch", "`runs`"]
    ):
        part = {name: cases and cases[number:] for name, cases in results.items()}
        yield line(f"peak memory, {title.format(BATCH_ROWS)}", part, target, lambda cases: show_seconds(cases[:1]))


ROWS: dict[str, Callable[[Bench], Iterator[str]]] = {
    "chain": partial(race, "chain of 1,000 async functions", "chain", FUNCTION_PEERS, 8),
    "fanout": partial(race, "fan-out over 2,000 items", "fanout", FUNCTION_PEERS, 15),
    "store": partial(race, "the chain in SQLite, steps pure", "store", ["langgraph"], 25),
    "effects": partial(race, "the chain in SQLite, each step an effect and so flushed", "effects", ["langgraph"], 4),
    "calls": partial(race, "200 agent calls of no latency, 16 at once", "calls", AGENT_PEERS, 2.5),
    "streams": partial(race, "20 streams of 200 tokens", "streams", AGENT_PEERS, 5),
    "lanes": lanes,
    "swarm": swarm,
    "plan": plan,
    "startup": startup,
    "scale": scale,
    "batch": batch,
}


def versions(contestant: str) -> str:
    names = [package.partition("[")[0] for package in PACKAGES[contestant]]
    program = (
        "import importlib.metadata as m, platform;"
        f"print(*(name + ' ' + m.version(name) for name in {names}), 'Python ' + platform.python_version(), sep=', ')"
    )
    return subprocess.check_output([python_of(contestant), "-c", program], text=True).strip()


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores, {platform.system()}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(ROWS)}; by default, all")
    parser.add_argument("--only", action="append", choices=PACKAGES, help="run this contestant; may be repeated")
    parser.add_argument("--repeat", type=int, default=5, metavar="N", help="timed runs for each median (default 5)")
    arguments = parser.parse_args()
    if unknown := [row for row in arguments.rows if row not in ROWS]:
        parser.error(f"no row is called {unknown[0]!r}; choose from {', '.join(ROWS)}")
    if arguments.repeat < 1:
        parser.error("--repeat must be at least 1")

    with provider.running() as url, tempfile.TemporaryDirectory() as folder:
        bench = Bench(url, Path(folder), arguments.repeat, arguments.only or list(PACKAGES))
        lines = [text for row in arguments.rows or ROWS for text in ROWS[row](bench)]
    print("| workload | flowgraph | peers | result | target | met |", "|---|---|---|---|---|---|", *lines, sep="\n")
    print(f"\nMedians of {arguments.repeat} after a warm-up, on {hardware()}.\n")
    for contestant in filter(bench.entered.__contains__, PACKAGES):
        print(f"- {versions(contestant)}")
    return 1 if bench.failures else 0


if __name__ == "__main__":
    sys.exit(main())
