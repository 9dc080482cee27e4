"""`decode` gives back what `encode` was given, or one of them says why not."""

import datetime as dt
import enum
import json
import re
import sys
import uuid
from collections import defaultdict
from dataclasses import dataclass, make_dataclass

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, SecretStr, create_model, field_validator
from pydantic_core import core_schema

from flowgraph import StoreError
from flowgraph.values import Unreadable, Unstorable, decode, encode
from flowgraph.values.digests import digest
from flowgraph.values.file import File
from store.support import output_of, python
from values import samples
from values.samples import Patch, assert_same

PNG = b"\x89PNG\r\n\x1a\n" + bytes(9)
VALUES = [*samples.ALL, File(PNG), File(PNG + b"1"), File("https://a.example/a.png")]


class Login(BaseModel):
    password: SecretStr


class Box:
    def __init__(self, content):
        self.content = content


class Zone(dt.tzinfo):
    pass


class Sku:
    def __init__(self, text):
        self.text = text

    def __eq__(self, other):
        return self.text == other.text

    @classmethod
    def __get_pydantic_core_schema__(cls, source, handler):
        write = core_schema.plain_serializer_function_ser_schema(lambda sku: sku.text)
        return core_schema.no_info_plain_validator_function(cls, serialization=write)


def holding_itself():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_the_same(value):
    text = encode(value)
    assert text.isascii()
    json.loads(text, parse_constant=pytest.fail)
    assert_same(decode(text), value)
    assert digest(decode(text)) == digest(value)


_KEYS = st.one_of(
    st.sampled_from(["$", "tuple", None]),
    st.text(st.characters(min_codepoint=0xD7FF, max_codepoint=0xE000, categories=["Cs", "Co"]) | st.characters()),
    *(st.integers(), st.binary(), st.booleans(), st.floats(), st.decimals(allow_nan=False), st.timedeltas()),
    st.datetimes(timezones=st.none() | st.timezones()),
)
_NESTED = st.recursive(_KEYS, lambda part: st.lists(part) | st.tuples(part, part) | st.dictionaries(_KEYS, part))


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(_NESTED)
def test_any_nesting_comes_back_the_same(value):
    back = decode(encode(value))
    assert repr(back) == repr(value).replace(".no_cache(", "(")


def test_plain_json_and_long_texts_are_written_as_they_are():
    for value in samples.JSON:
        assert encode(value) == json.dumps(value, separators=(",", ":"))
    assert f'"{"long " * 500}"' in encode({1: (Patch(name="long " * 500),)})


def test_a_record_is_not_made_a_second_time():
    made = []

    class Ticket(BaseModel):
        title: str
        id: uuid.UUID = Field(default_factory=lambda: made.append("id") or uuid.uuid4())

        @field_validator("title")
        @classmethod
        def prefixed(cls, title):
            return f"Re: {title}"

    ticket = Ticket(title="Leak")
    back = decode(encode(ticket))
    assert (back, back.title, made) == (ticket, "Re: Leak", ["id"])
    back.title = "Flood"
    assert back.model_dump(exclude_unset=True) == {"title": "Flood"}


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"rows": [1, (2, Box("hidden"))]}, "type Box (at rows[1][1]) cannot be stored. Use its data"),
        ([Login(password="hidden")], "type SecretStr (at [0].password) cannot be stored. A secret"),
        ({"hidden@a.example": {1: iter([])}}, "list_iterator (at […][…]) cannot be stored. Use list(value)"),
        (defaultdict(lambda: "hidden"), "Use dict(value)"),
        (dt.datetime(2026, 1, 1, tzinfo=Zone()), "ZoneInfo"),
        (pd.DataFrame({"a": [Box("hidden")]}), "type Box"),
        (np.zeros(1, dtype=[("a", object)]), "type ndarray"),
        (Login.model_construct(), "lacks its field 'password'"),
        (Box, "type type"),
        (Sku("hidden"), "return annotation"),
        ([create_model("Twice")(), create_model("Twice")()], "Another class is also called"),
        (holding_itself(), "holds itself"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_type_and_the_place_but_no_value(value, message):
    with pytest.raises(Unstorable, match=re.escape(message)) as raised:
        encode(value)
    assert isinstance(raised.value, StoreError) and "hidden" not in str(raised.value)


def test_whatever_depth_is_written_can_be_read():
    value, deepest = (), None
    with pytest.raises(Unstorable, match="nests"):
        while True:
            deepest, value = (encode(value), value), (value,)
    assert decode(deepest[0]) == deepest[1]


def test_a_class_that_parses_itself_must_be_in_the_annotation():
    text = encode([Sku("a-1")], list[Sku])
    assert decode(text, list[Sku]) == [Sku("a-1")]
    with pytest.raises(Unreadable, match="Sku"):
        decode(text)


def test_a_class_that_the_function_itself_makes_is_refused():
    def give():
        @dataclass
        class Inner:
            n: int

        return Inner(1)

    with pytest.raises(Unstorable, match="Define it outside"):
        encode(give(), give)


def test_the_hint_chooses_among_local_classes_of_one_name():
    def build():
        @dataclass
        class Local:
            n: int

        return Local, lambda: Local(1)

    (first, give_first), (second, give_second) = build(), build()
    text = encode(give_first())
    hints = [dict[str, second], (None, give_first), give_second]
    assert [type(decode(text, hint)) for hint in hints] == [second, first, second]


@pytest.mark.parametrize(
    "make", [lambda fields: create_model("Row", **fields), lambda fields: make_dataclass("Row", _specs(fields))]
)
def test_a_class_may_gain_a_field_with_a_default_and_no_other(make):
    text = encode(make({"a": int})(a=1))
    assert vars(decode(text, make({"a": int, "b": (int, 2)}))) == {"a": 1, "b": 2}
    with pytest.raises(Unreadable, match="lacks the field 'b'"):
        decode(text, make({"a": int, "b": int}))
    with pytest.raises(Unreadable, match="has the field 'a'"):
        decode(text, make({"b": (int, 2)}))


def _specs(fields):
    return [(name, *spec) if isinstance(spec, tuple) else (name, spec) for name, spec in fields.items()]


def test_an_enum_that_lost_the_member_is_unreadable():
    text = encode(enum.Enum("Level", "LOW HIGH").HIGH)
    with pytest.raises(Unreadable, match=r"Level\.HIGH"):
        decode(text, enum.Enum("Level", "LOW"))


@pytest.mark.parametrize(
    "tagged",
    [
        ["dataclass", "this:Zen", {}, {}],
        ["dataclass", "values.test_codec:Box", {"content": 1}, {}],
        ["enum", "builtins:print", "a"],
        ["parsed", "pydantic.types:ImportString", "this"],
        ["defaultdict", "print"],
        ["File", __file__, "image/bmp"],
        ["this.d"],
        ["date", 5],
    ],
    ids=lambda tagged: tagged[0],
)
def test_a_name_in_a_store_imports_and_calls_nothing(tagged):
    with pytest.raises(Unreadable):
        decode(json.dumps({"$": tagged}, separators=(",", ":")))
    assert "this" not in sys.modules


def test_another_process_reads_the_same_values_and_finds_the_same_digests(tmp_path):
    (tmp_path / "texts").write_text("\n".join(map(encode, samples.ALL)))
    code = """
        import sys
        from flowgraph.values import decode
        from flowgraph.values.digests import digest
        from values import samples

        for text, value in zip(open(sys.argv[1]), samples.ALL, strict=True):
            samples.assert_same(decode(text), value)
            print(digest(value).hex())
    """
    printed = output_of(python(code, tmp_path / "texts", PYTHONHASHSEED="7"))
    assert printed.split() == [digest(value).hex() for value in samples.ALL]


def test_another_process_finds_classes_that_are_local_generic_or_imported_late(tmp_path):
    (tmp_path / "late.py").write_text("import enum\nLevel = enum.Enum('Level', 'LOW')\n")
    code = """
        import pathlib, sys
        from typing import Generic, TypeVar
        from pydantic import BaseModel
        from flowgraph.values import Unreadable, decode, encode

        sys.path.insert(0, sys.argv[1])
        file, T = pathlib.Path(sys.argv[1], "text"), TypeVar("T")
        class Page(BaseModel, Generic[T]): items: list[T]
        def build():
            class Local(BaseModel): n: int
            def give():
                from late import Level
                from pydantic import HttpUrl
                return Page[list[Local]](items=[[Local(n=1)]]), HttpUrl("https://a.example/"), Level.LOW
            return give
        give = build()
        if not file.exists():
            file.write_text(encode(give()))
        else:
            try:
                decode(file.read_text())
            except Unreadable as error:
                print(error)
            print(decode(file.read_text(), give) == give(), "numpy" in sys.modules)
    """
    output_of(python(code, tmp_path))
    refusal, found = output_of(python(code, tmp_path)).splitlines()
    assert "late:Level, which is not loaded" in refusal and found == "True False"
