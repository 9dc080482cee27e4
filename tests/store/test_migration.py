"""A store of format 1 is upgraded whole or not at all, and shows what flowgraph 0.1.0 showed of it."""

import shutil
import signal
import sqlite3
from contextlib import closing

import pytest
from filelock import FileLock

from flowgraph import Agent, Flow, StoreError
from flowgraph.models import resolve_model
from flowgraph.testing import ScriptedModel
from store.format_1_flows import World
from store.format_1_runs import BATCH, FILE, RUNS, carry_on, run_batch
from store.support import output_of, prune, python, sql, stored_run, stored_runs

# Kills itself before the statement of that number in the transaction. A tiny cache makes pages reach the log early.
OPEN = """
    import os, signal, sqlite3, sys
    from flowgraph.store.opening import open_store

    connect, statements = sqlite3.connect, []

    def count(statement):
        if statements or statement.startswith("BEGIN"):
            statements.append(statement)
            if len(statements) == int(sys.argv[2]) or statement == sys.argv[3]:
                os.kill(os.getpid(), signal.SIGKILL)

    def watched(*args, **options):
        connection = connect(*args, **options)
        connection.execute("PRAGMA cache_size = 1")
        connection.set_trace_callback(count)
        return connection

    sqlite3.connect = watched
    with open_store(sys.argv[1]) as store:
        print(len(store.newest(100)))
"""


@pytest.fixture
def store(tmp_path):
    return shutil.copy(FILE, tmp_path / "runs.db")


def dump(path):
    with closing(sqlite3.connect(path)) as connection:
        return [connection.execute("PRAGMA user_version").fetchone(), *connection.iterdump()]


def test_every_run_is_listed_with_its_status(store):
    statuses = {run["run_id"]: run["status"] for run in stored_runs(store)}
    assert statuses.keys() == {*RUNS, "batch"}
    assert [statuses[f"payroll {how}"] for how in ("finished", "failed", "killed")] == ["completed", "failed", "killed"]
    assert (statuses["desk paused"], statuses["batch"]) == ("paused", "failed")


def test_a_killed_run_counts_the_calls_that_it_stored(store):
    # The sorter, three turns of the clerk and one of the porter. The last two came after the run's last ending.
    assert stored_run(store, "desk killed")["total_usage"]["calls"] == 5
    carry_on("desk killed", store, world := World())
    calls = sum("turn" in done for done in world.done)
    assert stored_run(store, "desk killed")["total_usage"]["calls"] == 5 + calls


def test_a_trace_keeps_its_outputs_and_a_replay_keeps_the_trace(store):
    trace = stored_run(store, "once finished")["trace"]
    assert [step["output"] for step in trace["steps"]][::3] == ["a draft", "mailed"]
    carry_on("once finished", store, World())
    assert stored_run(store, "once finished")["trace"] == trace


def test_pruning_keeps_what_waits_with_all_that_it_needs(store):
    paused = [run_id for run_id in RUNS if "paused" in run_id] + ["once killed after paying"]
    assert prune(store) == len(RUNS) + len(BATCH) - len(paused)
    assert sql(store, "SELECT count(*) FROM old_replies") == [(0,)]
    assert sql(store, "SELECT count(*) FROM old_records WHERE run NOT IN (SELECT number FROM runs)") == [(0,)]
    result, _ = carry_on("desk paused again", store, world := World())
    assert (result.status, "refund 5" in world.done) == ("completed", False)


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE records SET value = '\"other\"' WHERE run = {}",
        "UPDATE runs SET settings = 'x' || settings WHERE number = {}",
        "UPDATE runs SET withheld = 7 WHERE number = {}",
        "UPDATE runs SET task = x'ff' WHERE number = {}",
        "UPDATE approvals SET answer = 'yes' WHERE run = {}",
    ],
)
def test_a_damaged_run_is_refused_and_the_others_open(damage, store):
    sql(store, damage.format("(SELECT number FROM runs WHERE id = 'desk killed')"))
    with pytest.raises(StoreError, match="damaged"):
        carry_on("desk killed", store, world := World())
    assert world.done == []
    assert [result.status for result in run_batch(store, World())] == ["completed"] * len(BATCH)


def test_a_damaged_trace_keeps_no_run_from_being_resumed(store):
    sql(store, "UPDATE endings SET trace = x'00'")
    carry_on("payroll failed", store, world := World())
    assert world.done == ["pay cy", "pay di", "mail"]


def test_a_store_in_which_the_old_release_holds_a_run_is_left_alone(store):
    before = dump(store)
    with FileLock(store.with_name("runs.db-locks") / ("5e" * 16)), pytest.raises(StoreError, match="still running"):
        stored_runs(store)
    assert dump(store) == before
    assert stored_runs(store)


@pytest.mark.parametrize(
    ("number", "statement"), [(4, ""), (24, ""), (60, ""), (0, "DROP TABLE texts_1"), (0, "COMMIT")]
)
def test_a_kill_in_the_middle_loses_nothing(number, statement, store):
    before = dump(store)
    process = python(OPEN, store, number, statement)
    process.communicate(timeout=180)
    assert process.returncode == -signal.SIGKILL
    assert dump(store) == before
    carry_on("payroll killed", store, world := World())
    assert world.done == ["pay cy", "pay di", "mail"]


def test_several_processes_may_be_the_first_to_open_it(store, tmp_path):
    processes = [python(OPEN, store, 0, "") for _ in range(3)]
    assert [output_of(process) for process in processes] == [str(len(RUNS) + 1)] * 3
    stored_runs(alone := shutil.copy(FILE, tmp_path / "alone.db"))
    assert dump(store) == dump(alone)


def test_an_old_cached_reply_is_not_served_for_a_server_that_the_environment_chose(store, monkeypatch):
    class Redirected(ScriptedModel):
        server_is_from_environment = True

    for kind, reply in ((ScriptedModel, "expert is done"), (Redirected, "from the gateway")):
        flow = Flow("expert", [Agent("expert", model=kind("from the gateway"))])
        cache = shutil.copy(FILE.with_name("format_1.db"), store.with_name(f"{kind.__name__}.db"))
        assert flow.run("one", cache=cache).output == reply
    for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"):
        monkeypatch.delenv(name, raising=False)
    models = ("openai/gpt-4o", "anthropic/claude-sonnet-4-5", "mine@http://localhost:1/v1")
    assert [resolve_model(name).server_is_from_environment for name in models] == [False, False, False]
    monkeypatch.setenv("OPENAI_BASE_URL", "http://localhost:2/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "http://localhost:3")
    assert [resolve_model(name).server_is_from_environment for name in models] == [True, True, False]
