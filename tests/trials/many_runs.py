"""`python many_runs.py MODEL RUNS` prints what the process holds after a warm-up, and after that many more runs."""

import asyncio
import gc
import json
import sys
import threading
import time

import psutil

from flowgraph import Agent, Flow, RunError

model, runs = sys.argv[1:]
echo = Agent(name="echo", model=model, output={"type": "object", "required": ["mark"]})
flow = Flow("inner -> len", {"inner": Flow("each(task, on_error=skip) { echo }", [echo]), "len": len})
process = psutil.Process()


async def tasks_alive():
    return len(asyncio.all_tasks())


def use(runs):
    for number in range(runs):
        task = [f"#{number}.0"]
        if number % 10 == 0:
            next(flow.stream(task))  # left early
        elif number % 10 == 1:
            try:
                flow.run(task, max_calls=0)
            except RunError:
                continue
            raise AssertionError("max_calls=0 let a call through")
        else:
            assert flow.run(task).output == 1


def held():
    busy = {"sockets": len(process.net_connections()), "threads": threading.active_count()}
    # Until the idle connections close, asyncio keeps up to 100 cancelled timers behind theirs, each with its step.
    deadline = time.monotonic() + 60
    while process.net_connections():
        assert time.monotonic() < deadline, "idle connections stay open"
        time.sleep(0.1)
    tasks = Flow("tasks_alive", [tasks_alive]).run().output
    objects = None
    while objects != (objects := len(gc.get_objects())):  # each collection stops tracking one more level of tuples
        gc.collect()
    at_rest = {"objects": objects, "files": process.num_fds(), "tasks": tasks}
    return busy | at_rest | {"rss_mb": process.memory_info().rss // 2**20}


for count in (100, int(runs)):
    use(count)
    print(json.dumps(held()))
