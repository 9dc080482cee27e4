"""One value of each kind that a store keeps. No two are the same to a step."""

import datetime as dt
import enum
import ipaddress
import re
import uuid
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PureWindowsPath
from types import MappingProxyType, SimpleNamespace
from typing import Generic, Literal, TypeVar
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pydantic
from pydantic import AnyUrl, BaseModel, ByteSize, Field, HttpUrl, PostgresDsn, PrivateAttr, RootModel

T = TypeVar("T")
PARIS = ZoneInfo("Europe/Paris")
Point = namedtuple("Point", "x y")
Size = namedtuple("Size", "x y")


class Colour(enum.StrEnum):
    RED = "red"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Label(str):
    def __str__(self):
        return "something else"


class Votes(Counter):
    pass


class Rows(list):
    pass


@dataclass(frozen=True, slots=True)
class Money:
    amount: Decimal


@dataclass
class Basket(Generic[T]):
    items: list[T]
    total: int = field(init=False, default=0)

    def __post_init__(self):
        self.items = [*self.items, "bag"]
        self._count = len(self.items)


@pydantic.dataclasses.dataclass
class Checked:
    n: int


class Patch(BaseModel, extra="allow"):
    name: str | None = None
    due: dt.datetime | None = Field(None, alias="dueAt")
    _note: str = PrivateAttr("")


class RushPatch(Patch):
    fee: int = Field(5, exclude=True)


class Page(BaseModel, Generic[T]):
    items: list[T]


class Tags(RootModel[set[str]]):
    pass


def noted(note):
    patch = Patch()
    patch._note = note
    return patch


def with_attrs(frame, **attrs):
    frame.attrs = attrs
    return frame


JSON = [
    None,
    True,
    1,
    1.0,
    0.0,
    -0.0,
    2**80,
    "",
    "1",
    "red",
    "\0 研究 \ud800 😀",
    [],
    {},
    [1, 2],
    {"1": "a"},
    {"$ref": 1},
]
STANDARD = [
    *((), (1, 2), ([1], (2,)), {1, 2}, frozenset({1, 2}), {"a", ("b", 1), None}, Point(1, 2), Size(1, 2)),
    *({1: "a"}, {(1, 2): {None: 1}}, {"$": ["tuple", 1, 2]}, {"a": 1, "$": 2}, {"\ud83d\ude00": 1}, "\ud83d\ude00"),
    *(
        OrderedDict(a=1),
        Counter(a=1),
        Votes(a=1),
        defaultdict(list, a=1),
        defaultdict(set, a=1),
        defaultdict(None, a=1),
    ),
    *(deque([1, 2]), deque([1, 2], 5), range(3), range(0, 3, 2), MappingProxyType({"a": 1}), SimpleNamespace(a=(1,))),
    *(
        b"",
        b"\xff\0",
        bytearray(b"\xff\0"),
        float("nan"),
        float("inf"),
        -float("inf"),
        1j,
        complex("nan-0j"),
        -(7**900),
    ),
    *(Decimal("1.10"), Decimal("1.1"), Decimal("NaN"), Fraction(1, 3), uuid.UUID(int=7), Path("a/b")),
    *(PureWindowsPath("C:/a"), ipaddress.ip_network("10.0.0.0/8"), re.compile("a+", re.I), re.compile("a+")),
    *(
        dt.date(2026, 2, 1),
        dt.datetime(2026, 2, 1),
        dt.timedelta(-1, 2, 3),
        dt.time(1, 2, 3, 4),
        dt.time(1, tzinfo=PARIS),
    ),
    *(dt.datetime(2026, 10, 25, 2, 30, tzinfo=PARIS, fold=fold) for fold in (0, 1)),
    *(
        dt.datetime(2026, 10, 25, 2, 30, tzinfo=zone)
        for zone in (dt.UTC, dt.timezone(dt.timedelta(hours=2)), dt.timezone(dt.timedelta(hours=2), "EET"))
    ),
]
RECORDS = [
    *(Colour.RED, Access.READ, Access.READ | Access.WRITE, Access(0), Label("red"), Rows([1, 2]), ByteSize(1)),
    *(Money(Decimal(1)), Basket[int]([1]), Checked("1"), Patch(), Patch(name=None), Patch(more=(1,)), noted("a")),
    *(Patch(dueAt="2026-02-01T03:00:00+01:00"), RushPatch(fee=9), Tags({"a", "b"}), RootModel[int](1)),
    *(
        Page(items=[]),
        Page[Money](items=[Money(1)]),
        Page[dict[str, int | None]](items=[]),
        Page[Literal["a"]](items=[]),
    ),
    *(AnyUrl("https://a.example/x"), HttpUrl("https://a.example/x"), PostgresDsn("postgres://a.example,b.example/db")),
]
NUMPY = [
    *(
        np.float64(1),
        np.float32(0.1),
        np.float32("nan"),
        np.int64(1),
        np.uint8(1),
        np.True_,
        np.str_("a"),
        np.bytes_(b"a"),
    ),
    *(np.datetime64("2026-02-01"), np.timedelta64(3, "s"), np.complex64(1j), np.array(1), np.array([], dtype="f4")),
    *(
        np.arange(6),
        np.arange(6, dtype="i4"),
        np.arange(6).reshape(2, 3),
        np.arange(6).reshape(2, 3).T,
        np.arange(6)[::2],
    ),
    *(np.arange(2000), np.where(np.arange(2000) == 1000, 0, np.arange(2000)), np.array(["a", "bc"])),
    *(np.array([[1], "a", None], dtype=object), np.array(["a", "bc"], dtype="T"), np.ma.array([1, 2], mask=[0, 1])),
    np.array([(1, 2.5)], dtype=[("a", "i2"), ("b", ">f8")]),
]
DAYS = pd.date_range("2026-03-28", periods=3, tz=PARIS, name="day")
COLUMNS = {
    "int": [1, 2, 3],
    "float": [0.1, np.nan, np.inf],
    "text": ["a", None, "c"],
    "string": pd.array(["a", None, "c"], dtype="string[python]"),
    "objects": pd.Series(["a", "b", "c"], dtype=object),
    "mixed": [1, (2, 3), {"a": Decimal(1)}],
    "nullable": pd.array([1, None, 2**62], dtype="Int64"),
    "boolean": pd.array([True, None, False]),
    "category": pd.Categorical(["b", None, "a"], ["b", "a", "z"], ordered=True),
    "zoned": DAYS,
    "naive": pd.to_datetime(["2026-01-01", None, "2026-01-03"]).as_unit("s"),
    "spans": pd.to_timedelta([1, 2, None], unit="h"),
    "periods": pd.period_range("2026-01", periods=3, freq="M"),
    "cut": pd.cut([1, 5, 9], 2),
    "sparse": pd.arrays.SparseArray([0, 0, 1]),
    "arrow": pd.array([[1], None, [2, 3]], dtype=pd.ArrowDtype(pa.list_(pa.int8()))),
}
PANDAS = [
    *(pd.NA, pd.NaT, pd.Timestamp("2026-02-01 00:00:00.000000001"), DAYS[2], pd.Timedelta(5), pd.Period("2026Q1")),
    *(pd.Interval(0, 1), DAYS, pd.DatetimeIndex(DAYS, freq=None), pd.RangeIndex(3), pd.Index([0, 1, 2])),
    *(pd.Index([(1, 2), "a"]), pd.MultiIndex.from_product([["a", None], [1, 2]], names=["k", None])),
    *(pd.Series(column, name=name) for name, column in COLUMNS.items()),
    *(pd.DataFrame(), pd.DataFrame(index=["a"]), pd.DataFrame(columns=["a"]), pd.DataFrame(COLUMNS)),
    *(pd.DataFrame(COLUMNS).iloc[1:], pd.DataFrame([[1, 2]] * 2, columns=[0, 0], index=["r", "r"])),
    *(pd.DataFrame({"v": [1, 2, 3]}, index=DAYS), with_attrs(pd.DataFrame({"v": [1, 2, 3]}, index=DAYS), unit="kg")),
    pd.DataFrame({"k": list("aab"), "v": [1, 2, 3]}).groupby("k").agg(["sum", "max"]),
]
ALL = JSON + STANDARD + RECORDS + NUMPY + PANDAS


def assert_same(back, value):
    """Judged by the libraries' own comparisons, and by `repr`, which shows the types at every depth."""
    assert type(back) is type(value)
    if isinstance(value, pd.DataFrame):
        pd.testing.assert_frame_equal(back, value, check_exact=True, check_index_type=True, check_column_type=True)
        assert back.attrs == value.attrs
    elif isinstance(value, pd.Series):
        pd.testing.assert_series_equal(back, value, check_exact=True, check_index_type=True)
    elif isinstance(value, np.ndarray):
        assert (back.dtype, back.shape, back.tolist()) == (value.dtype, value.shape, value.tolist())
    elif isinstance(value, BaseModel):
        assert (back, back.model_fields_set) == (value, value.model_fields_set)
    if isinstance(value, set | frozenset | Tags):
        assert back == value
    else:
        assert repr(back) == repr(value)
        assert getattr(back, "__dict__", {}).get("_count") == getattr(value, "__dict__", {}).get("_count")
