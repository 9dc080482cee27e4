"""What a store asks of the disk and of the event loop, and what it takes for an address."""

import asyncio
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from flowgraph import Agent, AgentRearrange, Flow, StoreError
from provider import Provider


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
