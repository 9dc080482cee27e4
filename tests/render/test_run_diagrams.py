import pandas as pd
import pytest
from hypothesis import given, settings

from drawings import AWKWARD, arrows, boxes, nodes, ran, shown
from flowgraph import Agent, Approval, Flow, SetupError, Swarm
from flowgraph.render.drawable import TracedRun
from flowgraph.testing import ScriptedModel, call_tool, flows, handoff, http_status
from helpers import agents, schema
from store.support import stored_run


def diamond(**options):
    model = ScriptedModel(latency={"a": 1, "b": 2, "c": 5, "d": 1}, cost=0.25)
    return ran(Flow("a -> b, c -> d", agents("a b c d")), model=model, **options)


def test_a_node_shows_status_time_tokens_and_cost():
    result = diamond()
    tokens = result.graph.nodes["c"]["usage"].total_tokens
    assert boxes(result)["c"] == ["✓ done · 5.0 s", f"{tokens} tokens · $0.2500"]
    assert f"completed · 7.0 s · 4 calls · {result.usage.total_tokens} tokens · $1.00" in result.to_svg()


def test_an_unknown_price_is_not_drawn_as_free():
    assert boxes(ran(Flow("a", agents("a")), model=ScriptedModel(cost=None)))["a"][1].endswith("cost unknown")


def test_the_critical_path_is_thick():
    result = diamond()
    assert {name for name, look in nodes(result).items() if float(look.get("penwidth") or 0) > 2} == {"a", "c", "d"}
    assert {ends for ends, look in arrows(result).items() if float(look.get("penwidth") or 0) > 2} == {
        ("a", "c"),
        ("c", "d"),
    }


def test_the_critical_path_follows_one_item_through_a_pipeline():
    seconds = {("a", 0): 5, ("b", 1): 9}
    model = ScriptedModel(latency=lambda request: seconds.get((request.agent, *request.path), 1))
    result = ran(Flow("each(task) { a } -> each(a) { b } -> c", agents("a b c")), ["x", "y", "z"], model=model)
    path = [row for row in result.rows() if row["critical"]]
    assert [(row["step"], row["path"]) for row in path] == [("a", (1,)), ("b", (1,)), ("c", ())]
    assert sum(row["seconds"] for row in path) == pytest.approx(result.seconds)


def test_a_failure_shows_its_error_once_and_what_did_not_run():
    result = ran(Flow("loop(max=2) { a } -> b", agents("a b")), model=ScriptedModel({"a": http_status(400)}))
    assert boxes(result)["a"][0].startswith("✗ failed")
    assert boxes(result)["b"] == ["– not run"]
    assert result.to_dot().count("HTTP 400") == 1


def test_a_block_that_fails_by_itself_says_why():
    flow = Flow("loop(until=a.ok, max=2) { a }", agents("a", output=schema(ok=bool)))
    said = " ".join(boxes(ran(flow, model=ScriptedModel({"a": {"ok": False}})), "cluster")["loop"])
    assert "failed · 2 rounds" in said
    assert "did not hold" in said


def test_a_block_that_fails_for_many_items_lists_them():
    flow = Flow("each(4, on_error=skip) { loop(until=a.ok, max=1) { a } }", agents("a", output=schema(ok=bool)))
    assert "• loop[3] 3" in boxes(ran(flow, model=ScriptedModel({"a": {"ok": False}})))["✗ 4 failed"]


def test_3000_items_fold_into_one_node_and_failed_ones_stay_visible():
    async def check(item):
        if item in ("row 7", "row 2999"):
            raise ValueError("bad row")

    result = Flow("each(task, on_error=skip) { check }", [check]).run([f"row {n}" for n in range(3000)])
    drawn = boxes(result)
    assert drawn["check"][:2] == ["✓ 2,998 done", "✗ 2 failed"]
    assert drawn["✗ 2 failed"] == ["ValueError: bad row", "• check[7] row 7", "• check[2999] row 2999"]
    assert len(drawn) == 2


def test_many_failures_are_counted():
    result = Flow("each(500, on_error=skip) { f }", {"f": lambda number: int(f"x{number}")}).run()
    listed = boxes(result)["✗ 500 failed"]
    assert listed[-1] == f"and {500 - sum(line.startswith('•') for line in listed)} more"


def test_a_narrow_fan_out_shows_each_item_and_a_wide_one_can():
    flow = Flow("each(task) { a }", agents("a"))
    assert sorted(lines[1] for lines in shown(ran(flow, ["x", "y"], model=ScriptedModel()))) == ["item: x", "item: y"]
    assert len(shown(ran(flow, list(range(30)), model=ScriptedModel()), fold=False)) == 30


def test_a_failed_step_stays_out_of_a_folded_chain():
    async def count(number):
        return number + 1 if number != 700 else 1 / 0

    drawn = shown(ran(Flow(" -> ".join(["count"] * 1000), [count]), 0))
    assert len(drawn) < 15
    assert sum("ZeroDivisionError" in " ".join(lines) for lines in drawn) == 1


def test_a_route_shows_the_arm_taken_among_the_others():
    result = ran(Flow("route(task) { x => a; y => b -> c; else => d }", agents("a b c d")), "x", model=ScriptedModel())
    assert {look["label"]: look.get("style", "") for look in arrows(result).values()} == {
        "x": "", "y": "dotted", "else": "dotted",
    }  # fmt: skip


def test_a_swarm_shows_the_handoffs_taken_in_order():
    model = ScriptedModel({"a": [handoff("c"), "done"], "c": handoff("b"), "b": handoff("a")})
    result = ran(Swarm(agents("a b c idle")), model=model)
    labels = {"".join(ends): look["label"] for ends, look in arrows(result).items()}
    assert labels == {"ac": "handoff 1", "cb": "handoff 2", "ba": "handoff 3"}
    assert boxes(result)["idle"] == ["– not run"]


def test_a_plan_runs_between_the_leads_two_turns():
    plan = {"phases": [{"title": "p", "steps": [{"id": name, "agent": "w", "prompt": "go"} for name in "xy"]}]}
    result = ran(Flow("plan(lead, w)", agents("lead w")), model=ScriptedModel({"lead": [plan, "done"]}))
    assert set(arrows(result)) == {("lead", "x"), ("lead", "y"), ("x", "lead"), ("y", "lead")}
    assert [lines[1] for lines in shown(result) if lines[0] == "lead"] == ["writes a plan", "answers"]


def test_a_flow_called_as_a_tool_is_drawn_beside_its_caller():
    boss = Agent(name="boss", tools=[Flow("a -> b", agents("a b"), name="inner")])
    result = ran(Flow("boss", [boss]), model=ScriptedModel({"boss": [call_tool("inner", request="go"), "done"]}))
    assert arrows(result)["boss", "a"]["label"] == "calls"
    assert "1 tool call" in boxes(result)["boss"]


def test_a_paused_run_shows_what_waits_and_a_resumed_one_what_was_replayed():
    flow, model = Flow("a -> ok -> b", [*agents("a b"), Approval("ok")]), ScriptedModel()
    paused = flow.run("task", model=model, store=True)
    assert boxes(paused)["ok"] == ["‖ awaits approval"]
    assert "replayed" in boxes(flow.resume(paused.run_id, answers={"ok": True}, model=model))["a"]


def test_a_run_that_was_refused_can_still_be_seen():
    with pytest.raises(SetupError) as refused:
        Flow("ok", [Approval("ok")]).run()
    assert "failed" in refused.value.result.to_svg()
    assert "Step 'ok' failed" in refused.value.result.to_html()


def test_a_stored_run_is_seen_as_the_fresh_one_is():
    result = diamond(store=True)
    stored = TracedRun(stored_run(True, result.run_id)["trace"])
    assert (stored.to_dot(), stored.rows(), stored.to_html()) == (result.to_dot(), result.rows(), result.to_html())


@pytest.mark.parametrize("error", [*AWKWARD, "\x1b[2J\x00\ud800"])
def test_an_error_stays_text(error):
    def fail():
        raise ValueError(error)

    expected = error if error in AWKWARD else r"\x1b[2J\x00\ud800"
    assert " ".join(boxes(ran(Flow("fail", [fail])))["fail"][1:]) == f"ValueError: {expected}"


def test_waits_are_refused_for_a_run():
    with pytest.raises(ValueError, match="for a flow"):
        diamond().to_dot(waits=True)


def test_rows_add_up_to_the_runs_usage():
    model = ScriptedModel({"b": [http_status(500), "ok"]}, cost=0.5)
    result = ran(Flow("a -> each(task) { loop(max=2) { b } }", agents("a b")), ["x", "y"], model=model)
    table = pd.DataFrame(result.rows())
    assert table[["calls", "total_tokens", "cost"]].sum().tolist() == [6, result.usage.total_tokens, result.usage.cost]
    assert table.query("step == 'b'")["item"].tolist() == ["x", "x", "y", "y"]
    assert table["retries"].sum() == 1
    assert table["key"].is_unique


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(flows())
def test_any_flow_and_its_run_can_be_laid_out(case):
    flow = case.build(pace=1).flow
    result = ran(flow, case.task)
    written = {node.name for node in flow.body.walk() if node.step.kind in ("agent", "function")}
    assert written <= set(boxes(flow, waits=True))
    assert {row["step"] for row in result.rows() if row["kind"] in ("agent", "function")} <= set(boxes(result))


def test_a_trace_that_has_its_blocks_heads_only_as_text_is_drawn_the_same():
    text = 'each(task, as=thing, max=9) { loop(max=2, until=none) { a } } -> swarm(a, "b c", entry_point="b c")'
    result = Flow(text, [Agent(name="a"), Agent(name="b c")]).run(["x"], model=ScriptedModel())
    steps = [{name: value for name, value in step.items() if name != "heading"} for step in result.trace["steps"]]
    drawn = TracedRun(result.trace | {"steps": steps}).to_mermaid()
    assert drawn == result.to_mermaid()
    assert all(words in drawn for words in ("each task", "2 rounds", "b c"))
