import random

import pytest

from flowgraph import Approval, Flow
from flowgraph.testing import ScriptedModel, handoff
from flowgraph.values.text import plain
from helpers import agents
from store.support import stored_run

rng = random.Random(0)


def noise(size):
    """Text that does not compress to much less."""
    return rng.randbytes(size // 2).hex()


def size_after(flow, task, store):
    result = flow.run(task, store=store, run_id="x")
    assert stored_run(store)["trace"] == plain(result.trace)
    return store.stat().st_size


def agent_flow(shape, n):
    def reply(request):
        hands_off = request.tools and request.path[-1] < n
        return handoff("ba"[request.agent == "b"], noise(1000)) if hands_off else noise(1000)

    text = {
        "chain": " -> ".join(["a"] * n),
        "fan-out": f"a -> each({n}) {{ b }} -> each(b) {{ a }} -> b",
        "loop": f"loop(max={n}) {{ a -> b }}",
        "swarm": f"swarm(a, b, max_handoffs={n})",
    }[shape]
    return Flow(text, agents("a b", model=ScriptedModel(reply)))


@pytest.mark.parametrize("shape", ["chain", "fan-out", "loop", "swarm"])
def test_the_store_grows_with_the_outputs_and_not_with_the_prompts(shape, tmp_path):
    small, large = (size_after(agent_flow(shape, n), noise(5000), tmp_path / f"{n}.db") for n in (30, 120))
    assert large < 4.5 * small
    assert large < 120 * 10_000


@pytest.mark.parametrize(
    "value", [noise(200_000), [noise(20) for _ in range(9000)], {"document": noise(200_000), "n": 0}], ids=type
)
def test_a_large_value_that_is_handed_on_is_kept_once(value, store):
    async def hand_on(value):
        return value | {"n": value["n"] + 1} if isinstance(value, dict) else value

    async def read(*, task):
        return task

    steps = [hand_on, read, Flow("hand_on -> pass", [hand_on]), Approval("ok")]
    flow = Flow("loop(max=8) { hand_on -> flow } -> each(8) { read -> ok }", steps)
    assert size_after(flow, value, store) < 2 * 200_000
