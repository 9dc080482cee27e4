import asyncio
import contextvars
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from flowgraph import Agent, Approval, Context, Flow, ModelError, RunError, SetupError, limits, step
from flowgraph.testing import ScriptedModel, call_tool, run_in_virtual_time, virtual_time
from helpers import Gauge, agents


def boom(value):
    raise ValueError("boom")


def test_a_join_runs_once_after_both_and_sees_both_in_written_order():
    model = ScriptedModel({"b": "slow", "c": "quick"}, latency={"b": 0.05})
    result = Flow("a -> b, c -> d", agents("a b c d")).run("T", model=model)
    [prompt] = model.prompts("d")
    assert prompt.index("slow") < prompt.index("quick")
    assert "slow" not in model.prompts("c")[0]
    assert (str(result), result.status, result.usage.calls) == ("d's answer", "completed", 4)


def test_lanes_do_not_wait_for_each_other():
    released = threading.Event()
    steps = {"slow": lambda: released.wait(10), "quick": lambda: 1, "release": released.set}
    assert Flow("slow, (quick -> release)", steps).run().output == [True, None]


def test_three_samples_reach_the_judge():
    model = ScriptedModel({"a": ["one", "two", "three"]})
    Flow("a, a, a -> judge", agents("a judge")).run("T", model=model)
    assert all(word in model.prompts("judge")[0] for word in ("one", "two", "three"))


@pytest.mark.parametrize("value", [None, "", 0, False, [], "{item} -> name: x\n" * 60_000], ids=lambda v: repr(v)[:9])
def test_any_value_is_passed_on_whole(value):
    flow = Flow("give -> take", {"give": lambda: value, "take": lambda got, *, give: [got, give]})
    assert flow.run().outputs == {"give": value, "take": [value, value]}


def test_a_name_means_its_last_written_ancestor():
    flow = Flow(
        "up -> up -> read -> up", {"up": lambda n: n + 1, "read": lambda *, up, task, other=5: up * 10 + task + other}
    )
    assert flow.run(0).outputs == {"up": 26, "read": 25}


def test_a_failure_keeps_what_was_in_flight_and_starts_nothing_new():
    async def fail():
        raise ValueError("boom")

    model = ScriptedModel(latency=0.05)
    with pytest.raises(RunError, match="Step 'fail' failed: ValueError: boom") as caught:
        Flow("fail, (a -> b)", [fail, *agents("a b")]).run("T", model=model)
    error = caught.value
    assert (error.step, type(error.__cause__), error.result.status) == ("fail", ValueError, "failed")
    assert error.result.outputs == {"a": "a's answer"}
    assert dict(error.result.graph.nodes(data="status")) == {"fail": "failed", "a": "completed", "b": "skipped"}


@pytest.mark.parametrize("error", [StopIteration(), SystemExit(3), asyncio.CancelledError()], ids=repr)
def test_odd_exceptions_are_failures_too(error):
    def fail():
        raise error

    with pytest.raises(RunError, match="Step 'fail' failed"):
        Flow("fail", [fail]).run(timeout=5)


def test_a_function_is_retried():
    outcomes = [ValueError(), ValueError(), "third"]

    @step(retries=2)
    def flaky():
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    events = list(Flow("flaky", [flaky]).stream())
    assert [event.type for event in events].count("retry") == 2
    assert events[-1].result.output == "third"


def test_concurrency_holds_over_all_nesting():
    gauge = Gauge()
    inner = Flow("each(4) { work }", {"work": gauge})
    flow = Flow("each(3) { inner, calls }", {"inner": inner, "calls": lambda: inner.run().output})
    assert flow.run(concurrency=3).output == [[[0, 1, 2, 3]] * 2] * 3
    assert gauge.peak == 3
    gauge.peak = 0
    flow.run(concurrency=1)
    assert gauge.peak == 1


def test_an_inner_run_keeps_its_own_concurrency():
    gauge = Gauge()
    inner = Flow("each(8) { work }", {"work": gauge})
    Flow("calls", {"calls": lambda: inner.run(concurrency=2).output}).run()
    assert gauge.peak == 2


def test_sync_functions_are_not_capped_by_a_thread_pool():
    barrier = threading.Barrier(64, timeout=20)
    assert len(Flow("each(64) { meet }", {"meet": lambda: barrier.wait()}).run(concurrency=64).output) == 64


def test_a_timeout_cancels_what_is_in_flight():
    gauge = Gauge(60)
    with pytest.raises(RunError, match=r"timeout of 0\.05 s") as caught:
        Flow("first -> each(40) { work }", {"first": lambda: 1, "work": gauge}).run(timeout=0.05)
    assert (caught.value.result.status, gauge.now) == ("cancelled", 0)
    assert gauge.calls <= 16


def test_a_step_timeout_can_be_caught():
    result = Flow("try { work } else { pass }", {"work": Gauge(60)}).run("T", step_timeout=0.02)
    assert result.output == "T"
    assert "step_timeout" in result.failures[0].error


def test_a_steps_clock_stands_still_while_it_waits_for_a_slot():
    inner = Flow("work", {"work": Gauge(0.05)})

    async def calls(value):
        return (await inner.arun(value)).output

    with virtual_time():
        assert Flow("each(30) { calls }", [calls]).run(concurrency=1, step_timeout=1).output == list(range(30))


def test_a_function_that_is_left_behind_starts_nothing_new():
    model, go, done = ScriptedModel(), threading.Event(), threading.Event()

    def late():
        go.wait(10)
        try:
            Agent(name="a", model=model).run("T")
        finally:
            done.set()

    with virtual_time():
        with pytest.raises(RunError):
            Flow("late", [late]).run(timeout=0.2)
        go.set()
        assert done.wait(10)
    assert model.requests == []


def test_targets_run_only_what_they_need():
    result = Flow("a -> b, c -> d", agents("a b c d")).run("T", model=ScriptedModel(), targets=["b"])
    assert (list(result.outputs), result.output, result.status) == (["a", "b"], "b's answer", "completed")


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"concurency": 2}, "Did you mean 'concurrency'"),
        ({"concurrency": 0}, "at least 1"),
        ({"timeout": -1}, "above 0"),
        ({"targets": ["bb"]}, "Did you mean 'b'"),
        ({"history": "hello"}, "list of messages"),
        ({"images": ["missing.png"]}, "missing.png"),
    ],
)
def test_bad_options_are_refused_before_any_call(options, says):
    model = ScriptedModel()
    with pytest.raises((TypeError, ValueError), match=says):
        Flow("a -> b", agents("a b", model=model)).run("T", **options)
    assert model.requests == []


def test_a_missing_key_for_the_last_step_is_found_before_the_first():
    model = ScriptedModel()
    with pytest.raises(SetupError, match=r"'b'.*gpt-4o-mini.*OPENAI_API_KEY"):
        Flow("a -> b", [Agent(name="a", model=model), Agent(name="b", model="gpt-4o-mini")]).run("T")
    assert model.requests == []


def test_context_carries_deps_and_a_key_for_each_item():
    def who(context: Context, item):
        return context.deps, context.run_id, context.key, item

    rows = Flow("each(task) { who }", [who]).run([7, 7], deps="db", run_id="r").output
    assert [(deps, run_id, item) for deps, run_id, _, item in rows] == [("db", "r", 7)] * 2
    assert rows[0][2] != rows[1][2]


def test_history_is_the_next_turn():
    model = ScriptedModel(["Paris", "2 million"])
    flow = Flow("a", agents("a", model=model))
    second = flow.run("How large?", history=json.loads(json.dumps(flow.run("Capital of France?").history)))
    assert [message["content"] for message in second.history] == [
        "Capital of France?",
        "Paris",
        "How large?",
        "2 million",
    ]
    assert "Paris" in model.prompts()[1]


def test_runs_from_many_threads_see_nothing_of_each_other():
    model = ScriptedModel(lambda request: request.prompt, latency=0.001)
    flow = Flow("a -> each(2) { b } -> c", agents("a b c", model=model))
    with ThreadPoolExecutor(50) as pool:
        results = list(pool.map(flow.run, [f"<{n}>" for n in range(50)]))
    for n, result in enumerate(results):
        assert [other for other in range(50) if f"<{other}>" in result.output] == [n]
        assert result.usage.calls == 4


USER = contextvars.ContextVar("user", default=None)


@pytest.mark.parametrize("how", ["sync", "async", "sync inside async", "asyncio.run inside sync"])
def test_a_run_inside_a_step_joins_the_outer_one(how):
    model = ScriptedModel()
    agent = Agent(name="inner", model=model)

    async def awaits():
        return await agent.arun(USER.get()), await agent.arun("again")

    async def blocks():
        return agent.run(USER.get()), agent("again")

    calls = {
        "sync": lambda: (agent.run(USER.get()), agent("again")),
        "async": awaits,
        "sync inside async": blocks,
        "asyncio.run inside sync": lambda: asyncio.run(awaits()),
    }[how]
    flow = Flow("calls", {"calls": calls})
    USER.set("someone")
    events = list(flow.stream(concurrency=1))
    assert events[-1].result.usage.calls == 2
    assert {event.step for event in events if event.type == "token"} == {"inner"}
    assert model.prompts()[0] == "someone"
    with pytest.raises(RunError, match="max_calls=1") as caught:
        flow.run(max_calls=1)
    assert (caught.value.result.usage.calls, caught.value.result.stop_reason) == (1, "max_calls")


def test_run_works_where_a_loop_is_running_and_context_variables_do_not_leak_between_steps():
    async def changes():
        USER.set("changed")

    model = ScriptedModel({"a": [call_tool("whoami"), "done"]})

    def whoami():
        return USER.get()

    async def main():
        USER.set("caller")
        return Flow("changes -> a, whoami", [changes, whoami, Agent(name="a", model=model, tools=[whoami])]).run("T")

    assert asyncio.run(main()).outputs["whoami"] == "caller"
    assert model.requests[-1].messages[-1]["content"] == "caller"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_run_works_after_fork():
    flow = Flow("up", {"up": lambda n: n + 1})
    flow.run(0)
    if (child := os.fork()) == 0:
        signal.alarm(20)
        os._exit(flow.run(6).output)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


@pytest.mark.parametrize("text", ["each(9, on_error=skip) { a }", "try { a -> a -> a -> a } else { pass }"])
def test_no_block_catches_a_spent_budget(text):
    flow = Flow(text, agents("a", model=ScriptedModel(cost=0.5)))
    for options in ({"max_calls": 3}, {"max_cost": 1.5, "concurrency": 1}):
        with pytest.raises(RunError, match=next(iter(options))) as caught:
            flow.run("T", **options)
        assert (caught.value.result.usage.calls, caught.value.result.usage.cost) == (3, 1.5)


def test_max_cost_is_refused_for_an_unknown_price():
    model = ScriptedModel(cost=None)
    flow = Flow("a", agents("a", model=model))
    with pytest.raises(SetupError, match="price of scripted is unknown"):
        flow.run("T", max_cost=1)
    assert model.requests == []
    assert flow.run("T").usage.cost is None


def test_a_failure_does_not_wait_out_another_steps_back_off():
    model = ScriptedModel(ModelError("busy", retryable=True, status=503, retry_after=500))
    with pytest.raises(RunError, match="boom"):
        Flow("a, (wait -> boom)", {"a": Agent(name="a", model=model), "wait": Gauge(), "boom": boom}).run(
            "T", timeout=20
        )
    assert len(model.requests) == 1


def test_limits_at_run_time(monkeypatch):
    def again(value):
        return flow.run(value).output

    flow = Flow("try { again } else { pass }", [again])
    with pytest.raises(RunError, match="nests too deeply"):
        flow.run("T")
    monkeypatch.setattr(limits, "nodes", 500)
    with pytest.raises(RunError, match="too many nodes"):
        Flow("each(100, on_error=skip) { each(100) { pass } }").run()


def test_map_keeps_order_shares_concurrency_and_isolates_failures():
    gauge = Gauge()
    flow = Flow("work, work -> check", {"work": gauge, "check": lambda pair: 12 // pair[0]})
    results = flow.map([1, 2, 0, 3, 4, 6], concurrency=3)
    assert [result.output for result in results] == [12, 6, None, 4, 3, 2]
    assert (results[2].status, results[2].failures[0].step, gauge.peak) == ("failed", "check", 3)
    assert flow.map([]) == []


def test_map_has_one_budget():
    results = Flow("a", agents("a", model=ScriptedModel())).map(["T"] * 5, max_calls=2)
    assert [result.status for result in results] == ["completed"] * 2 + ["failed"] * 3


def test_events_say_which_step_and_which_item():
    flow = Flow("each(2) { a }", agents("a", model=ScriptedModel("x y")))

    async def collect():
        return [event async for event in flow.astream("T")]

    for events in (list(flow.stream("T")), asyncio.run(collect())):
        own = [(event.type, event.text or event.output) for event in events if event.path == (1,)]
        assert own == [("step_start", None), ("token", "x "), ("token", "y"), ("step_end", "x y")]
        assert (events[-1].type, events[-1].result.output) == ("run_end", ["x y", "x y"])


def test_a_stream_that_fails_raises_after_its_events():
    seen = []
    with pytest.raises(RunError, match="boom"):
        for event in Flow("boom", [boom]).stream():
            seen.append((event.type, event.error))
    assert seen == [("step_start", None), ("step_end", "ValueError: boom")]


def test_leaving_a_stream_cancels_the_run():
    gauge = Gauge(60)
    flow = Flow("each(40) { work }", {"work": gauge})
    for event in flow.stream():
        if event.step == "work":
            break
    assert (gauge.now, gauge.calls <= 16) == (0, True)

    async def leave():
        async for event in flow.astream():
            if event.step == "work":
                break
        async with asyncio.timeout(10):
            while gauge.now:
                await asyncio.sleep(0.01)

    asyncio.run(leave())
    assert gauge.calls <= 32


def test_a_slow_reader_holds_the_run_back():
    model = ScriptedModel("word " * 1000)
    stream = Flow("each(500) { a }", agents("a", model=model)).stream("T")
    next(stream)
    time.sleep(0.3)
    assert len(model.requests) < 40
    stream.close()


CTRL_C = """
import asyncio, time
from flowgraph import Flow

async def waits():
    print("started", flush=True)
    await asyncio.sleep(600)

flow = Flow("waits, sleeps -> never", {"waits": waits, "sleeps": lambda: time.sleep(600), "never": print})
try:
    %s
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.parametrize("call", ["flow.run()", "flow.map([1])", "list(flow.stream())", "asyncio.run(flow.arun())"])
def test_ctrl_c_ends_the_process_quietly(call):
    command = [sys.executable, "-c", CTRL_C % call]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        assert process.stdout.readline() == "started\n"
        process.send_signal(signal.SIGINT)
        try:
            assert process.communicate(timeout=20) == ("interrupted\n", "")
        finally:
            process.kill()


def test_a_tasks_timeout_does_not_count_its_wait_behind_others():
    def seconds_of(task):
        return Gauge(task)(task)

    with virtual_time():
        results = Flow("each(task) { wait }", {"wait": seconds_of}).map(
            [[1] * 8] * 2 + [[60]], concurrency=2, timeout=6
        )
    assert [result.status for result in results] == ["completed", "completed", "cancelled"]


def test_a_run_error_can_be_sent_to_another_process():
    with pytest.raises(RunError) as caught:
        Flow("boom", [boom]).run()
    sent = pickle.loads(pickle.dumps(caught.value))
    assert (str(sent), sent.step) == (str(caught.value), "boom")


def test_an_approval_can_show_an_earlier_output():
    steps = {"writer": lambda: "draft", "critic": lambda: True, "ok": Approval("ok", of="writer")}
    flow = Flow("loop(until=critic, max=2) { writer -> critic } -> ok", steps)
    assert flow.run(store=True, run_id="r").pending[0].input == "draft"
    assert flow.resume("r", answers={"ok": True}).output == "draft"


def test_waiting_for_a_slow_reader_is_not_the_steps_time():
    flow = Flow("a", agents("a", model=ScriptedModel("word " * 5000)))

    async def read_slowly():
        async for event in flow.astream("T", step_timeout=5):
            await asyncio.sleep(1)
            last = event
        return last.result.status

    assert run_in_virtual_time(read_slowly()) == "completed"
