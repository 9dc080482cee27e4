"""Runs that flowgraph 0.1.0 left paused, failed, killed and finished. The oracle is what that release did with them."""

import json
import re
import shutil
import zlib

import pytest

from flowgraph import RunError, limits
from flowgraph.agents import conversation, tool_calls
from flowgraph.agents.prompt import Prompt
from flowgraph.agents.tools import FlowTool, FunctionTool
from flowgraph.blocks import handoff, plan_prompts
from flowgraph.patterns import arrangement, memory
from store import format_1_flows
from store.format_1_flows import World
from store.format_1_runs import EXPECTED, FILE, RUNS, carry_on, run_batch
from store.support import sql

AS_RELEASED = json.loads(EXPECTED.read_text())
# Two runs have tests of their own, since today's rules stop what 0.1.0 would have done next.
UNEDITED = [run_id for run_id in RUNS if run_id not in ("raw killed", "payroll killed with leftovers")]


@pytest.fixture
def store(tmp_path):
    return shutil.copy(FILE, tmp_path / "runs.db")


def check_as_released(run_id, store):
    if run_id.startswith("foreign"):
        pytest.importorskip("langchain_core")
    result, asked = carry_on(run_id, store, world := World())
    expected = AS_RELEASED[run_id]
    assert (result.status, sorted(world.done), result.kept) == (expected["status"], expected["done"], [])
    return world, asked, expected


def refusal(run_id, store, edit, **options):
    """It comes before anything is spent."""
    with pytest.raises(RunError) as raised:
        carry_on(run_id, store, world := World(edit), **options)
    assert world.done == []
    return str(raised.value)


def test_the_store_is_of_format_1_and_has_no_path_of_a_machine(store):
    assert sql(store, "PRAGMA user_version") == [(1,)]
    kinds = {kind for (kind,) in sql(store, "SELECT kind FROM records")}
    assert kinds == {"json", "typed", "turn", "tool", "failure", "inside"}
    assert {status for (status,) in sql(store, "SELECT status FROM runs")} == {
        "completed",
        "failed",
        "paused",
        "running",
    }
    traces = [zlib.decompress(trace) for (trace,) in sql(store, "SELECT trace FROM endings")]
    assert not re.search(rb"/(tmp|home|root|work|Users|var)/|\.py", b"".join([FILE.read_bytes(), *traces]))


@pytest.mark.parametrize("run_id", UNEDITED)
def test_a_run_does_what_it_would_have_done_with_the_same_keys_and_ids(run_id, store):
    world, asked, expected = check_as_released(run_id, store)
    assert (world.keys, asked) == (expected["keys"], expected["asked"])
    result, _ = carry_on(run_id, store, again := World())
    assert (result.status, again.done, result.kept) == ("completed", [], [])


@pytest.fixture
def reworded(monkeypatch):
    """As a later release might word all that it tells a model."""

    def after_init(kind, change):
        init = kind.__init__
        monkeypatch.setattr(kind, "__init__", lambda self, *args: (init(self, *args), change(self))[0])

    def describe(tool):
        tool.description += " Use it well."
        tool.parameters = tool.parameters | {"description": "Its arguments."}

    tagged, error = Prompt._tagged, tool_calls._error
    monkeypatch.setattr(Prompt, "_tagged", lambda self: [p.replace("<", "[") for p in tagged(self)])
    monkeypatch.setattr(tool_calls, "_error", lambda told, cause=None: error(f"Sorry. {told}", cause))
    monkeypatch.setattr(conversation, "_REWORK", "Once more.")
    monkeypatch.setattr(plan_prompts, "_RULES", "Make a plan.")
    monkeypatch.setattr(handoff.Findings, "__str__", lambda self: f"Found {self.data}")
    monkeypatch.setattr(arrangement, "awareness", lambda node: "You are not alone.")
    monkeypatch.setattr(arrangement, "structure", lambda body: "There are steps.")
    monkeypatch.setattr(memory, "as_text", lambda rows: "It went well.")
    for kind in (handoff.HandoffTool, FlowTool, FunctionTool):
        after_init(kind, describe)


@pytest.mark.parametrize(
    "run_id", [r for r in UNEDITED if r.startswith(("desk", "lists", "swarms", "planned", "team"))]
)
def test_no_record_depends_on_todays_wording(run_id, store, reworded):
    check_as_released(run_id, store)


def test_a_limit_on_prompts_that_is_new_stops_only_new_calls(store, monkeypatch):
    monkeypatch.setattr(limits, "repeated_tokens", 0)
    assert check_as_released("lists finished", store)[0].done == []
    with pytest.raises(RunError, match="repeated_tokens"):
        carry_on("lists anew", store, World())
    assert "cannot be shown to a model" in refusal("raw killed", store, "")


def test_a_batch_does_only_its_failed_task(store):
    results = run_batch(store, world := World())
    assert ([result.status for result in results], world.done) == (["completed"] * 4, ["pay cy", "mail"])


def test_a_batch_whose_step_was_mended_pays_no_row_twice(store):
    results = run_batch(store, world := World("comment"))
    assert ([result.kept for result in results], world.done) == ([["pay"]] * 4, ["pay cy", "mail"])


def test_cached_replies_are_found_though_the_prompts_differ(store):
    flow, task, options = format_1_flows.lists(world := World())
    flow.run(task, cache=store, **options)
    assert [done for done in world.done if "turn" in done] == []


@pytest.mark.parametrize(
    ("run_id", "edit", "kept"),
    [
        ("payroll failed", "comment", ["pay"]),
        ("payroll failed", "try", ["pay"]),
        ("once paused", "comment", ["pay"]),
        ("once killed after paying", "comment", ["pay"]),
        ("once killed after paying", "prompt", ["writer"]),
        ("desk failed", "comment", ["refund"]),
        ("desk failed", "prompt", ["clerk"]),
    ],
)
def test_an_edit_keeps_the_effects_whose_records_are_certain(run_id, edit, kept, store):
    flow, task, options = getattr(format_1_flows, run_id.split()[0])(world := World(edit))
    answers = {"sign": True} if run_id == "once paused" else None
    result = flow.run(task, store=store, run_id=run_id, answers=answers, **options)
    assert result.kept == kept
    assert {done for done in world.done if "turn" not in done} <= set(AS_RELEASED[run_id]["done"])
    if edit != "try":  # a key of 0.1.0 covers the blocks around its step
        assert world.keys.items() <= AS_RELEASED[run_id]["keys"].items()


def test_rows_that_were_paid_before_an_edit_under_the_old_release_are_not_paid_again(store):
    result, _ = carry_on("payroll killed with leftovers", store, world := World())
    assert (result.status, world.done, result.kept) == ("completed", [], ["pay"])


@pytest.mark.parametrize(("edit", "kept"), [("prompt", ["clerk"]), ("comment", ["refund"])])
def test_an_edit_during_a_pause_keeps_the_answer_and_the_key(edit, kept, store):
    flow, task, options = format_1_flows.desk(world := World(edit))
    expected = AS_RELEASED["desk paused"]
    result = flow.run(task, store=store, run_id="desk paused", answers={expected["asked"][0]: True}, **options)
    assert (world.done, result.kept) == (["refund 5", "clerk turn 1"], kept)
    assert world.keys["refund 5"] == expected["keys"]["refund 5"]


def test_work_that_was_in_flight_keeps_its_key_when_its_input_is_edited(store):
    carry_on("once killed", store, world := World("prompt"))
    assert world.keys["pay a new draft"] == AS_RELEASED["once killed"]["keys"]["pay a draft"]


@pytest.mark.parametrize(
    ("run_id", "edit", "effect"),
    [
        ("payroll finished", "comment", "pay"),
        ("payroll finished", "try", "pay"),
        ("once finished", "prompt", "pay"),
        ("desk finished", "comment", "refund"),
        ("desk finished", "prompt", "refund"),
    ],
)
def test_an_edit_to_a_finished_run_is_refused_and_can_be_taken_back(run_id, edit, effect, store):
    assert re.search(f"An edit or a retry reaches .*'{effect}'", refusal(run_id, store, edit))
    check_as_released(run_id, store)


def test_redo_does_an_edited_effect_again_and_asks_again(store):
    _, asked = carry_on("once finished", store, world := World("prompt"), redo=["pay", "mail"])
    assert (world.done, len(asked)) == (["writer turn 0", "pay a new draft", "mail"], 1)


@pytest.mark.parametrize(
    ("run_id", "edit", "effect"),
    [
        ("payroll killed", "comment", "pay"),
        ("payroll killed", "try", "pay"),
        ("once paused", "name", "pay"),
        ("nested failed", "comment", "pay"),
        ("nested killed", "comment", "pay"),
    ],
)
def test_an_effect_that_cannot_be_matched_is_refused_until_the_edit_is_taken_back(run_id, edit, effect, store):
    for _ in range(2):
        assert re.search(f"'{effect}' has already had its effect under flowgraph 0.1", refusal(run_id, store, edit))
    check_as_released(run_id, store)


def test_redo_lets_an_effect_that_cannot_be_matched_run(store):
    carry_on("payroll killed", store, world := World("comment"), redo=["pay"])
    assert world.done == ["pay ann", "pay bob", "pay cy", "pay di", "mail"]


def test_after_one_resume_a_comment_is_no_edit(store):
    with pytest.raises(RunError, match="pay di went wrong"):
        carry_on("payroll killed", store, World(fail_at="pay di"))
    result, _ = carry_on("payroll killed", store, world := World("comment"))
    assert (world.done, result.kept) == (["pay di", "mail"], [])


def test_a_caught_failure_is_replayed_and_can_be_retried(store):
    result, _ = carry_on("nested finished", store, World())
    assert [(f.step, f.error) for f in result.failures] == [("shaky", "LookupError: no luck")] * 2
    carry_on("lists killed", store, world := World(), retry_failed=True)
    assert [done for done in world.done if done.startswith(("split", "judge"))] == ["split 2"]
