import json
from importlib.resources import files
from typing import Literal

import networkx as nx
import pytest
from pydantic import BaseModel

from flowgraph import Agent, Flow, FlowError, limits
from flowgraph.syntax import format_flow, parse
from helpers import agents

CASES = json.loads(files("flowgraph.grammar").joinpath("cases.json").read_text("utf-8"))
STEPS = dict.fromkeys(CASES["steps"], lambda value: value)


@pytest.mark.parametrize("case", CASES["valid"], ids=lambda case: case["name"])
def test_valid_text(case):
    assert set(Flow(case["text"], STEPS).graph.edges) == set(map(tuple, case["edges"]))
    formatted = format_flow(parse(case["text"]))
    assert formatted == case.get("formatted", case["text"])
    assert parse(formatted) == parse(case["text"])


@pytest.mark.parametrize("case", CASES["invalid"], ids=lambda case: case["name"])
def test_invalid_text(case):
    with pytest.raises(FlowError) as caught:
        Flow(case["text"], STEPS)
    assert (caught.value.line, caught.value.column) == (case["line"], case["column"])
    assert case["says"] in str(caught.value)


def test_one_compile_reports_every_mistake_with_a_caret():
    with pytest.raises(FlowError) as caught:
        Flow("研究 -> writr -> each(nothing) { editr }", agents("研究 writer editor"))
    assert [error.suggestion for error in caught.value.errors] == ["writer", None, "editor"]
    assert "  研究 -> writr -> each(nothing) { editr }\n          ^" in str(caught.value)


class Finding(BaseModel):
    title: str


class Review(BaseModel):
    kind: Literal["bug", "question"]
    approved: bool
    findings: list[Finding]


@pytest.mark.parametrize(
    ("text", "prompt", "says"),
    [
        ("review -> each(review.finding) { x }", None, "Did you mean 'findings'"),
        ("review -> each(review.kind) { x }", None, "each needs a list"),
        ("review -> each(review) { x }", None, "Did you mean 'review.findings'"),
        ("x -> each(x) { review }", None, "output schema"),
        ("review -> each(review.findings) { x }", "{item.titel}", "Did you mean 'title'"),
        ("loop(until=review.kind, max=2) { review }", None, "until needs true or false"),
        ("review -> route(review.kind) { bugs => x }", None, "Did you mean 'bug'"),
        ("each(2) { review } -> route(review.kind) { bug => x }", None, "gives a list"),
        ("review -> x", "Fix {reviw}", "Did you mean 'review'"),
        ("review -> x", "Fix {item}", "not in scope"),
        ("review, x", "Fix {review}", "does not run before"),
    ],
)
def test_references_are_checked_against_schemas(text, prompt, says):
    with pytest.raises(FlowError, match=says):
        Flow(text, [Agent(name="review", output=Review), Agent(name="x", prompt=prompt)])


def test_a_functions_parameters_and_return_type_are_checked():
    def load() -> Review: ...
    def publish(*, drafts): ...
    def merge(left, right): ...

    with pytest.raises(FlowError) as caught:
        Flow("load -> each(load.kind) { publish } -> merge", [load, publish, merge])
    said = [error.message for error in caught.value.errors]
    assert ["needs a list" in said[0], "'drafts'" in said[1], "'right'" in said[2]] == [True] * 3


def test_two_steps_cannot_share_a_name():
    with pytest.raises(FlowError, match="Two steps are named 'a'"):
        Flow("a", agents("a a"))


def test_a_graph_in_place_of_text():
    steps = {"a": lambda x: x + "a", "b": lambda x: x + "b", "c": "".join}
    assert Flow.from_graph(nx.DiGraph([("a", "c"), ("b", "c")]), steps).run("-").output == "-a-b"
    again = Flow.from_graph(Flow("a -> pass -> x: b -> a", steps).graph, steps)
    assert again.run("-").output == "-aba"
    with pytest.raises(FlowError, match="cycle: a -> b -> a"):
        Flow.from_graph(nx.DiGraph([("a", "b"), ("b", "a")]), steps)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("a -> " * 900_000 + "a", "text_bytes"),
        ("a," * 1_100_000 + "a", "nodes"),
        ("(" * 51 + "a" + ")" * 51, "nesting"),
        (", ".join("a" * 1500) + " -> " + ", ".join("b" * 1500), "edges"),
        (",\n".join("a" * 1500) + " -> " + ",\n".join("b" * 1500), "edges"),
        (", ".join(["(a -> a)"] * 1500) + " -> " + ", ".join("b" * 1500), "edges"),
    ],
    ids=["size", "nodes", "nesting", "edges", "edges over lines", "edges after lanes"],
)
def test_text_past_a_limit_is_refused(text, name):
    with pytest.raises(FlowError, match=f"flowgraph.limits.{name}"):
        Flow(text, STEPS)


@pytest.mark.parametrize(
    "text",
    [
        "a, a, a, (a -> b), b, b, b",
        "a, a, a\nb -> x: b, y: b, z: b",
        "a, a, 'a'\nb -> x: b, y: b, z: b",
        "a, a, “a”; c: a\n-> x: b, y: b, z: b",
        "(a, a, a -> b) -> (b -> a, a, a)",
        "a -> b  # ,,,,,,,,,,,,,,,,,,,,,,,, -> ,,,,",
        "'a,,,,,,,,': a -> 'b,,,,,,,,,,,,': b",
        "swarm(a, b, max_handoffs=1, max_iterations=1) -> a, a, a",
    ],
)
def test_text_within_the_limits_is_not_refused(text, monkeypatch):
    monkeypatch.setattr(limits, "edges", 7)
    monkeypatch.setattr(limits, "nodes", 12)
    assert Flow(text, STEPS).graph.number_of_edges() <= 7


def test_a_limit_can_be_raised(monkeypatch):
    monkeypatch.setattr(limits, "nesting", 60)
    assert Flow("each(1) { " * 55 + "a" + " }" * 55, STEPS).run("x").status == "completed"


def test_a_long_chain_needs_no_recursion():
    flow = Flow(" -> ".join(["up"] * 5000), {"up": _up})
    assert flow.run(0).output == len(flow.run(0).graph) == 5000


async def _up(number):
    return number + 1
