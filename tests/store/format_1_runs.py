"""Writes format_1_runs.db with flowgraph 0.1.0, and beside it what that release did when it took each run up again.

    cd tests && PYTHONPATH=<a checkout of 3810605> python -m store.format_1_runs

It needs langchain-core. The files stand for the stores that users have. Write them again only to add a run.
"""

import json
import multiprocessing
import shutil
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import flowgraph
from flowgraph import Reject, RunError
from store import format_1_flows
from store.format_1_flows import World

FILE = Path(__file__).with_suffix(".db")
EXPECTED = Path(__file__).with_suffix(".json")

# By a run's id, which starts with its flow's name, the calls that made it. Each answers `pauses` times at the most.
RUNS = {
    "payroll finished": [{}],
    "payroll failed": [{"fail_at": "pay cy"}],
    "payroll killed": [{"kill_at": "pay cy"}],
    "payroll killed with leftovers": [{"edit": "comment"}, {"kill_at": "pay cy"}],
    "once finished": [{}],
    "once paused": [{"pauses": 0}],
    "once killed": [{"kill_at": "pay a draft"}],
    "once killed after paying": [{"kill_at": "mail", "pauses": 0, "killed_at_pause": True}],
    "once paused with leftovers": [{"edit": "prompt"}, {"pauses": 0}],
    "desk finished": [{}],
    "desk paused": [{"pauses": 0}],
    "desk paused again": [{"pauses": 1}],
    "desk killed": [{"kill_at": "porter turn 1"}],
    "desk failed": [{"fail_at": "editor turn 1"}],
    "lists finished": [{}],
    "lists killed": [{"kill_at": "chair[1] turn 0"}],
    "raw failed": [{"fail_at": "mail"}],
    "raw killed": [{"kill_at": "reader turn 0"}],
    "swarms killed": [{"kill_at": "mail"}],
    "planned failed": [{"fail_at": "mail"}],
    "planned killed": [{"kill_at": "stamp Stamp b"}],
    "team finished": [{}],
    "team killed": [{"kill_at": "b[1] turn 0"}],
    "nested finished": [{}],
    "nested failed": [{"fail_at": "teller turn 0"}],
    "nested killed": [{"kill_at": "pay bob"}],
    "twice killed": [{"kill_at": "pay bob"}],
    "twice failed": [{"fail_at": "pay ['ann', 'bob']"}],
    "served failed": [{"fail_at": "mail"}],
    "foreign killed": [{"kill_at": "mail"}],
}
BATCH = [["ann"], ["bob", "cy"], ["ann"], ["di"]]
PICTURES = [f"https://example.com/{number}.png" for number in range(len(BATCH))]


def carry_on(run_id, store, world, pauses=9, **options):
    """Run it, and approve all but a large refund. Gives the last result, and the ids of the requests on the way."""
    flow, task, given = getattr(format_1_flows, run_id.split()[0])(world)
    options = {"store": store, "run_id": run_id, "concurrency": 1, **given, **options}
    result, asked = flow.run(task, **options), []
    while result.status == "paused" and len(asked) < pauses:
        asked.append(request := result.pending[0])
        answer = Reject("Too much.") if request.input == {"amount": 900} else True
        result = flow.run(task, answers={request.id: answer}, **options)
    return result, [request.id for request in asked]


def run_batch(store, world, **options):
    flow = format_1_flows.payroll(world)[0]
    return flow.map(BATCH, store=store, run_id="batch", images_by_task=PICTURES, concurrency=1, **options)


def _call(run_id, store, pauses=9, killed_at_pause=False, **world):
    world = World(**world)
    if killed_at_pause:
        from flowgraph.runtime.journal import Journal

        Journal.finish = lambda *_: world.do(world.kill_at)
    with suppress(RunError):
        carry_on(run_id, store, world, pauses)


def write():
    assert flowgraph.__version__ == "0.1.0"
    expected = {}
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "runs.db")
        for run_id, calls in RUNS.items():
            for call in calls:
                process = multiprocessing.get_context("spawn").Process(target=_call, args=(run_id, store), kwargs=call)
                process.start()
                process.join()
                assert process.exitcode == (-9 if "kill_at" in call else 0), run_id
        run_batch(store, World(fail_at="pay cy"))
        flow, task, options = format_1_flows.lists(World())
        flow.run(task, cache=store, **options)
        with closing(sqlite3.connect(store)) as connection:
            connection.execute("VACUUM")
        shutil.copyfile(store, FILE)
        for run_id in RUNS:
            result, asked = carry_on(run_id, store, world := World())
            expected[run_id] = {"status": result.status, "done": sorted(world.done), "keys": world.keys, "asked": asked}
    lines = (f"{json.dumps(run_id)}: {json.dumps(facts)}" for run_id, facts in expected.items())
    EXPECTED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write()
