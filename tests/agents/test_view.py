"""Which lists the prompt of a fan-out's item leaves out."""

import json
import re

import pytest
from pydantic import BaseModel, Field, field_serializer

from flowgraph import Agent, Approval, Flow, LimitError, RunError, limits
from flowgraph.testing import ScriptedModel
from helpers import schema


class Table(BaseModel):
    rows: list[str]
    card: str
    private: str = Field("row6", exclude=True)

    @field_serializer("card")
    def masked(self, card):
        return f"row*{card[-1]}"


ROWS = ["row0", "row1", "row2"]
STEPS = {
    "judge": Agent(name="judge"),
    "pick": Agent(name="pick", output=schema(rows=list)),
    "copy": Agent(name="copy", context="input"),
    "load": lambda: ["row0", "row1"],
    "more": lambda: ["row2"],
    "keep": lambda rows: [row for row in rows if row],
    "by_name": lambda *, load: [row.upper() for row in load],
    "from_field": lambda task: [row.upper() for row in task["rows"]],
    "check": lambda rows: rows,
    "wrap": lambda rows: {"rows": rows, "rules": ["row9"]},
    "load_too": lambda: ["row0", "row1"],
    "table": lambda: Table(rows=ROWS, card="row1237"),
}


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(
    ("source", "task", "seen"),
    [
        ("each(task.picked) { judge }", {"picked": ["row1"], "allowed": ROWS}, "row0 row1 row2 row1"),
        ("each(2) { judge }", {"rows": [0, 1, "row5"]}, "row5"),
        ("load -> pick -> each(pick.rows) { judge }", "", "row0 row1 row1"),
        ("each(task) { copy } -> keep -> each(keep) { judge }", ROWS, "row0 row1 row2 row0 row1 row2 row0"),
        ("load -> by_name -> each(by_name) { judge }", "", "row0 row1 ROW0"),
        ("from_field -> each(from_field) { judge }", {"rows": ["row0"], "rules": ["row9"]}, "row0 row9 ROW0"),
        ("check -> each(task) { judge }", ROWS, "row0 row1 row2 row0"),
        ("load, load_too -> each(load) { judge }", "", "row0 row1 row0"),
        ("each(task.rows) { judge }", {"rows": ROWS, "same": ROWS}, "row0 row1 row2 row0"),
        ("each(task.a.1.rows) { judge }", {"a": ["row7", {"rows": ROWS, "b": "row8"}]}, "row7 row8 row0"),
        ("each(task.row2) { judge }", {"row2": 2}, "row2"),
        ("load -> kept: pass -> each(kept) { judge }", "", "row0"),
        ("got: try { load } else { more } -> each(got) { judge }", "", "row0"),
        ("each(2) { more } -> all: pass -> each(all) { judge }", "", "row2"),
        ("each(task, as=doc) { each(doc.rows) { judge } }", [{"rows": ROWS, "id": "row7"}], "row7 row0"),
        ("each(1) { wrap } -> each(wrap) { each(wrap.rules) { judge } }", "", "row9"),
    ],
)
def test_the_first_prompt_holds(source, task, seen, stored):
    model = ScriptedModel({"pick": {"rows": ["row1"]}, "copy": lambda request: request.prompt})
    Flow(source, STEPS).run(task, model=model, store=stored)
    first = min((request for request in model.requests if request.agent == "judge"), key=lambda request: request.path)
    assert re.findall(r"row\d", first.prompt, re.IGNORECASE) == seen.split()


def test_the_rest_of_a_model_is_shown_as_the_model_writes_it():
    model = ScriptedModel()
    Flow("table -> each(table.rows) { judge }", STEPS).run("", model=model)
    assert '<output of="table">\n{"card": "row*7"}\n' in model.prompts()[0]


def test_an_approval_stands_for_the_list_that_it_shows(stored):
    steps = STEPS | {"ok": Approval("ok", of="wrap.rules")}
    flow, model = Flow("wrap -> ok -> each(ok) { judge }", steps), ScriptedModel()
    (request,) = flow.run("", model=model, **stored).pending
    flow.resume("x", store=stored["store"], model=model, answers={request.id: True})
    assert model.prompts()[0].count("row9") == 1
    assert "judge: the task, wrap without rules, its item" in flow.explain()


def rows_of_tokens(count, tokens):
    return [f"{number:04}".ljust(4 * tokens - 4, "x") for number in range(count)]


@pytest.mark.parametrize(
    "body", ["{ judge }", "{ try { judge } else { pass } }", "{ loop(max=2) { judge } }", "{ swarm(judge) }"]
)
def test_a_run_stops_before_it_repeats_what_a_function_read(body):
    task, model = {"rows": rows_of_tokens(100, 25), "due date": "May", "topic": "trees"}, ScriptedModel()
    source = f"from_field -> each(from_field, on_error=skip) {body}"
    assert "'judge' is sent any list in the task" in Flow(source, STEPS).warnings[0].message
    with pytest.raises(RunError, match=r"about 247,\d+ tokens would be repeated: the limit is 200,000") as raised:
        Flow(source, STEPS).run(task, model=model)
    assert isinstance(raised.value.cause, LimitError) and not model.requests

    context = json.loads(re.search(r"context=(\[.*\])", str(raised.value))[1])
    mended = Flow(source, STEPS | {"judge": Agent(name="judge", context=context)})
    mended.run(task, model=model)
    assert not mended.warnings
    assert all(word in model.prompts()[0] for word in ("May", "trees", "0000XX")) and "xx" not in model.prompts()[0]


def test_the_limit_can_be_raised(monkeypatch):
    monkeypatch.setattr(limits, "repeated_tokens", 300_000)
    result = Flow("keep -> each(keep) { judge }", STEPS).run(rows_of_tokens(100, 25), model=ScriptedModel())
    assert result.usage.calls == 100


def test_the_limit_is_on_all_the_agents_together():
    model = ScriptedModel()
    with pytest.raises(RunError, match="tokens would be repeated"):
        Flow("keep -> each(keep) { judge } -> each(judge) { judge }", STEPS).run(rows_of_tokens(100, 15), model=model)
    assert len(model.requests) < 150


@pytest.mark.parametrize(
    ("source", "task"),
    [
        ("each(task.rows) { judge }", {"rows": list(range(100)), "rules": rows_of_tokens(100, 25)}),
        ("keep -> each(keep) { judge }", [*[""] * 300_000, "row0"]),
        ("keep -> each(keep) { route(item) { row0 => judge; else => pass } }", ["row0", *rows_of_tokens(100, 25)]),
    ],
    ids=["no function read it", "one item", "a rare arm"],
)
def test_what_does_not_count_as_repeated(source, task):
    assert Flow(source, STEPS).run(task, model=ScriptedModel()).status == "completed"
