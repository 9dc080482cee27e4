import asyncio
import os
import signal
from functools import partial
from itertools import count

import pytest

from flowgraph import Agent, Approval, Context, Flow, ModelError, RunError, StoreError, step
from flowgraph.testing import ScriptedModel, call_tool, handoff, virtual_time
from helpers import agents, schema
from store.support import asked, calling, echo, output_of, prune, python, sql, stored_run, stored_runs
from store.workloads import workloads


@pytest.mark.parametrize("name", workloads(print))
def test_the_same_call_again_does_no_work(name, stored):
    started = []
    run = workloads(lambda mark, _: started.append(mark))[name]
    first = run(**stored)
    assert started
    started.clear()
    assert run(**stored) == first
    assert started == []


def test_an_error_says_how_to_carry_on_and_usage_counts_only_what_is_spent_now(stored):
    model = ScriptedModel({"a": "A", "b": [ModelError("down"), "B"], "c": "C"})
    flow = Flow("a -> b -> c", agents("a b c", model=model))
    with pytest.raises(RunError, match=r"resume\('x', store=.*runs.db"):
        flow.run("task", **stored)
    asked(model)
    result = flow.resume("x", stored["store"])
    assert (result.outputs, result.usage.calls, asked(model)) == ({"a": "A", "b": "B", "c": "C"}, 2, ["b", "c"])
    assert stored_run(stored["store"])["total_usage"]["calls"] == 4


def test_a_spent_budget_is_carried_on_from(stored):
    model = echo()
    flow = Flow("each(5, on_error=skip) { a }", agents("a", model=model))
    with pytest.raises(RunError, match="max_calls=3"):
        flow.run("task", max_calls=3, **stored)
    result = flow.run("task", max_calls=2, **stored)
    assert (len(model.requests), result.failures, None in result.output) == (5, [], False)


def test_a_timeout_or_a_closed_stream_is_no_stored_failure(stored):
    model = ScriptedModel("done", latency=10)
    flow = Flow("a -> try { b } else { pass } -> c", agents("a b c", model=model))
    with virtual_time():
        with pytest.raises(RunError, match="timeout"):
            flow.run("task", timeout=15, **stored)
        stream = flow.stream("task", **stored)
        next(event for event in stream if (event.type, event.step) == ("step_start", "c"))
        stream.close()
        assert flow.run("task", **stored).failures == []
    assert asked(model)[:4] == ["a", "b", "b", "c"]


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
def test_ctrl_c_says_how_to_carry_on(store):
    code = """
        import asyncio, signal, sys
        from flowgraph import Flow
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def first(): print("first", flush=True)
        async def second(): print("second", flush=True); await asyncio.sleep(float(sys.argv[2]))
        Flow("first -> second", [first, second]).run(store=sys.argv[1], run_id="x")
    """
    process = python(code, store, 600)
    assert [process.stdout.readline(), process.stdout.readline()] == ["first\n", "second\n"]
    process.send_signal(signal.SIGINT)
    assert "resume('x'" in process.communicate(timeout=60)[1]
    assert output_of(python(code, store, 0)) == "second"


def test_a_tool_does_not_run_again_after_the_model_fails_or_the_agent_is_edited(stored):
    sent = []

    def send(to: str, text: str) -> str:
        sent.append(to)
        return "sent"

    def run(*script, prompt="", **options):
        agent = Agent(name="a", system_prompt=prompt, model=ScriptedModel([*script]), tools=[send])
        return agent.run("go", **options, **stored)

    with pytest.raises(RunError):
        run(call_tool("send", to="ops", text="hi"), ModelError("down"))
    assert run("done") == "done"
    assert run(call_tool("send", text="hi", to="ops"), "done again", prompt="Be brief.", redo="send") == "done again"
    assert sent == ["ops"]


def test_a_tool_does_not_run_again_after_the_process_dies(store):
    code = """
        import os, sys
        from flowgraph import Agent
        from flowgraph.testing import ScriptedModel, call_tool
        def send(to: str): print("sent", flush=True)
        def reply(request):
            if len(request.messages) == 1: return call_tool("send", to="ops")
            return os._exit(0) if sys.argv[2] == "die" else "done"
        print(Agent(name="a", model=ScriptedModel(reply), tools=[send]).run("go", store=sys.argv[1], run_id="x"))
    """
    assert [output_of(python(code, store, fate)) for fate in ("die", "live")] == ["sent", "done"]


def test_two_equal_tool_calls_both_run_with_keys_of_their_own(stored):
    keys = []

    def roll(context: Context) -> int:
        keys.append(context.key)
        return len(keys)

    agent = Agent(name="a", model=ScriptedModel(calling(call_tool("roll"), call_tool("roll"))), tools=[roll])
    assert agent.run("go", **stored) == agent.run("go", **stored) == "1 | 2"
    assert len(set(keys)) == 2


def test_context_key_survives_a_resume_and_differs_between_items_and_runs(store):
    keys, down = [], [True]

    async def charge(amount, context: Context):
        keys.append(context.key)
        await asyncio.sleep(0)
        assert not down

    flow = Flow("each(task) { charge }", [charge])
    with pytest.raises(RunError):
        flow.run([5, 5, 7], store=store, run_id="x")
    down.clear()
    flow.resume("x", store)
    flow.run([5, 5, 7], store=store, run_id="y")
    assert keys[:3] == keys[3:6]
    assert len(set(keys)) == 6


def test_an_edit_runs_again_only_the_step_and_what_it_affects(stored):
    model = echo()
    a, b, c, d, e = agents("a b c d e", model=model)
    Flow("a -> b, c; b -> d", [a, b, c, d]).run("task", **stored)
    asked(model)
    b = b.replace(system_prompt="Be brief.")
    Flow("a -> b, c; b -> d", [a, b, c, d]).run("task", **stored)
    assert asked(model) == ["b", "d"]
    Flow("e; a -> b, c; b -> d", [a, b, c, d, e]).run("task", **stored)
    assert asked(model) == ["e"]


def test_an_edit_that_gives_the_same_output_goes_no_further(stored):
    ran = []

    def first():
        ran.append("first")
        return 1

    def second(value):
        ran.append("second")

    for version in (1, 1, 2):
        Flow("first -> second", [step(first, version=version), step(second, pure=True)]).run(**stored)
    assert ran == ["first", "second", "first"]


def test_an_edit_to_source_or_to_a_partial_runs_the_function_again(stored):
    def scale(value, by=1):
        return value * by

    def edited(value, by=1):
        return value * by + 1

    edited.__name__ = "scale"
    versions = [scale, edited, partial(scale, by=3), partial(scale, by=4)]
    assert [Flow("scale", {"scale": step(version, pure=True)}).run(2, **stored).output for version in versions] == [
        2,
        3,
        6,
        8,
    ]


def test_new_and_moved_items_leave_the_others_alone(stored):
    ran = []

    def work(item):
        ran.append(item)
        return f"{item}{len(ran)}"

    def run(rows):
        steps = {"rows": step(lambda: rows, version=str(rows)), "work": work}
        return Flow("rows -> each(rows) { work }", steps).run(concurrency=1, redo="work", **stored).output

    assert run(["a", "b", "a"]) == ["a1", "b2", "a3"]
    assert run(["c", "b", "a", "a", "a"]) == ["c4", "b2", "a1", "a3", "a5"]


def test_the_stored_result_follows_an_edit_that_is_taken_back(stored):
    versions = {number: step(partial(lambda number, _: number, number), pure=True) for number in (1, 2)}
    for number in (1, 2, 1):
        Flow("g", {"g": versions[number]}).run(**stored)
    assert stored_run(stored["store"])["output"] == 1
    assert stored_run(stored["store"])["trace"]["steps"][0]["output"] == 1


class Mailing:
    """A fan-out with an item that fails while `down`, and then a step with an effect."""

    def __init__(self, text="each(task, on_error=skip) { fetch } -> mail -> ok"):
        self.down, self.fetched, self.mails = True, [], []
        self.flow = Flow(
            text, {"letters": lambda text: list(text), "fetch": self.fetch, "mail": self.mail, "ok": Approval("ok")}
        )

    def fetch(self, item):
        self.fetched.append(item)
        if item == "b" and self.down:
            raise OSError("down")
        return item

    def mail(self, rows):
        self.mails.append(rows)


def test_a_skipped_item_is_replayed_so_no_second_mail_goes(stored):
    mailing = Mailing()
    paused = mailing.flow.run(["a", "b"], **stored)
    mailing.down = False
    result = mailing.flow.resume("x", stored["store"], {"ok": True})
    assert (result.status, mailing.mails, sorted(mailing.fetched)) == ("completed", [["a", None]], ["a", "b"])
    assert result.failures == paused.failures
    assert [(f.step, f.item, f.error) for f in result.failures] == [("fetch", "b", "OSError: down")]


def test_retry_failed_tries_only_the_failures_and_what_follows(stored):
    mailing = Mailing("each(task, on_error=skip) { fetch } -> mail")
    mailing.flow.run(["a", "b"], **stored)
    assert len(mailing.flow.resume("x", stored["store"], retry_failed=True, redo="mail").failures) == 1
    mailing.down = False
    assert len(mailing.flow.resume("x", stored["store"]).failures) == 1
    assert mailing.flow.resume("x", stored["store"], retry_failed=True, redo="mail").failures == []
    assert (sorted(mailing.fetched), mailing.mails) == (["a", "b", "b", "b"], [["a", None], ["a", "b"]])


def test_a_failure_that_is_no_longer_caught_is_tried_again(stored):
    Mailing("each(task, on_error=skip) { fetch }").flow.run(["a", "b"], **stored)
    mailing = Mailing("each(task) { fetch }")
    mailing.down = False
    assert mailing.flow.run(["a", "b"], **stored).output == ["a", "b"]
    assert mailing.fetched == ["b"]


def test_an_agent_that_has_since_answered_does_not_fail_again(stored):
    team = agents("a", model=ScriptedModel([ModelError("down"), "fine"]))
    texts = ["each(1, on_error=skip) { a }", "each(1) { a }", "each(1, on_error=skip) { a }"]
    assert [Flow(text, team).run("task", **stored).output for text in texts] == [[None], ["fine"], ["fine"]]


def test_what_was_skipped_inside_a_function_or_a_tool_is_still_listed_after_a_resume(stored):
    mailing = Mailing("letters -> each(letters, on_error=skip) { fetch }")
    calls = call_tool("flow", request="ab") + call_tool("flow", request="ac")
    agent = Agent(name="a", model=ScriptedModel(calling(calls)), tools=[mailing.flow])
    flow = Flow("a, each(2) { inside }", {"a": agent, "inside": lambda: mailing.flow.run("b").output})
    first, again = (flow.run("task", **stored) for _ in range(2))
    assert [(failure.item, failure.path) for failure in first.failures] == [("b", (0, 0)), ("b", (1,)), ("b", (1, 0))]
    assert (again.failures, len(mailing.fetched)) == (first.failures, 6)


def test_a_caught_timeout_and_a_failed_swarm_are_replayed(stored):
    slow = ScriptedModel({"left": handoff("right")}, latency={"a": 100, "right": 100})
    text = "try { a } else { b }, each(2, on_error=skip) { swarm(left, right) }"
    flow = Flow(text, agents("a b left right"))
    quick = ScriptedModel()
    with virtual_time():
        first = flow.run("task", model=slow, step_timeout=5, **stored)
        again = flow.run("task", model=quick, **stored)
    assert len(first.failures) == 3
    assert (again.output, again.failures, quick.requests) == (first.output, first.failures, [])


def test_a_swarm_that_timed_out_and_went_on_gives_the_same_output_again(stored):
    flow = Flow("swarm(left, right, node_timeout=5, on_limit=continue)", agents("left right"))
    script = {"left": handoff("right"), "right": "late"}
    with virtual_time():
        first = flow.run("task", model=ScriptedModel(script, latency={"right": 100}), **stored)
        assert flow.run("task", model=ScriptedModel(script), **stored).output == first.output != "late"


def test_a_reply_that_was_not_accepted_is_asked_for_again(stored):
    model = ScriptedModel(["no", "no", "no", {"ok": True}])
    agent = Agent(name="a", model=model, output=schema(ok=bool))
    with virtual_time(), pytest.raises(RunError):
        agent.run("task", **stored)
    assert agent.run("task", **stored) == {"ok": True}


def test_a_function_that_fails_keeps_the_runs_that_it_started(stored):
    model, down = ScriptedModel(["one", "two", "three", "four"]), [True]
    agent = Agent(name="a", model=model)

    def sample():
        answers = [agent.run("same"), agent.run("same"), Flow("a", [agent]).map(["same"])[0].output]
        assert not down
        return answers

    with pytest.raises(RunError):
        Flow("sample", [sample]).run(**stored)
    down.clear()
    assert Flow("sample", [sample]).run(**stored).output == ["one", "two", "three"]


@pytest.mark.parametrize("other", ["text", {"n": True, "m": 2}, {"n": 1.0, "m": 2}])
def test_the_same_run_id_with_another_task_is_an_error(other, stored):
    model = echo()
    flow = Flow("a", agents("a", model=model))
    flow.run({"n": 1, "m": 2}, **stored)
    with pytest.raises(StoreError, match="another task"):
        flow.run(other, **stored)
    flow.run({"m": 2, "n": 1}, **stored)
    assert asked(model) == ["a"]


def test_resume_names_what_is_missing(store):
    flow = Flow("pass")
    with pytest.raises(StoreError, match="no store at"):
        flow.resume("nightly", store)
    assert not store.exists()
    flow.run(store=store, run_id="nightly")
    next(flow.imap(count(), store=store, run_id="batch"))
    with pytest.raises(StoreError, match="does not have all the tasks"):
        flow.resume("batch", store)
    with pytest.raises(StoreError, match="Did you mean 'nightly'"):
        flow.resume("nightli", store)


def test_resume_keeps_history_targets_and_images(stored, tmp_path, monkeypatch):
    (tmp_path / "dot.gif").write_bytes(b"GIF89a dot")
    monkeypatch.chdir(tmp_path)
    model = echo()
    flow = Flow("a -> b", agents("a b", model=model))
    flow.run("task", history=[{"role": "user", "content": "hi"}], targets="a", images="dot.gif", **stored)
    monkeypatch.chdir(tmp_path.parent)
    assert list(flow.resume("x", stored["store"]).outputs) == ["a"]
    assert asked(model) == ["a"]


def test_resume_does_not_quietly_change_to_another_model(stored):
    own, chosen = ScriptedModel(name="own"), ScriptedModel(name="chosen")
    flow = Flow("a", agents("a", model=own))
    flow.run("task", model=chosen, **stored)
    with pytest.raises(StoreError, match="option model"):
        flow.resume("x", stored["store"])
    flow.resume("x", stored["store"], model=chosen)
    assert (asked(own), asked(chosen)) == ([], ["a"])


def test_map_resumes_task_by_task(stored):
    mailing = Mailing("fetch")
    assert [r.status for r in mailing.flow.map(["a", "b", "a"], **stored)] == ["completed", "failed", "completed"]
    mailing.down = False
    mailing.fetched.clear()
    assert [r.output for r in mailing.flow.map(["c", "a", "a", "b"], **stored)] == ["c", "a", "a", "b"]
    assert sorted(mailing.fetched) == ["b", "c"]


def test_a_task_that_cannot_be_stored_costs_a_map_no_other(stored):
    good, bad = Flow("pass").map([{"age": 3}, {"age": object()}], **stored)
    assert (good.output, bad.status) == ({"age": 3}, "failed")
    assert "type object (at age)" in bad.error


def test_prune_keeps_paused_and_live_runs(store):
    def tidy(_):
        return [prune(store), sorted(run["run_id"] for run in stored_runs(store)), sql(store, "SELECT * FROM texts")]

    Flow("pass").run("long " * 1000, store=store, run_id="done")
    Flow("ok", [Approval("ok")]).run(store=store, run_id="paused")
    assert Flow("tidy", [tidy]).run(store=store, run_id="live").output == [1, ["live", "paused"], []]
