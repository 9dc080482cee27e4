"""The model layer under a real run."""

from flowgraph import Agent, Flow
from model_calls import VERDICT
from provider import SMALL_MODEL, Answer, Fail, Provider


def test_a_fan_out_finishes_against_a_server_that_serves_two_at_once(transport):
    def two_at_once(seen):
        return Fail(429, retry_after=0.02) if server.in_flight > 2 else Answer(seen.prompt, delay=0.02)

    with Provider(two_at_once) as server:
        flow = Flow("each(task) { echo }", [Agent(name="echo", model=server.model, prompt="{item}")])
        items = [f"item {number}" for number in range(40)]
        result = flow.run(items)
    assert result.output == items
    assert result.usage.calls == len(server.requests)


def test_claude_caches_the_prefix_that_a_real_fan_out_shares():
    with Provider(Fail(400)) as server:
        agent = Agent(name="a", model="anthropic/claude-sonnet-4-5", base_url=server.origin)
        steps = {"rules": lambda: "Be fair.", "rows": lambda: ["x", "y"], "a": agent}
        Flow("rules -> rows -> each(rows, on_error=skip) { a }", steps).run("Judge.")
    (shared, one), (also_shared, other) = (seen.body["messages"][0]["content"] for seen in server.requests)
    assert shared == also_shared
    assert "Be fair." in shared["text"]
    assert "cache_control" in shared
    assert one != other


def test_the_embedded_model_gives_an_agent_its_structured_output():
    judge = Agent(name="judge", model=f"local/{SMALL_MODEL}", output=VERDICT, temperature=0)
    result = Flow("judge", [judge]).run("The soup was cold.", max_cost=0.01)
    assert result.output.keys() == {"approved", "reason"}
    assert result.usage.cost == 0
