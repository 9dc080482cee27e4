"""Which lists the prompt of a fan-out's item leaves out."""

import re

import pytest

from flowgraph import Agent, Flow
from flowgraph.testing import ScriptedModel
from helpers import schema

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
    "merge": lambda lists: lists[0] + lists[1],
}


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(
    ("source", "task", "seen"),
    [
        ("each(task.picked) { judge }", {"picked": ["row1"], "allowed": ROWS}, "row0 row1 row2 row1"),
        ("each(2) { judge }", {"rows": [0, 1, "row5"]}, "row5"),
        ("load -> pick -> each(pick.rows) { judge }", "", "row0 row1 row1"),
        ("each(task) { copy } -> keep -> each(keep) { judge }", ROWS, "row0"),
        ("load -> by_name -> each(by_name) { judge }", "", "ROW0"),
        ("from_field -> each(from_field) { judge }", {"rows": ROWS, "rules": ["row9"]}, "row9 ROW0"),
        ("load, more -> merge -> each(merge) { judge }", "", "row0"),
        ("check -> each(task) { judge }", ROWS, "row0"),
        ("load -> check -> wrap -> each(load) { judge }", "", "row9 row0"),
        ("load, load_too -> each(load) { judge }", "", "row0 row1 row0"),
        ("try { load } else { more } -> loop(max=2) { keep } -> each(keep) { judge }", "", "row0"),
    ],
)
def test_the_first_prompt_holds(source, task, seen, stored):
    model = ScriptedModel({"pick": {"rows": ["row1"]}, "copy": lambda request: request.prompt})
    Flow(source, STEPS).run(task, model=model, store=stored)
    first = min((request for request in model.requests if request.agent == "judge"), key=lambda request: request.path)
    assert re.findall(r"row\d", first.prompt, re.IGNORECASE) == seen.split()
