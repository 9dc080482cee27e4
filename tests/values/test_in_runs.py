"""A value is the same with a store, without one, and after a resume. This file goes in tests/values/."""

import pytest
from pydantic import SecretStr

from flowgraph import Agent, Approval, Flow, RunError
from flowgraph.testing import ScriptedModel
from values import samples
from values.samples import Patch, assert_same


@pytest.mark.parametrize("value", samples.ALL, ids=lambda value: type(value).__name__)
def test_an_output_is_the_same_wherever_it_goes(value, stored):
    calls, seen = [], []
    steps = {"give": lambda: calls.append(1) or value, "ok": Approval("ok"), "take": lambda *, give: seen.append(give)}
    Flow("give -> take", {name: steps[name] for name in ("give", "take")}).run()
    flow = Flow("give -> ok -> take", steps)
    seen.append(flow.run(**stored).outputs["give"])
    flow.resume("x", stored["store"], {"ok": True})
    assert (len(calls), len(seen)) == (2, 3)
    for back in seen:
        assert_same(back, value)


@pytest.mark.parametrize(
    "task", [(1, 2), {1: b"\xff"}, Patch(name=None), samples.PANDAS[-1]], ids=lambda v: type(v).__name__
)
def test_a_task_is_the_same_after_a_resume(task, stored):
    flow = Flow("ok -> same", {"ok": Approval("ok"), "same": lambda *, task: task})
    flow.run(task, **stored)
    assert_same(flow.resume("x", stored["store"], {"ok": True}).output, task)


def test_an_agents_patch_keeps_its_unset_fields_after_a_resume(stored):
    agent = Agent(name="a", output=Patch, model=ScriptedModel([{"name": "Ada"}]))
    steps = {"a": agent, "ok": Approval("ok"), "apply": lambda *, a: a.model_dump(exclude_unset=True)}
    flow = Flow("a -> ok -> apply", steps)
    flow.run("Call me Ada.", **stored)
    assert flow.resume("x", stored["store"], {"ok": True}).output == {"name": "Ada"}


def test_a_large_table_that_items_share_is_stored_as_an_ordinary_one(stored):
    table, calls = [{"n": (n,)} for n in range(1500)], []
    steps = {"load": lambda: table, "pick": lambda item, *, load: calls.append(item) or load[item]}
    flow = Flow("load -> each(task) { pick }", steps)
    outputs = [flow.run([1, 2, 3], **stored).output for _ in range(2)]
    assert (outputs, sorted(calls)) == ([table[1:4]] * 2, [1, 2, 3])
    assert {type(row) for output in outputs for row in output} == {dict}


def test_an_unstorable_output_names_the_step_and_the_place(stored):
    flow = Flow("login", {"login": lambda: {"accounts": [{"password": SecretStr("hidden")}]}})
    with pytest.raises(RunError, match=r"'login'.*SecretStr \(at accounts\[0\]\.password\).*deps=") as raised:
        flow.run(**stored)
    assert "hidden" not in str(raised.value)
