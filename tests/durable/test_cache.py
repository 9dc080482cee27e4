import contextvars
import threading
from itertools import count

import pytest

from flowgraph import Agent, Approval, Flow, RateLimit
from flowgraph.testing import ScriptedModel, call_tool, virtual_time
from helpers import agents
from provider import Provider
from store.support import calling


@pytest.fixture
def model():
    """Every reply is another sample."""
    numbers = count()
    return ScriptedModel(lambda _: f"sample {next(numbers)}", cost=1.0)


@pytest.mark.parametrize(
    "text", ["each(5) { judge }", "judge, judge, judge, judge, judge", "each(5) { inner }", "five", "each(5) { apart }"]
)
def test_five_judges_stay_five(text, model, store):
    judge = Agent(name="judge", model=model, prompt="Judge.")
    steps = {
        "judge": judge,
        "inner": Flow("judge", [judge]),
        "five": lambda: [judge.run("same") for _ in range(5)],
        "apart": lambda: judge.run("same", store=store),
    }
    first, again = (Flow(text, steps).run("task", cache=True, concurrency=1) for _ in range(2))
    assert len(set(first.output)) == len(model.requests) == 5
    assert (again.output, again.usage.calls, again.usage.cost) == (first.output, 0, 0)


def test_equal_tasks_of_a_map_stay_separate_samples(model):
    flow = Flow("a", agents("a", model=model))
    first, again = ([r.output for r in flow.map(["same"] * 5, cache=True, concurrency=1)] for _ in range(2))
    assert first == again and len(set(first)) == 5
    assert flow.run("same", cache=True).output == first[0]


def test_nothing_is_reused_unless_asked(model, store):
    agent = Agent(name="a", model=model)
    options = [{"cache": store}, {}, {"store": store}, {"cache": True}, {"store": store, "cache": True}]
    assert [agent.run("task", **given)[-1] for given in options] == ["0", "1", "2", "3", "0"]


@pytest.mark.parametrize(
    "change",
    [{"system_prompt": "Be brief."}, {"temperature": 0}, {"max_tokens": 9}, {"options": {"seed": 1}}, {"tools": [abs]}],
    ids=lambda change: next(iter(change)),
)
def test_another_request_is_another_entry(change, model):
    agent = Agent(name="a", model=model)
    assert agent.run("task", cache=True) != agent.replace(**change).run("task", cache=True)


def test_two_servers_with_one_model_name_share_no_replies():
    with Provider("one") as first, Provider("two") as second:
        replies = [Agent(name="a", model="m", base_url=s.url).run("task", cache=True) for s in (first, second, first)]
    assert (replies, len(first.requests)) == (["one", "two", "one"], 1)


def test_tools_run_again_though_the_replies_are_cached():
    readings = iter([20, 20, 25])
    model = ScriptedModel(calling(call_tool("read")))

    def read() -> int:
        return next(readings)

    agent = Agent(name="a", model=model, tools=[read])
    assert [agent.run("task", cache=True) for _ in range(3)] == ["20", "20", "25"]
    assert len(model.requests) == 3


def test_a_cached_reply_is_free_and_a_resume_does_not_need_the_cache(model, stored):
    flow = Flow("a -> ok", [*agents("a", model=model), Approval("ok")])
    flow.run("task", cache=True, store=stored["store"])
    flow.run("task", cache=True, max_calls=0, **stored)
    assert flow.resume("x", stored["store"], {"ok": True}, max_calls=0).output == "sample 0"


def test_one_rate_limit_holds_across_agents_runs_and_threads_and_replays_do_not_count(stored):
    with virtual_time() as clock:
        times = []
        model = ScriptedModel(lambda _: times.append(clock.time()) or "done")
        a, b = agents("a b", model=model, rate_limit=RateLimit(rpm=3))
        for _ in range(3):
            Flow("a -> b", [a, b]).run("task", **stored)
        assert clock.time() < 1
        Flow("a", [a]).map(["p", "q", "r"])
        thread = threading.Thread(target=contextvars.copy_context().run, args=(Flow("each(3) { b }", [b]).run, "task"))
        thread.start()
        thread.join()
    assert [round(time / 60) for time in times] == [0, 0, 0, 1, 1, 1, 2, 2]
