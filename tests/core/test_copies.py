"""What a function does to the values that it is given reaches no other step."""

import threading
from collections import OrderedDict, defaultdict, namedtuple
from copy import deepcopy
from dataclasses import dataclass, field

import pytest
from pydantic import BaseModel

from flowgraph import Agent, Flow, step
from flowgraph.testing import ScriptedModel, virtual_time

Pair = namedtuple("Pair", "name rows")


@dataclass(frozen=True, slots=True)
class Frozen:
    rows: list


class Report(BaseModel, extra="allow"):
    rows: list = []


@pytest.mark.parametrize("stored", [False, True])
def test_later_steps_and_the_result_keep_the_output_as_it_was(stored):
    def drop_last(rows):
        rows.pop()
        return len(rows)

    model = ScriptedModel(lambda request: request.prompt)
    steps = {"load": lambda: ["one", "two"], "drop": drop_last, "agent": Agent(name="agent", model=model)}
    result = Flow("load -> drop, drop -> agent", steps).run(store=stored)
    assert (result.outputs["load"], result.outputs["drop"]) == (["one", "two"], 1)
    assert '["one", "two"]' in result.output


@pytest.mark.parametrize(
    ("value", "rows_of"),
    [
        ({"a": [{"rows": [1]}]}, lambda value: value["a"][0]["rows"]),
        (([1], 2), lambda value: value[0]),
        (Pair("a", [1]), lambda value: value.rows),
        (Frozen([1]), lambda value: value.rows),
        (Report(rows=[1]), lambda value: value.rows),
        (Report(more=[1]), lambda value: value.more),
        (OrderedDict(b=2, a=[1]), lambda value: value["a"]),
        (defaultdict(list, a=[1]), lambda value: value["a"]),
        ({"rows": {1}}, lambda value: value["rows"]),
    ],
)
def test_the_task_is_as_the_caller_left_it(value, rows_of):
    def clear(given, *, task):
        assert (type(given), given, task) == (type(before), before, before)
        rows_of(given).clear()
        rows_of(task).clear()

    before = deepcopy(value)
    assert [result.status for result in Flow("clear", [clear]).map([value, value])] == ["completed"] * 2
    assert value == before


def test_items_see_nothing_of_each_other():
    def note(item, *, task):
        task["seen"].append(item)
        return task["seen"]

    assert Flow("each(task.items) { note }", [note]).run({"items": [1, 2], "seen": []}).output == [[1], [2]]


def test_each_try_starts_from_the_same_input():
    seen = []

    @step(retries=1)
    async def flaky(rows):
        seen.append(rows.pop())
        if len(seen) == 1:
            raise OSError

    with virtual_time():
        Flow("flaky", [flaky]).run([1, 2])
    assert seen == [2, 2]


def test_objects_that_are_not_data_are_shared():
    @dataclass
    class Holder:
        lock: object = field(default_factory=threading.Lock)

    tracked = Holder()
    tracked._session = "as an ORM would set"
    task = {"holder": Holder(), "tracked": tracked}
    output = Flow("same", {"same": lambda value: value}).run(task).output
    assert output["holder"].lock is task["holder"].lock and output["tracked"] is tracked


def test_data_may_hold_itself_and_nest_deeply():
    looped, deep = {}, {}
    looped["self"] = looped
    for _ in range(5000):
        deep = {"inner": deep}
    output = Flow("same", {"same": lambda value: value}).run({"looped": looped, "deep": deep}).output
    assert output["looped"]["self"] is output["looped"] is not looped


def test_a_large_reference_is_copied_once_for_a_fan_out():
    task = list(range(5000))
    copies = Flow("each(task) { which }", {"which": lambda *, task: id(task)}).run(task).output
    assert len(set(copies)) == 1 and copies[0] != id(task)
