import pytest

from flowgraph import (
    Agent,
    AgentRearrange,
    Approval,
    Flow,
    PhasedFanOutWorkflow,
    Reject,
    RunError,
    SetupError,
    Swarm,
    step,
    tool,
)
from flowgraph.testing import ScriptedModel, call_tool, handoff, virtual_time
from helpers import agents
from store.support import asked, calling, echo, output_of, python


@pytest.fixture
def answer(store):
    return lambda flow, answers, **options: flow.resume("x", store, answers, **options)


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @tool(approval=lambda amount: amount > 100)
    def pay(amount: int, to: str = "shop") -> str:
        paid.append(amount)
        return f"paid {amount}"

    return pay


def payer(pay, *amounts, name="payer"):
    calls = [call_tool("pay", amount=amount) for amount in amounts]
    return Agent(name=name, model=ScriptedModel(calling(sum(calls[1:], calls[0]))), tools=[pay])


def test_two_approvals_wait_at_once_and_each_is_answered_by_itself(stored, answer):
    model = echo()
    flow = Flow(
        "a -> (legal -> b), (money -> c), d", [*agents("a b c d", model=model), *map(Approval, ["legal", "money"])]
    )
    result = flow.run("task", **stored)
    assert (result.status, asked(model)) == ("paused", ["a", "d"])
    assert [(r.step, r.input) for r in result.pending] == [(name, result.outputs["a"]) for name in ("legal", "money")]
    result = answer(flow, {"money": True})
    assert (result.status, [r.step for r in result.pending], asked(model)) == ("paused", ["legal"], ["c"])
    result = answer(flow, {result.pending[0].id: True})
    assert (result.status, result.pending, asked(model)) == ("completed", [], ["b"])


def test_each_item_has_its_own_request_even_if_items_are_equal(stored, answer):
    flow = Flow("each(task) { ok }", [Approval("ok", on_reject="continue")])
    first, second, third = flow.run(["a", "a", "b"], **stored).pending
    with pytest.raises(ValueError, match="names several requests"):
        answer(flow, {"ok": True})
    assert answer(flow, {first.id: True, third.id: Reject("too dear")}).pending == [second]
    assert answer(flow, {"ok": False}).output == [
        {"approved": True, "reason": "", "value": "a"},
        {"approved": False, "reason": "", "value": "a"},
        {"approved": False, "reason": "too dear", "value": "b"},
    ]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"nobody": True}, "not waiting"),
        ({"later": True}, "not waiting"),
        ({7: True}, "not waiting"),
        ({"other": "no"}, "must be True, False or Reject"),
        ({"other": 1}, "must be True, False or Reject"),
        ({"other": Reject}, "must be True, False or Reject"),
    ],
)
def test_one_wrong_answer_stores_none(wrong, message, stored, answer):
    flow = Flow("ok, other -> later", map(Approval, ["ok", "other", "later"]))
    pending = flow.run(**stored).pending
    with pytest.raises(ValueError, match=message):
        answer(flow, {"ok": True} | wrong)
    assert answer(flow, {}).pending == pending


def test_a_request_takes_one_answer(stored, answer):
    flow = Flow("ok", [Approval("ok")])
    (request,) = flow.run(**stored).pending
    with pytest.raises(ValueError, match="two answers"):
        answer(flow, {"ok": True, request.id: False})
    answer(flow, {request.id: False})
    with pytest.raises(ValueError, match="not waiting"):
        answer(flow, {request.id: True})


def test_a_resume_that_fails_can_be_made_again_with_the_same_answers(stored, answer):
    down = [True]
    flow = Flow("ok -> send", {"ok": Approval("ok"), "send": lambda: 1 / (not down)})
    (request,) = flow.run(**stored).pending
    with pytest.raises(RunError):
        answer(flow, {request.id: True})
    down.clear()
    with pytest.raises(ValueError, match="not waiting"):
        answer(flow, {request.id: False})
    assert answer(flow, {request.id: True}).status == "completed"


@pytest.mark.parametrize(
    "text", ["draft -> title -> ok", "draft -> title -> inner", "draft -> each(1) { title -> ok }"]
)
def test_a_changed_draft_is_asked_about_again_though_the_input_is_the_same(text, stored, answer):
    def flow(draft):
        ok = Approval("ok")
        steps = {"draft": step(lambda: draft, version=draft), "title": lambda: "Title", "inner": Flow("ok", [ok])}
        return Flow(text, steps | {"ok": ok})

    (first,) = flow("one").run(**stored).pending
    assert answer(flow("one"), {"ok": True}).status == "completed"
    (second,) = flow("two").run(**stored).pending
    assert second.input == first.input and second.id != first.id
    (third,) = answer(flow("three"), {"ok": True}).pending  # the yes was for a draft that is gone
    with pytest.raises(ValueError, match="not waiting"):
        answer(flow("three"), {second.id: True})
    assert answer(flow("three"), {third.id: True}).status == "completed"


def test_each_round_of_a_loop_asks(stored, answer):
    flow = Flow("loop(until=ok.approved, max=3) { a -> ok }", [*agents("a", model=echo()), Approval("ok", "continue")])
    flow.run("task", **stored)
    (second,) = answer(flow, {"ok": Reject("shorter")}).pending
    assert "shorter" in second.input
    assert answer(flow, {"ok": True}).output["value"] == second.input


def test_a_refusal_stops_what_follows_and_is_not_caught_while_other_lanes_go_on(stored, answer):
    model = echo()
    steps = [*agents("a b c", model=model), Approval("ok"), Approval("other")]
    flow = Flow("try { ok -> a } else { b }; other -> c", steps)
    flow.run("task", **stored)
    result = answer(flow, {"ok": False, "other": True})
    assert (result.status, result.stop_reason, asked(model)) == ("stopped", "rejected", ["c"])
    assert answer(flow, {}, retry_failed=True).status == "stopped"


def test_an_approval_needs_a_store_before_any_call(pay):
    model = echo()
    for guarded in (Approval("b"), payer(pay, 500, name="b")):
        with pytest.raises(SetupError, match="store"):
            Flow("a -> b", [*agents("a", model=model), guarded]).run("task")
    assert asked(model) == []


def test_a_predicate_holds_only_some_calls_and_a_refusal_tells_the_model_why(pay, paid, stored, answer):
    flow = Flow("payer", [payer(pay, 5, 500, 900)])
    result = flow.run("task", **stored)
    ids = {request.input["amount"]: request.id for request in result.pending}
    assert (paid, {(r.step, r.tool) for r in result.pending}) == ([5], {("payer", "pay")})
    assert answer(flow, {ids[500]: True}).status == "paused"
    result = answer(flow, {"pay": Reject("Over budget.")})
    assert result.output == "paid 5 | paid 500 | Error: A person refused this call. Over budget."
    assert paid == [5, 500]


def test_a_predicate_that_raises_keeps_the_tool_from_running(paid, stored):
    @tool(approval=lambda amount: 1 / 0)
    def pay(amount: int):
        paid.append(amount)

    assert payer(pay, 5).run("task", **stored) == "Error: The tool raised ZeroDivisionError."
    assert paid == []


def test_a_yes_covers_one_call(pay, paid, stored, answer):
    model = ScriptedModel(calling(call_tool("pay", amount=500), call_tool("pay", amount=500)))
    flow = Flow("a", agents("a", model=model, tools=[pay]))
    flow.run("task", **stored)
    assert (answer(flow, {"pay": True}).status, paid) == ("paused", [500])


def test_an_edited_tool_does_not_run_again_on_the_old_yes(pay, paid, stored, answer):
    Flow("payer", [payer(pay, 500)]).run("task", **stored)
    answer(Flow("payer", [payer(pay, 500)]), {"pay": True})
    assert Flow("payer", [payer(step(pay, version=2), 500)]).run("task", **stored).status == "paused"
    assert paid == [500]


def test_a_pure_tool_is_asked_about_once_however_fast_its_ancestors_are(pay, paid, stored, answer):
    slow = Agent(name="slow", model=ScriptedModel(latency=10))
    flow = Flow("slow -> payer", [slow, payer(tool(pay, pure=True), 500).replace(prompt="Pay.")])
    with virtual_time():
        flow.run("task", **stored)
        assert answer(flow, {"pay": True}, optimize=False).status == "completed"


def nestings(worker):
    plan = {"phases": [{"title": "p", "steps": [{"id": "s", "agent": "payer", "prompt": "Pay."}]}]}
    lead = Agent(name="lead", model=ScriptedModel(lambda request: plan if request.schema else request.prompt))
    first = Agent(name="first", model=ScriptedModel(handoff("payer")))

    def boss(helper):
        return Agent(name="it", model=ScriptedModel(calling(call_tool(helper.name, request="Pay."))), tools=[helper])

    def in_function():
        try:
            return worker.run("Pay.")
        except Exception:
            return "a pause is no exception"

    async def in_map():
        return (await Flow("payer", [worker]).amap(["Pay."]))[0].output

    return {
        "flow": Flow("payer", [worker]),
        "agent as tool": boss(worker),
        "flow as tool": boss(Flow("payer", [worker])),
        "function": in_function,
        "map in a function": in_map,
        "swarm": Swarm([first, worker]),
        "plan": PhasedFanOutWorkflow(lead_agent=lead, agents=[worker]),
        "rearrange": AgentRearrange([worker], "payer"),
    }


@pytest.mark.parametrize("nesting", nestings(Agent(name="payer")))
def test_a_pause_passes_out_through_any_nesting(nesting, pay, paid, stored, answer):
    flow = Flow("try { it } else { pass }", {"it": nestings(payer(pay, 5, 500))[nesting]})
    assert (flow.run("task", concurrency=1, **stored).status, paid) == ("paused", [5])
    result = answer(flow, {"pay": True}, concurrency=1)
    assert "paid 5 | paid 500" in result.output
    assert (paid, result.failures) == ([5, 500], [])


@pytest.mark.parametrize("nesting", ["plan", "rearrange"])
def test_a_pattern_that_gives_a_bare_answer_raises_when_paused(nesting, pay, paid, stored, answer):
    pattern = nestings(payer(pay, 500))[nesting]
    with pytest.raises(RunError, match="waits for approval of pay") as caught:
        pattern.run("task", **stored)
    answer(pattern.to_flow(), {caught.value.result.pending[0].id: True})
    assert "paid 500" in pattern.run("task", **stored)
    assert paid == [500]


def test_an_agent_run_by_itself_raises_when_paused(pay, stored, answer):
    agent = payer(pay, 500)
    with pytest.raises(RunError, match="waits for approval of pay"):
        agent.run("task", **stored)
    assert answer(Flow("payer", [agent]), {"pay": True}).output == "paid 500"


def test_a_swarm_pauses_and_resumes(pay, stored, answer):
    swarm = nestings(payer(pay, 500))["swarm"]
    assert swarm.run("task", **stored).status == "paused"
    result = answer(swarm, {"pay": True})
    assert (result.output, [turn.node_id for turn in result.node_history]) == ("paid 500", ["first", "payer"])


def test_the_paused_tasks_of_a_map_are_answered_one_by_one(stored):
    model = echo()
    flow = Flow("a -> ok -> b", [*agents("a b", model=model), Approval("ok")])
    first, second, _ = flow.map(["p", "p", "q"], **stored)
    flow.resume(second.run_id, stored["store"], {"ok": True})
    flow.resume(first.run_id, stored["store"], {"ok": False})
    assert [result.status for result in flow.map(["p", "p", "q"], **stored)] == ["stopped", "completed", "paused"]
    assert asked(model) == ["a", "a", "a", "b"]


def test_another_process_answers(store):
    code = """
        import sys
        from flowgraph import Approval, Flow
        def tags() -> set[str]: return set("abcdefgh")
        flow = Flow("tags -> ok", [tags, Approval("ok")])
        if sys.argv[2:]: print(flow.resume("x", sys.argv[1], {sys.argv[2]: True}).status)
        else: print(flow.run(store=sys.argv[1], run_id="x").pending[0].id)
    """
    request = output_of(python(code, store, PYTHONHASHSEED="1"))
    assert output_of(python(code, store, request, PYTHONHASHSEED="2")) == "completed"


def test_what_follows_an_answer_can_be_streamed(stored):
    flow = Flow("ok -> a", [Approval("ok"), *agents("a", model=ScriptedModel("on we go"))])
    assert flow.run("task", **stored).status == "paused"
    *events, end = flow.stream("task", answers={"ok": True}, **stored)
    assert "".join(event.text for event in events if event.type == "token") == end.result.output == "on we go"
    with pytest.raises(ValueError, match="store and run_id"):
        flow.run("task", answers={"ok": True}, store=True)
