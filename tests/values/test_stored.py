import datetime as dt
import enum
import uuid
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import pytest
from pydantic import BaseModel, Field, SecretStr, create_model

from flowgraph import Agent, Approval, Flow, RunError, StoreError, step, tool
from flowgraph.testing import ScriptedModel, call_tool
from helpers import agents
from store.support import asked, calling, echo, output_of, python, stored_run

DAY = dt.date(2026, 2, 1)


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Cat:
    name: str


@dataclass
class Dog:
    name: str


class Order(BaseModel):
    order_id: int = Field(alias="orderId")
    due: dt.date
    tags: list[frozenset[str]] = []


class Login(BaseModel):
    password: SecretStr


class Box:
    def __init__(self, content):
        self.content = content


def giving(value, annotation=None, calls=None, version=None):
    def give():
        (calls if calls is not None else []).append(value)
        return value

    give.__annotations__ = {"return": annotation} if annotation else {}
    return step(give, version=version, pure=True)


PLAIN = [
    None,
    "",
    0,
    False,
    [],
    {},
    0.1,
    -0.0,
    2**80,
    "\0",
    "\ud800 研究",
    "§" + "0" * 32,
    'a"\\' * 999,
    [[1] * 999] * 2,
]
TYPED = [
    ((1, "a"), tuple[int, str]),
    (DAY, dt.date),
    (dt.datetime(2026, 2, 1, 3, tzinfo=dt.UTC), dt.datetime),
    ({1: {"a", "b"}}, dict[int, set[str]]),
    (Decimal("1.10"), Decimal),
    (uuid.UUID(int=7), uuid.UUID),
    (Path("a/b"), Path),
    (Colour.RED, Colour),
    (b"bytes", bytes),
    ([Cat("x")], list[Cat]),
    (Order(orderId=1, due=DAY, tags=[{"a", "b"}]), Order),
    (None, Order),
    (["\ud800"], list[str]),
]


@pytest.mark.parametrize(
    ("value", "annotation"), [(value, None) for value in PLAIN] + TYPED, ids=lambda v: ascii(v)[:20]
)
def test_a_value_comes_back_as_it_was(value, annotation, stored):
    calls = []
    flow = Flow("give -> ok", [giving(value, annotation, calls), Approval("ok")])
    seen = [flow.run(**stored).pending[0].input, flow.resume("x", stored["store"], {"ok": True}).output]
    assert [(type(back), back) for back in seen] == [(type(value), value)] * 2
    assert len(calls) == 1


def holding_itself():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("value", "annotation", "cause"),
    [
        ([Box(1)], None, "type Box"),
        (Box(1), Box, "type Box"),
        (Login(password="hidden"), Login, "type SecretStr"),
        (iter([1]), None, "type list_iterator"),
        (holding_itself(), None, "holds itself"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_value_that_cannot_be_stored_is_an_error_that_nothing_catches(value, annotation, cause, stored):
    flow = Flow("try { each(1, on_error=skip) { give } } else { pass }", [giving(value, annotation)])
    with pytest.raises(RunError, match=f"Step 'give' failed.*{cause}.*cannot be stored"):
        flow.run(**stored)


def test_a_task_that_cannot_be_stored_is_refused(stored):
    with pytest.raises(StoreError, match=r"The task cannot be stored.*type Box \(at day\)"):
        Flow("pass").run({"day": Box(1)}, **stored)


def test_lone_surrogates_pass_through_tasks_replies_tools_errors_and_the_trace(stored):
    def fail(text):
        raise ValueError(text)

    model = ScriptedModel(calling(call_tool("shout", text="hi")))
    agent = Agent(name="a", model=model, tools=[tool(lambda text: text + "\udc80", name="shout")])
    flow = Flow("a -> try { fail } else { pass }", [agent, fail])
    first, again = (flow.run({"\ud800": "\udfff"}, **stored) for _ in range(2))
    assert (again.output, again.failures, len(model.requests)) == ("hi\udc80", first.failures, 2)
    assert stored_run(stored["store"])["trace"]["task"] == {"\ud800": "\udfff"}


def test_what_an_output_type_fills_in_by_itself_is_the_same_after_a_resume(stored):
    class Ticket(BaseModel):
        title: str
        id: uuid.UUID = Field(default_factory=uuid.uuid4)

    filed = []
    agent = Agent(name="a", model=ScriptedModel([{"title": "Leak"}]), output=Ticket)
    flow = Flow("a -> file", {"a": agent, "file": lambda ticket: filed.append(ticket)})
    first, again = (flow.run("task", **stored).outputs["a"] for _ in range(2))
    assert filed == [first] == [again]


def test_a_record_that_no_longer_fits_the_return_type_is_made_again(stored):
    for fields in ({"a": 1}, {"a": 1, "b": 2}):
        model = create_model("Row", **dict.fromkeys(fields, int))
        assert Flow("give", [giving(model(**fields), model)]).run(**stored).output == model(**fields)


@pytest.mark.parametrize(
    "pair",
    [
        [(1, None), (True, None)],
        [(1, None), (1.0, None)],
        [(DAY, dt.date), (str(DAY), None)],
        [({1: "a"}, dict[int, str]), ({"1": "a"}, None)],
        [((1,), tuple[int]), ([1], None)],
        [({1}, set[int]), ([1], None)],
        [(Cat("x"), Cat), (Dog("x"), Dog)],
        [(Cat("x"), Cat), (["Cat", "name", "x"], None)],
        [(Colour.RED, Colour), ("red", None)],
        [({"a": 1, "b": 2}, None), ({"b": 2, "a": 1}, None)],
    ],
    ids=repr,
)
def test_inputs_that_only_look_alike_do_not_share_a_record(pair, stored):
    for version, (value, annotation) in enumerate(pair):
        flow = Flow(
            "give -> show",
            {"give": giving(value, annotation, version=version), "show": step(lambda v: repr(v), pure=True)},
        )
        assert flow.run(**stored).output == repr(value)


def test_objects_handed_to_an_inner_run_are_known_by_their_state(stored):
    opened = []

    def unbox(box):
        opened.append(box)
        return box.content if isinstance(box, Box) else box.get_secret_value()

    def outer(boxes):
        steps = {"all": step(lambda: [Flow("unbox", [unbox]).run(box).output for box in boxes], version=len(boxes))}
        return Flow("all", steps).run(**stored).output

    assert outer([Box(1), SecretStr("a")]) == [1, "a"]
    assert outer([Box(2), Box(1), SecretStr("b"), SecretStr("a")]) == [2, 1, "b", "a"]
    assert len(opened) == 4


def test_a_function_that_changes_its_input_changes_no_stored_output(stored):
    def change(state, *, task):
        state["rows"].append(task.pop("n"))
        return state

    model = echo()
    flow = Flow("give -> change -> a -> ok", [giving({"rows": []}), change, *agents("a", model=model), Approval("ok")])
    paused = flow.run({"n": 1}, **stored)
    result = flow.resume("x", stored["store"], {"ok": True})
    assert (result.status, result.outputs["give"], asked(model)) == ("completed", paused.outputs["give"], ["a"])


def test_keys_do_not_depend_on_hash_seeds_or_addresses(store):
    code = """
        import sys
        from dataclasses import dataclass
        from functools import partial
        from pydantic import BaseModel
        from flowgraph import Agent, Flow
        from store.support import echo

        padding = [object() for _ in range(int(sys.argv[2]))]
        class Client: pass
        @dataclass
        class Inner: tags: dict[int, list[set[str]]]
        class Outer(BaseModel): inner: Inner
        def give() -> list[Outer]: print("give"); return [Outer(inner=Inner({1: [set("abcdefgh")]}))]
        def use(clients, value): print("use"); return "x" in {"x", "y", "z", "w"}
        model = echo()
        steps = {"give": give, "use": partial(use, [Client()]), "a": Agent(name="a", model=model)}
        Flow("give -> each(give) { use -> a } -> a", steps).run(store=sys.argv[1], run_id="x")
        print(len(model.requests))
    """
    outputs = [output_of(python(code, store, seed * 999, PYTHONHASHSEED=str(seed))).split() for seed in (1, 2)]
    assert outputs == [["give", "use", "2"], ["0"]]
