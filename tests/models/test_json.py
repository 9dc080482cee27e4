import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowgraph.models import InvalidReply, check_schema, read_json, schema_errors
from model_calls import VERDICT

VALUE = {"approved": True, "reason": 'use ```json\n{"a": [1]}\n``` and a } or a "'}
TEXT = json.dumps(VALUE)
NUMBERS = {"type": "array", "items": {"type": "integer"}}


@pytest.mark.parametrize(
    "reply",
    [
        TEXT,
        f"\ufeff {TEXT}\n",
        f"```json\n{TEXT}\n```",
        f"Here's \"my verdict:\n```\n{TEXT}\n```\nAnything else?",
        f"As [1] says of {{x}} on [0, 1), it is {TEXT}. See [2].",
        f"The schema is {json.dumps(VERDICT)}, so: {TEXT}",
        f'<think>Perhaps {{"approved": false, "reason": "{"x" * 99}"}}</think>{TEXT}',
        f"Given `for (;;) {{ a: 1 }}`:\n```json\n{TEXT}\n```",
    ],
)
def test_the_json_is_found(reply):
    assert read_json(reply, VERDICT) == VALUE


@pytest.mark.parametrize(
    ("reply", "schema", "value"),
    [
        ('{"value": [1, 2]}', NUMBERS, [1, 2]),
        ("They are [1, 2].", NUMBERS, [1, 2]),
        ('```json\n"a [1]"\n```', {"type": "string"}, "a [1]"),
        ("So:\n```\n42\n```", {"type": "integer"}, 42),
        ('{"value": null}', {"type": ["string", "null"]}, None),
        ('{"value": 1}', {"type": "object"}, {"value": 1}),
        ('{"value": 1}', {"anyOf": [{"type": "object"}, {"type": "null"}]}, {"value": 1}),
        ('{"value": {"value": 1}}', {"anyOf": [{"type": "object"}, {"type": "null"}]}, {"value": 1}),
    ],
)
def test_a_root_that_is_no_object_is_read_wrapped_or_bare(reply, schema, value):
    assert read_json(reply, schema) == value


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "I cannot say.",
        '{"first": [1, 2], "second": [3',
        '{"first": oops, "second": [3]}',
        "[[1, 2], [3",
        "See [1]. The list: [[1, 2], [3, 4],]",
        "See [1]. The list: [10, 20, 30, 4",
        "[NaN]",
        "[1e999]",
        "9" * 10_000,
        "[" * 200_000,
        "[" * 100_000 + "]" * 100_000,
        '{"a":' * 200_000,
        "{ " * 200_000,
        '{"a" x} ' * 200_000,
        '```json\n"' + "a" * 500_000,
        "`" * 500_000,
    ],
    ids=lambda reply: reply[:20],
)
def test_no_part_of_broken_json_is_taken_for_the_answer(reply):
    with pytest.raises(InvalidReply):
        read_json(reply, NUMBERS)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('`{}[]"\\\n ajson'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('`{}"a'), inner, max_size=3),
    max_leaves=10,
)


@settings(derandomize=True, database=None, deadline=None)
@given(VALUES, st.sampled_from(["%s", "```json\n%s\n```", "It's this: %s, I think."]), st.sampled_from([None, 2]))
def test_any_object_comes_back_as_it_was_written(value, frame, indent):
    assert read_json(frame % json.dumps({"a": value}, indent=indent), {"type": "object"}) == {"a": value}


def test_errors_name_their_place_and_stay_short():
    schema = {"type": "array", "items": {"$ref": "#/$defs/v"}, "$defs": {"v": VERDICT}}
    assert check_schema(schema) == schema_errors([VALUE], schema) == []
    errors = schema_errors([VALUE, *[{"approved": "y" * 10_000, "reason": ""}] * 1000], schema)
    assert errors[0].startswith("$[1].approved:")
    assert errors[0].endswith("is not of type 'boolean'")
    assert len("".join(errors)) < 5000


def test_a_value_too_deep_to_check_does_not_pass():
    assert schema_errors(json.loads("[" * 800 + "1" + "]" * 800), {"type": "array", "items": {"$ref": "#"}})


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "text"}, "$.type"),
        ({"required": "a"}, "$.required"),
        ({"pattern": "("}, "regex"),
        ({"items": {"$ref": "#/$defs/gone"}}, "points to no schema"),
        ({"$ref": "#"}, "back to itself"),
        ({"enum": {1, 2}}, "not JSON"),
        ([], "an object"),
    ],
)
def test_an_unsound_schema_is_reported(schema, cause):
    assert cause in " ".join(check_schema(schema))


def test_a_field_or_a_constant_called_ref_is_no_reference():
    assert check_schema({"properties": {"$ref": {"const": {"$ref": "elsewhere"}}}}) == []


def test_a_reference_is_never_fetched(tmp_path):
    (tmp_path / "anything.json").write_text("{}")
    schema = {"$ref": (tmp_path / "anything.json").as_uri()}  # fetched, it would let every value pass
    assert "outside the schema" in check_schema(schema)[0]
    assert "outside the schema" in schema_errors(1, schema)[0]
