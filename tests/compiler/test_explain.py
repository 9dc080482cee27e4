import math

import pytest

from flowgraph import Agent, Approval, Flow, step
from flowgraph.testing import ScriptedModel
from helpers import agents, schema


def look_up(term: str) -> str:
    return term


@step(pure=True)
def unique(rows: list[str]) -> list[str]:
    return sorted(set(rows))


@step(pure=True)
def fixed() -> list[str]:
    return ["own row"]


def words(text: str) -> list[str]:
    return text.split()


STEPS = [
    *agents("a b verify report"),
    Agent(name="lister", output=schema(files=list, note=str)),
    Agent(name="find", output=schema(bugs=list)),
    Agent(name="rows", output=list[str]),
    Agent(name="critic", output=schema(ok=bool)),
    Agent(name="title", context=["a"]),
    Agent(name="deaf", prompt="{task}"),
    Agent(name="heedful", prompt="{task} {critic}"),
    Approval("ok"),
    look_up,
    Agent(name="checker", prompt="Check {item} against {lister}"),
    Agent(name="note_checker", prompt="Check {item} against {lister.note}"),
    Agent(name="searcher", tools=[look_up], max_turns=4),
    Agent(name="boss", tools=[Agent(name="helper")]),
    Flow("a -> b -> title", [*agents("a b"), Agent(name="title", context=["a"])], name="inner"),
    unique,
    words,
    fixed,
]
REPLIES = {"lister": {"files": ["one.py", "two.py"], "note": "NOTE"}, "find": {"bugs": ["BUG"]}, "rows": [["p", "q"]]}
REVIEW = "lister -> each(lister.files) { find } -> each(find.bugs) { verify } -> report"


def test_the_whole_text():
    assert Flow(REVIEW, STEPS).explain() == """\
Stages
  1. lister
  2. each(lister.files)
     1. find
  3. each(find.bugs)
     1. verify
  4. report

What each agent sees
  lister: the task
  find: the task, lister without files, its item
  verify: the task, lister without files, the item of lister.files that it came from, its item
  report: the task, lister, find (of every item), verify (of every item)

Optimizer
  pipeline: each item enters each(find.bugs) as soon as it leaves each(lister.files).

Critical path
  lister -> each(lister.files) -> each(find.bugs) -> report

Model calls
  2, and 1 an item of lister.files, and 1 an item of find.bugs (retries apart)"""  # fmt: skip


@pytest.mark.parametrize(
    ("source", "sees", "held", "left_out"),
    [
        (REVIEW, "lister without files, the item of lister.files that it came from", "NOTE one.py", "two.py bugs"),
        ("rows -> each(rows) { a } -> each(a) { verify }", "the item of rows that it came from", "p a's", "q"),
        ("rows -> unique -> each(unique) { verify }", "rows", '"p" "q"', "unique"),
        (
            "rows -> each(rows) { a } -> unique -> each(unique) { verify }",
            "rows, a (of every item)",
            "q [\"a's",
            "unique",
        ),
        ("rows -> fixed -> each(fixed) { verify }", "rows", '"p" "q" own', "[" * 2),
        ("each(2) { a } -> each(2) { verify }", "a (of every item)", "[\"a's", "from"),
        (
            "try { each(2) { lister } } else { b } -> each(lister.files) { verify }",
            "the item of each(2) that it came from, lister without files (if it ran, of that item), b (if it ran)",
            "NOTE one.py",
            "two.py",
        ),
    ],
)
def test_what_it_says_an_agent_sees_is_what_the_agent_is_sent(source, sees, held, left_out):
    flow, model = Flow(source, STEPS), ScriptedModel(REPLIES)
    assert f"verify: {', '.join(filter(None, ['the task', sees, 'its item']))}\n" in flow.explain()
    flow.run("go", model=model)
    prompt = min((r for r in model.requests if r.agent == "verify"), key=lambda request: request.path).prompt
    assert all(text in prompt for text in held.split()), prompt
    assert not any(text in prompt for text in left_out.split()), prompt


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ("a -> b -> title", "narrow: title waits only for a, since it does not read b."),
        ("a -> b -> title", "Critical path\n  a -> b\n"),
        ("a, (b -> verify)", "prioritize: when slots are short, the order is b, a."),
        ("try { a -> b -> title } else { pass }", "No pass changed anything."),
        ("loop(max=2) { a } -> b", "a: the task, the earlier rounds\n  b: the task, a (of the last round)"),
        ("a -> swarm(b, title)", "b: the task, a, the earlier turns\n  title: a, the earlier turns"),
        ("inner", "inner / b: the input of inner, a"),
        ("inner", "since it does not read b (in inner)."),
        ("lister -> each(lister.files) { checker }", "checker: its prompt, with item, lister"),
        ("lister -> each(lister.files) { a -> b -> verify } -> report", "2, and 3 an item (retries apart)"),
    ],
)
def test_explain_says(source, line):
    assert line in Flow(source, STEPS).explain()


def test_a_long_flow_is_explained_in_short_lines():
    text = Flow(" -> ".join(["each(task) { a }"] * 300), STEPS).explain()
    assert max(len(line) for line in text.splitlines() if " -> " not in line) < 400


@pytest.mark.parametrize(
    ("source", "least", "most"),
    [
        ("a -> b, b -> fixed", 3, 3),
        ("each(3) { a -> b }", 6, 6),
        ("each(3, on_error=skip) { a -> b }", 3, 6),
        ("lister -> each(lister.files, max=7) { a }", 1, 8),
        ("critic -> route(critic.ok) { true => pass; false => a -> b }", 1, 3),
        ("loop(until=critic.ok, max=3) { a -> critic }", 2, 6),
        ("loop(max=3) { a }", 3, 3),
        ("try { a -> b -> verify } else { report }", 2, 4),
        ("searcher", 1, 4),
        ("boss", 1, math.inf),
        ("inner -> inner", 6, 6),
    ],
)
def test_bounds(source, least, most):
    bounds = Flow(source, STEPS).bounds
    assert (bounds.min_calls, bounds.max_calls) == (least, most)


@pytest.mark.parametrize(
    ("source", "warning"),
    [
        ("a -> b -> title", "Nothing reads the output of 'b'"),
        ("lister -> each(lister.files) { checker }", "'checker' is sent all of lister for every item"),
        ("each(task) { a } -> each(task) { b }", "'b' is sent all of a for every item"),
        ("try { each(task) { a } } else { pass } -> each(task) { b }", "'b' is sent all of a for every item"),
        ("lister -> each(lister.files) { a } -> each(a) { checker }", "'checker' is sent all of lister"),
        ("critic -> route(critic.ok) { true => a }", "No arm matches false, which 'critic.ok' can be"),
        ("critic -> route(critic.ok) { true => a; false => b }", None),
        ("loop(until=critic.ok, max=3) { deaf -> critic }", "'deaf' never sees what 'critic' said"),
        ("loop(until=critic.ok, max=3) { heedful -> critic }", None),
        ("loop(until=critic.ok, max=3) { a -> critic } -> ok -> look_up", "takes text, but gets an object from 'loop'"),
        ("a, b -> look_up", "takes text, but gets a list from the steps before it"),
        ("a -> ok -> look_up", None),
        ("loop(until=critic.ok, max=3) { a -> critic } -> route(critic.ok) { true => b }", None),
        ("critic -> try { route(critic.ok) { true => a } } else { b }", None),
        ("loop(until=critic.ok, max=3) { deaf -> critic -> searcher }", None),
        ("each(task) { a } -> unique", None),
        (REVIEW, None),
        ("each(task) { a } -> unique -> each(unique) { b }", "'b' is sent all of a for every item"),
        ("rows -> unique -> each(unique) { b }", "'b' is sent any list in rows for every item"),
        ("rows -> unique -> each(unique) { deaf }", None),
        ("rows -> ok -> each(ok) { b }", None),
        ("each(task) { a } -> ok -> each(ok) { b }", None),
        ("words -> each(words) { b }", None),
        ("lister -> each(lister.files) { note_checker }", None),
        ("each(5) { a } -> each(task) { b }", None),
        ("a -> searcher -> title", None),
        ("critic -> route(critic.ok) { true => try { a } else { a }; else => a } -> title", None),
    ],
)
def test_warnings(source, warning):
    messages = [found.message for found in Flow(source, STEPS).warnings]
    assert any(warning in message for message in messages) if warning else messages == []


def test_an_item_has_one_origin_even_through_a_block():
    source = "try { each(2) { critic } } else { pass } -> each(critic) { route(critic.ok) { true => a; else => b } }"
    model = ScriptedModel({"critic": lambda request: {"ok": request.path == (0,)}})
    assert Flow(source, STEPS).run("go", model=model).output == ["a's answer", "b's answer"]


def test_it_says_when_an_item_can_come_through_one_fan_out_twice():
    source = "each(2) { a, report } -> each(report) { b } -> each(a) { each(b) { verify } }"
    flow, model = Flow(source, STEPS), ScriptedModel()
    flow.run("go", model=model)
    assert {'<output of="a">' in r.prompt for r in model.requests if r.agent == "verify"} == {True, False}
    assert "what is left out of each(2) if it came through two items of that" in flow.explain()
