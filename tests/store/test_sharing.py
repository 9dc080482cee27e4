"""What a store asks of the disk and of the event loop, and what it takes for an address."""

import asyncio
import re
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest

from flowgraph import Agent, AgentRearrange, Flow, RunError, StoreError
from provider import Provider
from store.support import output_of, python


@pytest.mark.parametrize("when", ["before the run", "during it"])
def test_a_locked_store_holds_up_no_other_run_on_the_loop(when, store):
    Flow("pass").run(store=store)

    async def main(other_program):
        async def lock():
            if when == "during it":
                other_program.execute("BEGIN IMMEDIATE")

        if when == "before the run":
            other_program.execute("BEGIN IMMEDIATE")
        waiting = asyncio.create_task(Flow("lock -> pass", [lock]).arun("mine", store=store))
        while not other_program.in_transaction:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.3)
        beside = await Flow("pass").arun("other", store=store.with_name("other.db"))
        assert (beside.output, waiting.done()) == ("other", False)
        other_program.execute("COMMIT")
        return (await waiting).status

    with closing(sqlite3.connect(store, isolation_level=None)) as other_program:
        assert asyncio.run(main(other_program)) == "completed"


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_effects_and_answers_are_flushed_before_anything_builds_on_them_and_several_at_a_time(tmp_path):
    code = """
import os
from flowgraph import Approval, Flow, step
def marking(name, **marks):
    async def mark(): os.access(f"MARK-{name}", os.F_OK)
    return step(mark, **marks)
steps = {name: marking(name, pure=name.startswith("pure")) for name in "pay pure1 pure2 items many last".split()}
flow = Flow("ok -> pay -> pure1 -> pure2 -> items -> each(64) { many } -> last", steps | {"ok": Approval("ok")})
flow.run(store="runs.db", run_id="x")
os.access("MARK-answer", os.F_OK)
flow.resume("x", "runs.db", {"ok": True})
"""
    traced = ["strace", "-f", "-o", "calls", "-e", "trace=access,faccessat,faccessat2,fsync,fdatasync"]
    subprocess.run([*traced, sys.executable, "-c", code], cwd=tmp_path, check=True, timeout=120)
    seen = " ".join(mark or "flush" for mark in re.findall(r"MARK-(\w+)|sync\(", (tmp_path / "calls").read_text()))
    assert re.search(r"answer( flush)+ pay( flush)+ pure1 pure2 items( flush)+ many .* flush last", seen), seen
    assert seen.partition("many")[2].partition("last")[0].count("flush") < 48


ADDRESSES = ["postgresql://app:hunter2@127.0.0.1:9/runs", "sqlite:///runs.db", " mysql+pymysql://app:hunter2@h/d"]


@pytest.mark.parametrize("address", [*ADDRESSES, Path(ADDRESSES[0])])
def test_an_address_is_never_taken_for_a_path(address, cli, write):
    flow = Flow("pass")
    calls = [
        lambda: flow.run(store=address),
        lambda: flow.run(cache=address),
        lambda: flow.map([1], store=address),
        lambda: flow.resume("x", address),
        lambda: AgentRearrange({"a": str}, "a").run("task", store=address),
    ]
    for call in calls:
        with pytest.raises(StoreError, match=r"no kind of store called '(postgresql|sqlite|mysql\+pymysql)'") as caught:
            call()
        assert "hunter2" not in str(caught.value)
    for command in (["run", write("flow.yaml", "flow: pass"), "task"], ["runs"], ["show", "last"], ["resume", "last"]):
        refused = cli(*command, "--store", address)
        assert (refused.status, "no kind of store" in refused.err, "hunter2" in refused.err) == (2, True, False)
    assert [path.name for path in Path().iterdir()] == ["flow.yaml"]


@pytest.mark.parametrize(
    ("model", "variables"),
    [
        ("gpt-4o", ("OPENAI_API_KEY", "OPENAI_BASE_URL")),
        ("hosted_vllm/m", ("HOSTED_VLLM_API_KEY", "HOSTED_VLLM_API_BASE")),
    ],
)
def test_the_cache_tells_servers_apart_that_the_environment_names(model, variables, monkeypatch):
    key, address = variables
    monkeypatch.setenv(key, "made-up-for-loopback")
    with Provider("mock") as mock, Provider("real") as real:
        answers = []
        for server in (mock, real, mock):
            monkeypatch.setenv(address, f"{server.origin}/v1")
            answers.append(Agent(name="a", model=model).run("hi", cache=True))
    assert (answers, len(mock.requests)) == (["mock", "real", "mock"], 1)


@pytest.mark.parametrize("text", ["host=db user=me password=hunter2", "Server=db;Pwd=hunter2", ":memory:"])
def test_a_connection_string_is_no_path(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = set(tmp_path.iterdir())
    with pytest.raises(StoreError, match="not a connection string") as refused:
        Flow("pass").run(store=text)
    assert "hunter2" not in str(refused.value) and set(tmp_path.iterdir()) == before


def test_a_run_on_a_thread_is_stored_after_the_main_thread_has_ended(store):
    code = """
        import sys, threading
        from flowgraph import Flow
        def pay(): threading.main_thread().join(); print("paid")
        threading.Thread(target=lambda: Flow("pay", [pay]).run(store=sys.argv[1], run_id="x")).start()
    """
    assert [output_of(python(code, store)).strip() for _ in range(2)] == ["paid", ""]


def test_results_that_are_kept_hold_no_threads(store):
    results = [Flow("pass").run(store=store) for _ in range(20)]
    for thread in threading.enumerate():
        if thread.name == "flowgraph-store":
            thread.join(30)
            assert not thread.is_alive()
    assert len({result.run_id for result in results}) == 20


def test_an_effect_whose_commit_failed_is_stored_when_the_lock_is_free_again(store, monkeypatch):
    monkeypatch.setattr("flowgraph.store.sqlite.BUSY_SECONDS", 1)
    Flow("pass").run(store=store)
    paid = []
    with closing(sqlite3.connect(store, isolation_level=None, check_same_thread=False)) as other_program:

        def pay():
            paid.append(1)
            other_program.execute("BEGIN IMMEDIATE")

        flow = Flow("pay", [pay])
        with pytest.raises(RunError, match="locked"):
            for event in flow.stream(store=store, run_id="x"):
                if event.type == "step_end":
                    other_program.execute("ROLLBACK")
        assert (flow.resume("x", store).status, paid) == ("completed", [1])


def test_an_async_step_may_make_a_sync_call_in_asyncios_debug_mode(store):
    async def inner():
        await asyncio.sleep(0.2)
        return "done"

    async def outer():
        await asyncio.sleep(0.2)
        return Flow("inner", [inner]).run().output

    assert asyncio.run(Flow("outer", [outer]).arun(store=store, timeout=30), debug=True).output == "done"
