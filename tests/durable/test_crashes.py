import json
import os
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowgraph import Flow, RunError, StoreError
from flowgraph.testing import flows, virtual_time
from store.support import output_of, python, sql

KILLS = int(os.environ.get("FLOWGRAPH_TEST_KILLS", "24"))
CUTS = int(os.environ.get("FLOWGRAPH_TEST_CUTS", "60"))
WORK = "records WHERE kind != 'answer'"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL")
def test_a_killed_process_loses_only_what_was_in_flight():
    code = f"import json; from store.kills import main; print(json.dumps(main({KILLS})))"
    report = json.loads(output_of(python(code), seconds=180 + 5 * KILLS))
    assert report["kills"] == KILLS
    assert report["units in flight repeated"] > 0, "the kills did not land inside the runs"
    assert report["crashed"] == report["wrong outputs"] == 0
    assert report["committed units repeated"] == report["units repeated after use"] == 0
    assert report["units lost beyond flight"] == 0


def to_the_end(rig, **options):
    """The last result, with a yes to every request, and the calls that it took."""
    rig.calls.clear()
    try:
        with virtual_time():
            result = rig.flow.run(rig.case.task, run_id="x", **options)
            while result.status == "paused":
                result = rig.flow.resume("x", answers={request.id: True for request in result.pending}, **options)
    except RunError as error:
        result = error.result
    return result, Counter((call.name, call.given) for call in rig.calls)


def answers_in(store):
    return sql(store, "SELECT count(*) FROM records WHERE kind NOT IN ('failure', 'answer')")[0][0]


@settings(derandomize=True, database=None, deadline=None, max_examples=CUTS)
@given(flows(approvals=True), st.integers(0, 1000), st.integers(0, 3), st.integers(0, 3))
def test_a_random_flow_cut_at_a_random_commit_ends_as_an_unbroken_run(case, commit, pace, later_pace):
    with tempfile.TemporaryDirectory() as folder:
        whole_store, store = Path(folder, "whole.db"), Path(folder, "cut.db")
        whole, whole_calls = to_the_end(case.build(1), store=whole_store)
        commits = sql(whole_store, f"SELECT count(*) FROM {WORK}")[0][0]

        # From the chosen commit on, SQLite itself refuses every record.
        Flow("pass").run(store=store)
        full = f"new.kind != 'answer' AND (SELECT count(*) FROM {WORK}) >= {commit % max(commits, 1)}"
        sql(store, f"CREATE TRIGGER cut BEFORE INSERT ON records WHEN {full} BEGIN SELECT RAISE(FAIL, 'cut'); END")
        cut, cut_calls = to_the_end(case.build(pace), store=store)
        sql(store, "DROP TRIGGER cut")
        kept = answers_in(store)
        kept_failures = sql(store, f"SELECT count(*) FROM {WORK}")[0][0] - kept
        resumed, calls = to_the_end(case.build(later_pace), store=store)

        assert resumed.status == whole.status
        if whole.status != "completed":
            return  # how far the other lanes got depends on the pace
        assert not commits or isinstance(cut.failure.exception, StoreError)
        assert (resumed.output, resumed.outputs, resumed.failures) == (whole.output, whole.outputs, whole.failures)
        assert (cut_calls + calls).keys() == whole_calls.keys()
        if not whole.failures:  # a failure beside a pause is tried again, since nothing has built on it yet
            assert calls.total() == whole_calls.total() - kept - kept_failures
        assert answers_in(store) == answers_in(whole_store)
        again, calls = to_the_end(case.build(pace), store=store)
        assert (again.outputs, again.failures, calls) == (whole.outputs, whole.failures, {})
