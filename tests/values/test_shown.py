"""The form in which a value reaches a model."""

import dataclasses
import enum
import json
import math
from collections import deque
from datetime import date
from decimal import Decimal
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pandas as pd
import pytest
from pydantic import BaseModel, ConfigDict, Field, RootModel, SecretStr, computed_field, field_serializer

from flowgraph import Agent, Flow, RunError
from flowgraph.testing import ScriptedModel


class Colour(str, enum.Enum):  # noqa: UP042
    RED = "red"


class Account(BaseModel):
    owner: str = Field(alias="Owner")
    card: str
    key: SecretStr
    note: str = Field("private", exclude=True)
    extra: Any = None

    @field_serializer("card", when_used="json")
    def masked(self, card):
        return card[-2:]

    @computed_field
    def initial(self) -> str:
        return self.owner[0]


class Sample(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)
    level: float = 0
    tags: set[str] = set()
    trace: np.ndarray | None = None


class Blob(BaseModel):
    data: bytes


@dataclasses.dataclass
class Box:
    inside: Any


class Client:
    def __str__(self):
        return "a client"


def prompt_for(value):
    model = ScriptedModel()
    Agent(name="a", model=model).run(value)
    return model.prompts()[0]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ({"é": [1, 2.5, None, True, (3,)]}, '{"é": [1, 2.5, null, true, [3]]}'),
        (Colour.RED, "red"),
        ([Colour.RED, date(2027, 1, 2), Decimal("0.10"), PurePosixPath("a/b")], '["red", "2027-01-02", "0.10", "a/b"]'),
        ({date(2027, 1, 2): 1, (1, 2): 2, 3: 3}, '{"2027-01-02": 1, "[1, 2]": 2, "3": 3}'),
        ([math.nan, -math.inf], "[NaN, -Infinity]"),
        (Box([{"pear", "fig", "apple"}]), '{"inside": [["apple", "fig", "pear"]]}'),
        ([range(3), deque("ab"), {"z": 1, "a": 2}.keys()], '[[0, 1, 2], ["a", "b"], ["z", "a"]]'),
        (RootModel[set[str]](set("dbca")), '["a", "b", "c", "d"]'),
        (
            Sample(level=math.nan, tags=set("dbca"), trace=np.array([1, math.nan])),
            '{"level": NaN, "tags": ["a", "b", "c", "d"], "trace": [1.0, NaN]}',
        ),
        (
            Account(Owner="Ada", card="1234", key="hidden", extra=[math.inf, np.int8(3)]),
            '{"owner": "Ada", "card": "34", "key": "**********", "extra": [Infinity, 3], "initial": "A"}',
        ),
        ([np.float32(0.1), np.bool_(True), np.eye(2, dtype=int)], "[0.1, true, [[1, 0], [0, 1]]]"),
        (np.array(["2027-01-02T03:04"], "datetime64[ns]"), '["2027-01-02T03:04:00.000000000"]'),
        (np.array([(1, "a")], [("n", int), ("s", "U1")]), '[{"n": 1, "s": "a"}]'),
        (np.ma.array([1.5, 2], "float32", mask=[0, 1]), "[1.5, null]"),
        (
            pd.DataFrame({"n": pd.array([1, None]), "x": [0.5, math.nan], "at": pd.to_datetime(["2027-01-02", None])}),
            '{"columns": ["n", "x", "at"], "rows": [[1, 0.5, "2027-01-02T00:00:00"], [null, NaN, null]]}',
        ),
        (
            pd.DataFrame({"city": ["Oslo", "Rome"], "n": [2**60 + 1, 2], "x": [0.5, 1]}).set_index("city"),
            '{"columns": ["n", "x"], "index_names": ["city"], "index": ["Oslo", "Rome"], '
            '"rows": [[1152921504606846977, 0.5], [2, 1.0]]}',
        ),
        (pd.Series(["a", "b"], [5, 7], name="s"), '{"name": "s", "index": [5, 7], "values": ["a", "b"]}'),
    ],
)
def test_a_value_is_shown_as(value, text):
    assert prompt_for(value) == text


def test_arrays_and_frames_are_whole_at_any_depth():
    shown = json.loads(prompt_for({"a": [Box(np.arange(5000))], "f": pd.DataFrame({"v": ["x" * 200] * 500})}))
    assert shown["a"] == [{"inside": list(range(5000))}]
    assert shown["f"]["rows"] == [["x" * 200]] * 500


@pytest.mark.parametrize(
    ("library", "make", "text"),
    [
        ("polars", lambda pl: pl.DataFrame({"n": [1, None]}), '{"columns": ["n"], "rows": [[1], [null]]}'),
        ("polars", lambda pl: pl.Series("n", [1, 2]), '{"name": "n", "values": [1, 2]}'),
        ("pyarrow", lambda pa: pa.table({"n": [1, None]}), '{"columns": ["n"], "rows": [[1], [null]]}'),
        ("torch", lambda torch: torch.arange(3), "[0, 1, 2]"),
    ],
)
def test_other_libraries(library, make, text):
    assert prompt_for(make(pytest.importorskip(library))) == text


def holding_itself():
    rows = []
    rows.append(rows)
    return rows


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (Client, "type Client. Give text"),
        (lambda: {"a": [Box(Client())]}, "type Client"),
        (lambda: Account(Owner="A", card="1", key="k", extra=Client()), "type Client"),
        (lambda: pd.DataFrame({"c": [Client()]}), "type Client"),
        (lambda: [b"plain"], r"bytes that are not a PNG.*\.decode\(\)"),
        (lambda: Blob(data=b"plain"), "bytes that are not"),
        (lambda: Blob(data=b"\xff\xfe"), "bytes that are not"),
        (lambda: {"rows": iter([1])}, r"read only once. Give list\(...\)"),
        (lambda: {1: "a", "1": "b", (2,): "c"}, "two keys"),
        (holding_itself, "holds itself"),
    ],
)
def test_a_value_with_no_faithful_form_is_an_error_before_the_call(make, cause):
    model = ScriptedModel()
    with pytest.raises(RunError, match=f"The output of 'load' cannot be shown to a model.*{cause}") as raised:
        Flow("load -> a", {"load": lambda: make(), "a": Agent(name="a", model=model)}).run("go")
    assert raised.value.step == "a" and not model.requests


def test_such_a_value_may_pass_an_agent_that_is_not_shown_it():
    steps = {"load": lambda: Client(), "a": Agent(name="a", context=["task"]), "use": lambda *, load: str(load)}
    assert Flow("load -> a -> use", steps).run("go", model=ScriptedModel()).output == "a client"
