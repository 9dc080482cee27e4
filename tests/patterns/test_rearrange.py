import asyncio
import datetime
import json

import pytest
import yaml

from flowgraph import Agent, AgentRearrange, Approval, BatchError, Flow, RunError
from flowgraph.testing import ScriptedModel, handoff
from helpers import Gauge, agents
from provider import Answer, Provider

SAYS = {"a": "A one", "b": "B two", "c": "C three"}


def rearrange(flow="a -> b, c", model=None, **settings):
    model = model or ScriptedModel(SAYS)
    return AgentRearrange(agents("a b c", model=model), flow, **{"verbose": False, "autosave": False} | settings), model


def test_output_types():
    rows = [{"role": "User", "content": "T"}, *({"role": name, "content": text} for name, text in SAYS.items())]
    slow_b = ScriptedModel(SAYS, latency={"b": 0.02})
    assert rearrange(model=slow_b)[0].run("T") == "User: T\n\na: A one\n\nb: B two\n\nc: C three"
    assert rearrange(output_type="final")[0]("T") == "b: B two\n\nc: C three"
    assert rearrange("a -> b", output_type="final", max_loops=2)[0]("T") == "B two"
    assert rearrange(output_type="list")[0]("T") == rearrange(output_type="dict")[0]("T") == rows
    assert (
        json.loads(rearrange(output_type="json")[0]("T"))
        == yaml.safe_load(rearrange(output_type="yaml")[0]("T"))
        == rows
    )
    with pytest.raises(ValueError, match="output_type"):
        rearrange(output_type="xml")


def test_times_and_ids():
    rows = rearrange(output_type="list", time_enabled=True, message_id_on=True)[0].run("T")
    times = [datetime.datetime.fromisoformat(row["timestamp"]) for row in rows]
    assert times[0] <= times[1] <= times[2]
    assert len({row["message_id"] for row in rows}) == 4


@pytest.mark.parametrize(
    "way",
    [
        lambda s: s.validate_flow(),
        lambda s: s.run("T"),
        lambda s: asyncio.run(s.run_async("T")),
        lambda s: s.batch_run(["T"]),
        lambda s: s.concurrent_run(["T"]),
        lambda s: list(s.run_stream("T")),
        lambda s: s.explain(),
    ],
)
def test_every_way_validates_before_any_call(way):
    system, model = rearrange("a -> b -> x")
    with pytest.raises(ValueError, match=r"Agent 'x' is not registered\."):
        way(system)
    assert model.requests == []


def test_edits_change_later_runs_only():
    system, model = rearrange("a -> b -> d", output_type="final")
    system.add_agent(Agent(name="d", model=model))
    stream = system.run_stream("T")
    next(stream)
    system.set_custom_flow("c")
    system.remove_agent("d")
    assert list(stream)[-1][0] == "d"
    assert system.validate_flow() is True
    assert system.run("T") == "C three"
    for wrong in (lambda: system.remove_agent("d"), lambda: system.add_agents(agents("a")), lambda: rearrange(" ")):
        with pytest.raises(ValueError):
            wrong()


def test_custom_tasks_reach_one_agent_alone():
    system, model = rearrange("a -> b -> c")
    system.run("main task", custom_tasks={"b": "own task"})
    assert [("main task" in p, "own task" in p) for p in model.prompts()] == [
        (True, False),
        (False, True),
        (True, False),
    ]
    with pytest.raises(ValueError, match="'x'"):
        system.run("T", custom_tasks={"x": "y"})


def test_explain(capsys):
    system = AgentRearrange(agents("load tax law tech sum"), "load -> tax, law, tech -> sum")
    assert system.explain() is None
    assert capsys.readouterr().out == system.explain(return_str=True) + "\n"
    assert system.explain(True).splitlines() == [
        "Flow: load -> tax, law, tech -> sum",
        "",
        "Step 1: load            [sequential]",
        "Step 2: tax, law, tech  [parallel, 3 agents]",
        "Step 3: sum             [sequential]",
        "",
        "3 steps, 5 agent invocations across 1 loop(s).",
    ]


def test_team_awareness_is_right_for_each_place():
    system, model = rearrange("a -> b -> c -> a", team_awareness=True)
    assert system.get_agent_sequential_awareness("b") == "Sequential awareness: Agent ahead: a | Agent behind: c"
    assert system.get_sequential_flow_structure().splitlines()[::2][:2] == [
        "Sequential Flow Structure:",
        "Step 2: b (follows: a) (leads to: c)",
    ]
    system.run("T")
    first, last = model.prompts("a")
    assert "awareness: Agent behind: b\n" in first and "awareness: Agent ahead: c\n" in last
    assert "Sequential Flow Structure:" in first


def test_each_pass_sees_the_earlier_ones():
    system, model = rearrange("a -> b", max_loops=2)
    assert system.run("T") == "User: T" + "\n\na: A one\n\nb: B two" * 2
    assert ["B two" in prompt for prompt in model.prompts("a")] == [False, True]


def test_streams():
    system, _ = rearrange("a -> b", max_loops=2)
    assert list(system.run_stream("T")) == [("a", "A "), ("a", "one"), ("b", "B "), ("b", "two")] * 2

    async def events():
        return [event async for event in system.arun_stream("T", with_events=True, custom_tasks={"a": "U"})]

    assert asyncio.run(events())[:4] == [
        {"type": "agent_start", "agent": "a"},
        {"type": "token", "agent": "a", "token": "A "},
        {"type": "token", "agent": "a", "token": "one"},
        {"type": "agent_end", "agent": "a", "output": "A one"},
    ]


def test_batches_keep_order_and_no_other_default_caps_them():
    gauge = Gauge(0.05)
    system, _ = rearrange("a", ScriptedModel(gauge.reply), output_type="final")
    tasks = [str(n) for n in range(80)]
    assert system.batch_run(tasks, batch_size=40) == [f"a on {task}" for task in tasks]
    assert gauge.peak == 40
    gauge.peak = 0
    system.concurrent_run(tasks[:6], max_workers=2)
    assert gauge.peak == 2


def test_a_failed_task_costs_no_other():
    system, _ = rearrange(
        "a", ScriptedModel(lambda r: ValueError("no") if r.prompt == "bad" else "ok"), output_type="final"
    )
    with pytest.raises(BatchError, match="1 of 3") as caught:
        system.batch_run(["x", "bad", "y"])
    assert (caught.value.results, list(caught.value.errors)) == (["ok", None, "ok"], [1])


def test_memory_is_shown_and_added_to():
    class Memory:
        def __init__(self):
            self.added = []

        def add(self, text):
            self.added.append(text)

        def query(self, text):
            return f"recalled for {text}"

    memory = Memory()
    system, model = rearrange("a -> b", memory_system=memory, output_type="final")
    assert system.batch_run(["x", "y"]) == ["B two"] * 2
    assert (
        sorted(("recalled for x" in p, "recalled for y" in p) for p in model.prompts())
        == [(False, True)] * 2 + [(True, False)] * 2
    )
    assert sorted(memory.added) == [f"User: {task}\n\na: A one\n\nb: B two" for task in "xy"]


def test_verbose_writes_to_standard_error_alone(capsys):
    rearrange("a -> b", verbose=True)[0].run("T")
    out, err = capsys.readouterr()
    assert out == "" and "a" in err and "b" in err
    rearrange()[0].run("T")
    assert capsys.readouterr() == ("", "")


def test_an_agent_called_user_is_not_the_task():
    rows = AgentRearrange(agents("User", model=ScriptedModel("hi")), "User", output_type="list").run("T")
    assert [row["role"] for row in rows] == ["User", "User (agent)"]


def test_a_pause_is_never_taken_for_an_answer():
    system = AgentRearrange(
        [*agents("a", model=ScriptedModel("draft")), Approval("ok")], "a -> ok", output_type="final"
    )
    with pytest.raises(RunError, match="waits for approval") as caught:
        system.run("T")
    assert system.resume(caught.value.result.run_id, answers={"ok": True}) == "draft"


def test_as_a_step_it_gives_its_answer():
    system, _ = rearrange("a -> b", name="team")
    assert Flow("team -> size", {"team": system, "size": len}).run("T").outputs == {"team": "B two", "size": 5}


def test_a_list_of_images_has_one_for_each_task():
    system, model = rearrange("a")
    system.batch_run(["x", "y"], img=["https://example.com/x.png", "https://example.com/y.png"])
    sent = {r.prompt: [part["image_url"]["url"][-5:] for part in r.messages[0]["content"][1:]] for r in model.requests}
    assert sent == {"x": ["x.png"], "y": ["y.png"]}
    with pytest.raises(ValueError, match="one for each task"):
        system.batch_run(["x", "y"], img=["https://example.com/x.png"])


@pytest.mark.parametrize(
    ("second", "streamed"), [("one two three four", "one two three four"), ("other", "one two\nother")]
)
def test_pairs_hold_no_text_twice_after_a_retry(second, streamed):
    with Provider(Answer("one two three four", cut="end"), second) as server:
        assert "".join(token for _, token in rearrange("a", server.model)[0].run_stream("T")) == streamed


def test_a_custom_task_reaches_an_agent_that_would_not_read_the_task():
    model = ScriptedModel()
    team = [Agent(name="a", prompt="Go."), Agent(name="b", context="input")]
    AgentRearrange(team, "a -> b").run("T", custom_tasks={"a": "own", "b": "own"}, model=model)
    assert [prompt.count("own") for prompt in model.prompts()] == [1, 1]


def test_custom_tasks_outlast_a_pause():
    model = ScriptedModel()
    system = AgentRearrange([Approval("ok"), *agents("a", model=model)], "ok -> a")
    with pytest.raises(RunError) as caught:
        system.run("main", custom_tasks={"a": "own"})
    system.resume(caught.value.result.run_id, answers={"ok": True})
    assert model.prompts() == ["own"]


def test_a_custom_task_is_resumed_as_it_was_given():
    task = "Read https://example.com/?page_token=abc123 in sk-learn-style"
    model = ScriptedModel()
    flow = AgentRearrange([*agents("a", model=model), Approval("ok")], "a -> ok", verbose=False)
    with pytest.raises(RunError, match="waits for approval"):
        flow.run("T", custom_tasks={"a": task}, run_id="x")
    flow.resume("x", answers={"ok": True})
    assert model.prompts() == [task]


def test_an_unreadable_image_costs_no_other_task():
    flow, _ = rearrange("a", output_type="final")
    with pytest.raises(BatchError, match=r"1 of 3 tasks.*cannot read the file") as raised:
        flow.batch_run(["x", "y", "z"], img=[None, "missing.png", None], batch_size=1)
    assert raised.value.results == ["A one", None, "A one"]
    with pytest.raises(ValueError, match="no API key"):
        flow.batch_run(["x"], img=["https://example.com/a.png"], model="gpt-4o")


def test_a_retry_after_a_tool_call_sends_no_text_twice():
    def look():
        return "seen"

    with Provider(Answer("Let me look. ", [("look", {})]), Answer("a b c d", cut="drop"), "a b c d") as server:
        flow = AgentRearrange([Agent(name="a", model=server.model, tools=[look])], "a", verbose=False)
        assert "".join(token for _, token in flow.run_stream("T")) == "Let me look. a b c d"


def test_each_turn_of_a_swarm_is_a_row():
    flow, _ = rearrange("swarm(a, b)", ScriptedModel({"a": handoff("b", "Yours."), "b": "B two"}))
    assert flow.run("T") == "User: T\n\na: Handed off to b: Yours.\n\nb: B two"


def test_a_pattern_that_holds_itself_is_refused():
    flow = AgentRearrange([], "me", name="me")
    flow.add_agent(flow)
    with pytest.raises(ValueError, match="'me' holds itself"):
        flow.run("T")
