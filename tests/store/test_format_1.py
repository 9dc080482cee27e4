"""Every later version must open and resume this store whole. If one of these fails, fix the code and not the file."""

import re
import shutil
import zlib

import pytest

from store.format_1 import FILE, TASK, build
from store.support import sql, stored_run, stored_runs

ORDER_KEY = "efacd02a2e7c291deb39db09b4e6ed06"


@pytest.fixture
def store(tmp_path):
    return shutil.copy(FILE, tmp_path / "runs.db")


def test_it_holds_every_kind_of_row_and_no_path_of_a_machine(store):
    assert sql(store, "PRAGMA user_version") == [(1,)]
    assert {"typed", "turn", "tool", "failure"} <= {kind for (kind,) in sql(store, "SELECT kind FROM records")}
    assert all(sql(store, f"SELECT 1 FROM {table}") for table in ("approvals", "texts", "replies"))
    traces = [zlib.decompress(trace) for (trace,) in sql(store, "SELECT trace FROM endings")]
    assert not re.search(rb"/(tmp|home|root|work|Users|var)/|\.py", b"".join([FILE.read_bytes(), *traces]))


def test_its_runs_requests_and_traces_are_read(store):
    assert [run["status"] for run in stored_runs(store)] == ["completed", "paused"]
    run = stored_run(store, "paused")
    assert (run["task"], run["total_usage"]["calls"]) == (TASK, 9)
    assert [(request["step"], request["input"]) for request in run["pending"]] == [("sign", "expert is done")]
    trace = run["trace"]
    assert trace["task"] == TASK
    assert {"part": "nut", "due": "2026-03-01"} in [step.get("output") for step in trace["steps"]]


def test_its_paused_run_is_resumed_with_no_work_repeated(store):
    work = []
    result = build(work)[0].resume("paused", store, {"sign": True})
    assert (result.status, work) == ("completed", ["order"])
    assert result.output == {"due": ["2026-03-01"] * 3 + [None], "key": ORDER_KEY}
    assert [(f.step, f.item, f.error) for f in result.failures] == [("quote", "gear", "LookupError: no gears")]


def test_its_map_and_its_cached_replies_are_used(store):
    work = []
    small = build(work)[1]
    assert [result.output for result in small.map(["two", "one"], store=store, run_id="batch")] == [
        "expert is done"
    ] * 2
    assert small.run("one", cache=store).output == "expert is done"
    assert work == []
