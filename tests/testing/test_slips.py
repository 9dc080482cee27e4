import pytest
from hypothesis import find

from flowgraph import Agent, Flow, RunError
from flowgraph.testing import ScriptedModel, runs
from helpers import agents, schema


def test_a_misspelt_name_cannot_make_an_invariant_hold():
    helper = Agent(name="lead", tools=[Flow("inner", agents("inner"))])
    flow = Flow("route(task) { yes => publish -> lead; else => pass }", {"publish": len, "lead": helper})
    run = find(runs(flow, "no"), lambda _: True)
    assert run.calls("publish") == run.calls("inner") == []
    with pytest.raises(ValueError, match="Did you mean 'publish'"):
        run.calls("pubish")
    with pytest.raises(ValueError, match="Did you mean 'lead'"):
        runs(flow, replies={"laed": "x"})


@pytest.mark.parametrize(("script", "says"), [({"jugde": {"vote": "no"}}, "jugde"), ({"vote": "no"}, "one JSON reply")])
def test_a_script_that_misses_its_agent_is_an_error(script, says):
    with pytest.raises(RunError, match=says):
        Agent(name="judge", output=schema(vote=str), model=ScriptedModel(script)).run("T")
