import json
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from pydantic import BaseModel, Field, SecretStr

from flowgraph.values.text import brief, plain, to_json
from values import samples


class Hostile:
    def __str__(self):
        raise RuntimeError


class Account(BaseModel, arbitrary_types_allowed=True):
    token: SecretStr = SecretStr("hidden")
    pin: str = Field("hidden", exclude=True)
    data: object = None


@dataclass
class Table:
    rows: object


def awkward():
    looped, deep, account = [], [], Account()
    looped.append(looped)
    account.data = account
    for _ in range(5000):
        deep = [deep]
    return [looped, deep, account, Hostile(), {Hostile(): 1}, 10**5000, Account(data=b"\xff"), Account(data="\ud800")]


def test_every_value_gives_valid_json_and_brief_gives_its_start():
    for value in [*samples.ALL, *awkward(), Account(data=[float("nan")]), Table({float("inf"): float("nan")})]:
        text = to_json(value)
        assert json.loads(text, parse_constant=pytest.fail) == json.loads(
            json.dumps(plain(value), allow_nan=False, ensure_ascii=False)
        )
        assert "hidden" not in text
        if '"…"' in text:  # it holds itself, so it has no end
            assert len(brief(value)) <= 80
        else:
            assert brief(value) == (text if len(text) <= 80 else text[:79] + "…")


def test_what_json_lacks_has_a_readable_form():
    numbers = iter([1])
    assert plain([float("nan"), {1: "a", "1": "b"}, {"b", "a"}, numbers]) == [
        "NaN",
        {"1": "a", "1'": "b"},
        ["a", "b"],
        "<list_iterator>",
    ]
    assert list(numbers) == [1]


def test_arrays_and_frames_are_whole_wherever_they_are():
    array, frame = np.arange(2000), pd.DataFrame({"v": range(100)})
    table = {"columns": ["v"], "rows": [[n] for n in range(100)]}
    assert plain([array, frame]) == plain(Table([array, frame]))["rows"] == [list(range(2000)), table]
    assert json.loads(to_json(Account(data=frame)))["data"] == table


def test_brief_reads_only_the_start_of_a_large_value():
    read = []

    class Cell:
        def __str__(self):
            read.append(self)
            return "cell"

    cells = [Cell() for _ in range(5000)]
    for value in ({"a": [cells]}, Table(cells), Account(data=cells), np.array(cells), pd.DataFrame({"v": cells})):
        read.clear()
        assert "cell" in brief(value) and len(read) < 200
