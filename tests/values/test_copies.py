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
    assert output["looped"]["self"] is output["looped"]
    assert Flow("same", {"same": lambda value: value}).run(looped).output is not looped


def test_objects_that_are_known_by_identity_keep_it():
    @dataclass(eq=False)
    class Vertex:
        edges: list

    @dataclass
    class Client:
        def __del__(self): ...

    class Appending(dict):
        def __setitem__(self, key, value):
            super().__setitem__(key, [value])

    kept = [Vertex([]), Client(), Frozen(()), Appending(a=[1])]
    output = Flow("same", {"same": lambda value: value}).run(kept).output
    assert output is not kept and list(map(id, output)) == list(map(id, kept))


def test_a_large_value_that_every_item_is_given_is_not_copied_for_each():
    table = {"rows": [{"n": n} for n in range(500)]}
    flow = Flow("each(task) { which }", {"which": lambda item, *, task: (item["table"], task)})
    output = flow.run([{"n": n, "table": table} for n in range(300)]).output
    assert all(len(set(map(id, copies))) == 2 for copies in zip(*output, strict=True))  # the first item has its own
    assert all(copied == table and copied is not table for copied, _ in output)
