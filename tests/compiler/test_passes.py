"""Each test shows its flow, and asserts what was asked and when. A call takes one second unless a test says more."""

import asyncio

import pytest

from flowgraph import Agent, Flow, step, tool
from flowgraph.compiler.graph import Timing, Wait
from flowgraph.compiler.passes import optimize
from flowgraph.testing import ScriptedModel, run_in_virtual_time
from helpers import agents, schema


def starts(source, steps, *, slow=(), script=None, task=("x", "y"), **options):
    """When each call went out, by its step and path. Those in `slow` take ten seconds."""
    times = {}

    def latency(request):
        name = request.step + "".join(map(str, request.path))
        times[name] = asyncio.get_running_loop().time()
        return 10 if name in slow else 1

    model = ScriptedModel(script, latency=latency)
    run_in_virtual_time(Flow(source, steps).arun(list(task), model=model, **options))
    return times


def save(text: str) -> str:
    return text


TITLE = Agent(name="title", context=["outline"])
WRITERS = [*agents("outline draft review"), TITLE]


def test_narrow_lets_a_step_skip_what_it_does_not_read():
    source = "outline -> draft -> title -> review"
    assert starts(source, WRITERS, slow=["draft"]) == {"outline": 0, "draft": 1, "title": 1, "review": 11}
    assert starts(source, WRITERS, slow=["draft"], optimize=False)["title"] == 11


@pytest.mark.parametrize(("pure", "start"), [(False, 2), (True, 1)])
def test_narrow_passes_a_function_or_a_tool_only_if_it_is_pure(pure, start):
    assert starts("outline -> draft -> save -> title", [*WRITERS, step(save, pure=pure)])["title"] == start
    saver = Agent(name="saver", tools=[tool(save, pure=pure)], context=["outline"])
    assert starts("outline -> saver -> title", [*WRITERS, saver])["title"] == start
    assert starts("outline -> draft -> saver", [*WRITERS, saver])["saver"] == start


@pytest.mark.parametrize("block", ["route(outline) { else => draft }", "loop(max=1) { draft }", "swarm(draft)"])
def test_a_block_that_decides_is_always_waited_for(block):
    assert starts(f"outline -> {block} -> title", WRITERS)["title"] == 2


@pytest.mark.parametrize("caught", ["try { % } else { pass }", "each(1, on_error=skip) { % }"])
def test_nothing_moves_where_a_failure_is_caught(caught):
    times = starts(caught.replace("%", "outline -> draft -> title"), WRITERS)
    assert sorted(times.values()) == [0, 1, 2]


FINDERS = [Agent(name="find", output=schema(bugs=list)), *agents("verify report"), save]
ONE_BUG = {"find": {"bugs": ["bug"]}}


def test_pipeline_hands_each_item_on_as_it_ends():
    source = "each(task) { find } -> each(find.bugs) { verify } -> report"
    times = starts(source, FINDERS, slow=["find0", "verify10"], script=ONE_BUG)
    assert times == {"find0": 0, "find1": 0, "verify10": 1, "verify00": 10, "report": 11}
    assert starts(source, FINDERS, slow=["find0", "verify10"], script=ONE_BUG, optimize=False)["report"] == 20


@pytest.mark.parametrize(
    "source",
    [
        "each(task) { find } -> each(find.bugs, max=50) { verify }",
        "each(task) { find } -> each(find.bugs) { verify -> save }",
        "each(task) { find -> save } -> each(find.bugs) { verify }",
        "each(task) { find } -> report -> each(find.bugs) { verify }",
    ],
)
def test_pipeline_holds_back_for_a_limit_an_effect_or_a_step_that_is_seen(source):
    assert starts(source, FINDERS, slow=["find0"], script=ONE_BUG)["verify10"] >= 10


def test_a_plan_is_optimized_like_any_flow():
    def phase(name, prompt, **more):
        return {"title": name, "steps": [{"id": name, "agent": "worker", "prompt": prompt, **more}]}

    def worker(request):
        return {"bugs": ["x", "y"] if request.step == "list" else ["bug"]} if request.schema else "done"

    listing = schema(bugs=list)
    phases = [
        phase("list", "{task}", output_schema=listing),
        phase("find", "{item}", for_each="list.bugs", output_schema=listing),
        phase("verify", "{item}", for_each="find.bugs"),
        phase("aside", "{task}"),
    ]
    script = {"lead": [{"phases": phases}, "done"], "worker": worker}
    times = starts("plan(lead, worker)", agents("lead worker"), slow=["find0"], script=script)
    assert (times["aside"], times["verify10"], times["verify00"]) == (1, 3, 12)


def test_prioritize_starts_the_longest_path_first():
    source, steps = "a, b, (c -> d -> e)", agents("a b c d e")
    assert starts(source, steps, concurrency=2) == {"c": 0, "a": 0, "d": 1, "b": 1, "e": 2}
    assert starts(source, steps, concurrency=2, optimize=False) == {"a": 0, "b": 0, "c": 1, "d": 2, "e": 3}


def test_prioritize_counts_what_follows_a_block():
    assert starts("(a -> b), (each(1) { c } -> d -> e)", agents("a b c d e"), concurrency=1)["c0"] == 0


def test_a_pass_that_breaks_the_flow_is_named(monkeypatch):
    def hasty(body, timing):
        return Timing(dict.fromkeys(body.nodes, Wait()))

    monkeypatch.setattr(optimize, "PASSES", [hasty])
    with pytest.raises(AssertionError, match="'hasty' broke the flow: 'title' does not wait for what it reads"):
        Flow("outline -> title", {"outline": Agent(name="outline", context=[]), "title": TITLE})
    with pytest.raises(AssertionError, match="'draft' does not wait for all that it sees"):
        Flow("outline -> draft", WRITERS)
