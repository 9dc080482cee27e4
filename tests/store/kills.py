"""Kills real processes with SIGKILL, resumes them, and counts what was lost or repeated.

    PYTHONPATH=tests python -m store.kills 500 [SEED]

The processes are forked from this one, which has everything imported, so a kill takes a fraction of a second.
"""

import json
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from store.support import sql
from store.workloads import CONCURRENCY, MOST_IN_FLIGHT, workloads

FAULTS = (
    "crashed",
    "wrong outputs",
    "committed units repeated",
    "units repeated after use",
    "units lost beyond flight",
)
_log = None


def announce(mark, given):
    if _log is not None:
        marks = sorted(set(re.findall(r"[a-z]+-[0-9a-f]{10}", given)))
        os.write(_log, json.dumps([mark, marks]).encode() + b"\n")  # a pipe keeps a short write whole


@dataclass
class Attempt:
    started: list  # the mark of each unit
    used: set  # the marks that those units were given
    killed: bool
    output: object


def attempt(run, store, kill_after=None, delay=0.0):
    """Run in a child, and kill it `delay` seconds after it starts its unit number `kill_after`."""
    global _log
    reading, writing = os.pipe()
    answer = store.with_name("output.json")
    answer.unlink(missing_ok=True)
    if not (child := os.fork()):
        try:
            _log = writing
            answer.write_text(json.dumps(run(store=store, run_id="x", concurrency=CONCURRENCY)))
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.close(writing)
    with open(reading) as log:
        lines = [log.readline() for _ in range(kill_after or 0)]
        if kill_after is not None:
            time.sleep(delay)
            os.kill(child, signal.SIGKILL)
        units = [json.loads(line) for line in [*lines, *log] if line]
    killed = os.WIFSIGNALED(os.waitpid(child, 0)[1])
    output = json.loads(answer.read_text()) if not killed and answer.exists() else None
    return Attempt([mark for mark, _ in units], {mark for _, given in units for mark in given}, killed, output)


def committed(store):
    """Read from a copy, so that it is the resumed run that meets the file as the kill left it."""
    with tempfile.TemporaryDirectory() as folder:
        for file in store.parent.glob("runs.db*"):
            if file.is_file():
                shutil.copy(file, folder)
        copy = Path(folder, store.name)
        if not sql(copy, "SELECT 1 FROM sqlite_master"):
            return 0
        # The result of the flow that `boss` has as a tool is a record with no unit of its own.
        units = "NOT instr(place, '!') AND (step, kind) != ('flow', 'tool') OR place LIKE '%!failed'"
        return sql(copy, f"SELECT count(*) FROM records WHERE {units}")[0][0]


def trial(run, unbroken, store, kills, rng, counts):
    """Kill one run up to `kills` times, and then let it finish."""
    before, used, started = 0, set(), Counter()
    for to_go in reversed(range(kills + 1)):
        after = rng.randint(0, len(unbroken.started) - before) if to_go else None
        this = attempt(run, store, after, rng.uniform(0, 0.003 if after else 0.02))
        now = committed(store)
        # `delegate` hands its mark to an agent while it is itself in flight.
        again = [mark for mark in this.started if mark in started]
        counts["units repeated after use"] += sum(mark in used and not mark.startswith("delegate") for mark in again)
        counts["units in flight repeated"] += len(again)
        lost = len(this.started) - (now - before)
        used, before = used | this.used, now
        started.update(this.started)
        if not this.killed:
            break
        counts["kills"] += 1
        delegates = sum(mark.startswith("delegate") for mark in this.started)
        counts["units lost beyond flight"] += max(0, lost - MOST_IN_FLIGHT - delegates)
        counts["most lost in one kill"] = max(counts["most lost in one kill"], lost)
    counts["runs"] += 1
    counts["units"] += len(unbroken.started)
    counts["crashed"] += this.output is None
    counts["wrong outputs"] += this.output != unbroken.output or set(started) != set(unbroken.started)
    counts["committed units repeated"] += lost  # a process that ends well adds a new record for each of its units


def main(kills, seed=0):
    rng, counts = random.Random(seed), Counter(dict.fromkeys(FAULTS, 0))
    with tempfile.TemporaryDirectory() as folder:

        def new_store():
            return Path(tempfile.mkdtemp(dir=folder), "runs.db")

        runs = workloads(announce)
        for run in runs.values():  # loads what the children would each have to
            run(store=new_store())
        unbroken = {name: attempt(run, new_store()) for name, run in runs.items()}
        assert all(whole.output and len(set(whole.started)) == len(whole.started) for whole in unbroken.values())
        while counts["kills"] < kills:
            name, store = list(runs)[counts["runs"] % len(runs)], new_store()
            trial(
                runs[name], unbroken[name], store, min(rng.choice([1, 1, 2, 3]), kills - counts["kills"]), rng, counts
            )
            shutil.rmtree(store.parent)
    return dict(counts)


if __name__ == "__main__":
    report = main(*map(int, sys.argv[1:]))
    print(json.dumps(report, indent=1))
    sys.exit(any(report[fault] for fault in FAULTS))
