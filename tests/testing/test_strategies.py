import re

import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, field_validator

from flowgraph import Agent, Approval, Context, Flow, tool
from flowgraph.testing import FlowCase, Spec, flows, random_flow, runs
from helpers import agents, schema
from properties.effort import examples


def smallest(strategy, condition):
    return find(strategy, condition, settings=settings(examples(2000), phases=[Phase.generate, Phase.shrink]))


def story(run):
    return [f"{happening.kind} {happening.name}" for happening in run.happenings]


def publish(draft):
    return "published"


STEPS = [*agents("writer"), *agents("critic", output=schema(risky=bool)), Approval("signoff"), publish]


@examples(40)
@given(runs(Flow("writer -> critic -> signoff -> publish", STEPS)))
def test_an_invariant_that_holds(run):
    assert len(run.calls("publish")) == len(run.approved("signoff"))


def test_an_invariant_that_breaks_gives_the_smallest_run():
    flow = Flow("writer -> critic -> route(critic.risky) { true => signoff; else => pass } -> publish", STEPS)
    run = smallest(runs(flow), lambda run: run.calls("publish") and not run.approved("signoff"))
    assert story(run) == ["model writer", "model critic", "function publish"]
    assert '0 s  model critic: {"risky": false}' in repr(run)


def test_a_race_between_sync_functions_is_found():
    flow = Flow("save, notify", {"save": lambda: None, "notify": lambda: None})
    run = smallest(runs(flow), lambda run: story(run)[0] != "function save")
    assert [round(happening.time) for happening in run.happenings] == [0, 1]


def test_the_fault_that_reaches_a_fallback_is_found():
    flow = Flow("try { writer } else { publish }", STEPS)
    run = smallest(runs(flow), lambda run: run.calls("publish"))
    assert [repr(call.value) for call in run.calls("writer")] == ["http_status(400)"]


@tool(approval=lambda amount: amount > 2)
def refund(amount: int) -> str:
    return "refunded"


def test_a_gap_in_a_tool_guard_is_found():
    scenarios = runs(Flow("clerk", [Agent(name="clerk", tools=[refund])]), faults=())
    run = smallest(scenarios, lambda run: run.calls("refund") and not run.approved("refund"))
    assert story(run) == ["model clerk", "tool refund", "model clerk"]
    run = smallest(scenarios, lambda run: run.approved("refund"))
    assert story(run) == ["model clerk", "answer refund", "tool refund", "model clerk"]


@examples(30)
@given(runs(Flow("plan(lead, a) -> swarm(a, b, on_limit=continue)", agents("lead a b")), "go", faults=()))
def test_plans_and_handoffs_are_valid(run):
    assert run.result.status == "completed" or "max_turns" in run.result.error
    assert len(run.calls("lead")) == 2


def test_tasks_and_replies_may_be_strategies():
    scenarios = runs(Flow("writer", STEPS), st.integers(), replies={"writer": st.text("ab", min_size=1)}, faults=())
    run = smallest(scenarios, lambda run: "b" in run.result.output and run.requests[0].prompt != "0")
    assert (run.requests[0].prompt, run.result.output) == ("1", "b")


@pytest.mark.parametrize(("word", "most"), [("each", 14), ("try", 22), ("route", 60)])
def test_flows_shrink_to_a_short_text(word, most):
    case = smallest(flows(), lambda case: word in case.source)
    assert len(case.source) <= most, case.source
    assert eval(repr(case), {"FlowCase": FlowCase, "Spec": Spec}) == case


def test_random_flows_use_the_whole_language():
    texts = [random_flow(seed, approvals=True).source for seed in range(300)]
    parts = "each( route( loop( until= try swarm( plan( flow ok pass ; : flatten skip as= .items".split()  # noqa: SIM905
    assert [part for part in parts if not any(part in text for text in texts)] == []


def test_mistaken_arguments_are_refused():
    with pytest.raises(ValueError, match="'while' is no block"):
        random_flow(0, blocks=["while"])
    with pytest.raises(TypeError, match="sets 'model' itself"):
        runs(Flow("writer", STEPS), model="gpt-5.4")


class Order(BaseModel):
    id: str = Field(pattern=r"^A-\d{4}$")
    link: str = Field(pattern="^https://", min_length=12)
    count: int

    @field_validator("count")
    @classmethod
    def is_bulk(cls, count):
        assert count >= 100
        return count


@examples(20)
@given(runs(Flow("clerk -> publish", [Agent(name="clerk", output=Order), publish]), faults=()))
def test_made_up_replies_fit_patterns_and_validators(run):
    (reply,) = run.calls("clerk")
    assert re.fullmatch(r"A-\d{4}", reply.value["id"]) and reply.value["count"] >= 100
    assert run.calls("publish")[0].value == {"draft": Order(**reply.value)}


@pytest.mark.parametrize("text", ["clerk -> publish", "try { clerk -> publish } else { pass }"])
def test_an_invariant_does_not_pass_because_no_reply_could_be_made_up(text):
    class Signed(BaseModel):
        signature: str

        @field_validator("signature")
        @classmethod
        def is_genuine(cls, signature):
            assert signature == "a secret"

    @examples(20)
    @given(runs(Flow(text, [Agent(name="clerk", output=Signed), publish])))
    def nothing_is_published(run):
        assert not run.calls("publish")

    with pytest.raises(ValueError, match=r"(?s)No reply can be made up for 'clerk'.*replies="):
        nothing_is_published()


def test_a_pattern_that_python_cannot_read_is_an_error_too():
    class Code(BaseModel):
        code: str = Field(pattern=r"^\p{Lu}{2}$")

    with pytest.raises(ValueError, match="No reply can be made up"):
        smallest(runs(Flow("clerk", agents("clerk", output=Code))), lambda run: False)


def test_each_run_gets_new_deps_which_are_never_shown():
    def pay(context: Context, amount: int) -> int:
        """Pay."""
        context.deps["paid"].append(amount)
        return amount

    flow = Flow("clerk", agents("clerk", tools=[pay]))
    deps = st.builds(lambda: {"password": "hunter2", "paid": []})
    run = smallest(runs(flow, deps=deps), lambda run: any(call.value["amount"] > 50 for call in run.calls("pay")))
    paid = run.result.frame.run.options.deps["paid"]
    assert [call.value for call in run.calls("pay")] == [{"amount": amount} for amount in paid]
    assert "hunter2" not in repr(run)
