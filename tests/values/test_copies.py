"""What a function does to the values that it is given reaches no other step."""

import copy
import heapq
import json
import pickle
import threading
import tracemalloc
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from pydantic import BaseModel, TypeAdapter

from flowgraph import Agent, Flow, RunError, step
from flowgraph.testing import ScriptedModel, virtual_time
from flowgraph.values import decode, encode
from values import samples

Pair = namedtuple("Pair", "name rows")


@dataclass(frozen=True, slots=True)
class Frozen:
    rows: list


@dataclass
class Row:
    n: int
    tags: list


class Line(BaseModel):
    n: int
    tags: list


class Guarded(Line, validate_assignment=True):
    pass


class Appending(dict):
    def __setitem__(self, key, value):
        super().__setitem__(key, [value])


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
        (deque([[1]], 3), lambda value: value[0]),
        (SimpleNamespace(rows=[1]), lambda value: value.rows),
        (samples.Rows([[1]]), lambda value: value[0]),
        ([bytearray(b"a")], lambda value: value[0]),
        (samples.Basket([1]), lambda value: value.items),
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
    tracked._session = object()  # as an ORM would set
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

    kept = [Vertex([]), Client(), Frozen(())]
    output = Flow("same", {"same": lambda value: value}).run(kept).output
    assert output is not kept and list(map(id, output)) == list(map(id, kept))


def test_a_copy_is_the_same_value():
    for value in [*samples.ALL, Appending(a=[1])]:
        samples.assert_same(Flow("same", {"same": lambda given: given}).run([value]).output[0], value)


def test_a_producer_that_changes_what_it_returned_changes_no_output():
    for start in ([], [0] * 5000):
        seen = list(start)

        async def note(item, seen=seen):
            seen.append(item)
            return {"seen": seen}

        output = Flow("each(task) { note }", [note]).run([1, 2, 3], concurrency=1).output
        assert output == [{"seen": start + added} for added in ([1], [1, 2], [1, 2, 3])]


def rows(size):
    return [{"n": n, "tags": ["a"]} for n in range(size)]


def set_cell(frame):
    frame.loc[0, "n"] = -1


def set_column(frame):
    frame["n"] = -1


# How to make a value of a size, how to change it, and whether that still works once items share the value.
CHANGES = {
    "append": (rows, lambda table: table.append(1), False),
    "sort": (rows, lambda table: table.sort(key=lambda row: -row["n"]), False),
    "row": (rows, lambda table: table[0].update(n=-1), False),
    "deep": (rows, lambda table: table[-1]["tags"].append("b"), False),
    "beside": (lambda size: {"to": [], "rows": rows(size)}, lambda value: value["to"].append(1), True),
    "tuple": (lambda size: tuple(rows(size)), lambda table: table[0].clear(), False),
    "set": (lambda size: set(range(size)), lambda numbers: numbers.discard(0), False),
    "counter": (lambda size: Counter(range(size)), lambda counts: counts.update([0]), False),
    "ordered": (lambda size: OrderedDict.fromkeys(range(size)), lambda keys: keys.move_to_end(0), False),
    "default": (lambda size: defaultdict(list, dict.fromkeys(range(size))), lambda by: by[-1].append(1), False),
    "deque": (lambda size: deque(range(size)), lambda queue: queue.rotate(), False),
    "heap": (lambda size: list(range(size)), heapq.heappop, False),
    "dataclass": (lambda size: [Row(**row) for row in rows(size)], lambda table: setattr(table[0], "n", -1), False),
    "model": (lambda size: [Line(**row) for row in rows(size)], lambda table: setattr(table[0], "n", -1), False),
    "in model": (lambda size: [Line(**row) for row in rows(size)], lambda table: table[0].tags.clear(), False),
    "guarded": (lambda size: [Guarded(**row) for row in rows(size)], lambda table: setattr(table[0], "n", -1), True),
    "array": (lambda size: np.ones((size, 50)), lambda array: array.fill(0), False),
    "objects": (lambda size: np.array(rows(size)), lambda array: array[0].clear(), False),
    "cell": (lambda size: pd.DataFrame(rows(size)), set_cell, True),
    "column": (lambda size: pd.DataFrame(rows(size)), set_column, True),
    "in cell": (lambda size: pd.DataFrame(rows(size)), lambda frame: frame["tags"][0].clear(), False),
    "in series": (lambda size: pd.Series(rows(size)), lambda series: series[0].clear(), False),
}


@pytest.mark.parametrize("size", [3, 1500])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_reaches_no_other_step_or_says_what_to_write(name, size):
    make, change, always_works = CHANGES[name]
    untouched = encode(make(size))

    def edit(item, *, load):
        assert encode(load) == untouched
        change(load)
        assert encode(load) != untouched

    def edit_a_copy(item, *, load):
        edit(item, load=deepcopy(load))

    def after(*, load):
        return encode(load) == untouched

    def run(body):
        steps = {"load": lambda: make(size), "body": body, "after": after}
        return Flow("load -> each(task) { body } -> after", steps).run([1, 2, 3], concurrency=1).output

    if size == 3 or always_works:
        assert run(edit) is True
    else:
        with pytest.raises(RunError, match=r"read-only.*copy\.deepcopy") as raised:
            run(edit)
        assert raised.value.step == "body"
    if name not in ("in cell", "in series"):  # pandas' own deep copy shares what is in a cell
        assert run(edit_a_copy) is True


@pytest.mark.parametrize("name", ["row", "set", "counter", "ordered", "default", "deque", "dataclass", "model"])
def test_a_shared_value_reads_as_any_other_and_gives_ordinary_values(name):
    table = CHANGES[name][0](1500)

    def use(item, *, task):
        shared = task["table"]
        assert isinstance(shared, type(table)) and shared == table and table == shared and repr(shared) == repr(table)
        for made in (deepcopy(shared), pickle.loads(pickle.dumps(shared)), decode(encode(shared))):
            assert (type(made), made, type(next(iter(made)))) == (type(table), table, type(next(iter(table))))
        assert type(copy.copy(shared)) is type(shared.copy()) is type(type(shared)()) is type(table)
        return shared, list(shared)[:2]

    output = Flow("each(task.items) { use }", [use]).run({"items": [1, 2, 3], "table": table}).output
    for whole, some in output:
        assert (type(whole), whole, some) == (type(table), table, list(table)[:2])
        assert pickle.dumps(some) == pickle.dumps(list(table)[:2])
        assert type(some[0]) is type(next(iter(whole))) is type(next(iter(table)))


def test_libraries_take_a_shared_value():
    task = {"items": [1, 2, 3], "dicts": rows(1500)}
    task |= {"rows": [Row(**row) for row in rows(1500)], "lines": [Line(**row) for row in rows(1500)]}

    def use(item, *, task):
        dicts, row, line = task["dicts"], task["rows"][0], task["lines"][0]
        assert json.loads(json.dumps(dicts)) == rows(1500) == pd.DataFrame(dicts).to_dict("records")
        assert TypeAdapter(list[Line]).validate_python(dicts) == task["lines"]
        assert asdict(row) == line.model_dump() == json.loads(line.model_dump_json()) == dicts[0]
        return replace(row, n=item), line.model_copy(update={"n": item}), dicts[0] | {"n": item}

    output = Flow("each(task.items) { use }", [use]).run(task).output
    assert output == [(Row(n, ["a"]), Line(n=n, tags=["a"]), {"n": n, "tags": ["a"]}) for n in (1, 2, 3)]
    assert {type(tags) for row, line, fields in output for tags in (row.tags, line.tags, fields["tags"])} == {list}


@pytest.mark.parametrize(
    "make",
    [rows, lambda size: np.ones((size, 50)), lambda size: pd.DataFrame(np.ones((size, 50)))],
    ids=["dicts", "array", "frame"],
)
def test_items_that_all_get_and_return_a_table_do_not_each_take_a_copy(make):
    def peak(items):
        table = make(2000)
        flow = Flow("each(task) { same -> again }", {"same": lambda item: item["table"], "again": lambda given: given})
        tracemalloc.start()
        try:
            assert len(flow.run([{"table": table} for _ in range(items)]).output[-1]) == 2000
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(100) < 3 * peak(10)
