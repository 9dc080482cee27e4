"""A step's output to JSON and back. The return annotation restores what plain JSON would lose."""

import json
from contextlib import suppress
from functools import cached_property
from typing import Any

from pydantic import PydanticUserError, TypeAdapter
from pydantic_core import SchemaError

from flowgraph.common.errors import StoreError
from flowgraph.values.text import fields_of

dumps = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode
_PLAIN = (Any, str, int, bool, list, dict, None, type(None))


class Codec:
    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation

    @cached_property
    def adapter(self) -> TypeAdapter[Any] | None:
        if self.annotation is Any:
            return None
        try:
            return TypeAdapter(self.annotation)
        except (PydanticUserError, SchemaError):
            return None  # a class that pydantic does not know: its values are refused when they come

    @property
    def schema(self) -> dict[str, Any] | None:
        try:
            return self.adapter and self.adapter.json_schema(by_alias=False, mode="serialization")
        except PydanticUserError:
            return None

    def round_trip(self, value: Any) -> tuple[str, str, Any]:
        """The record's kind and text, and the value as a resumed run will see it."""
        # Plain JSON is the second try for a value that belies its annotation, as `None` from a `-> Report`.
        for kind in ("json",) if self.annotation in _PLAIN or self.adapter is None else ("typed", "json"):
            try:
                text = dumps(self._dump(value) if kind == "typed" else value)
                back = self.load(kind, text)
                if _same(value, back):
                    return kind, text, back
            except Exception:  # the user's validators and comparisons may raise anything
                continue
        raise StoreError(
            f"Its output cannot be stored as JSON and come back the same: {obstacle_in(value)}. Return JSON values, "
            "or annotate the return type so that dates, sets, dataclasses and models are restored."
        )

    def _dump(self, value: Any) -> Any:
        assert self.adapter
        return self.adapter.dump_python(value, mode="json", by_alias=False, round_trip=True, warnings="error")

    def load(self, kind: str, text: str) -> Any:
        """Raises `ValueError` if the annotated type has changed so that the record no longer fits."""
        if kind != "typed":
            return json.loads(text)
        if self.adapter is None:
            raise ValueError("the return type is no longer known")
        return self.adapter.validate_json(text, by_alias=False, by_name=True)


def obstacle_in(value: Any) -> str:
    """What keeps a value from being JSON. It gives types and no values, since the message is stored."""
    with suppress(RecursionError):
        return _obstacle(value) or "it holds a number or a text that JSON would change"
    return "it holds itself, or nests too deeply"


def _obstacle(value: Any) -> str | None:
    if isinstance(value, float) and value - value != 0:
        return f"it holds the float {value}"
    if isinstance(value, str | int | float | None):
        return None
    fields = fields_of(value)
    for key in fields or ():
        if not isinstance(key, str):
            return f"it holds a dict with a key of type {type(key).__name__}"
    parts = value if type(value) in (list, tuple) else (fields or {}).values()
    inside = next(filter(None, map(_obstacle, parts)), None)
    if isinstance(value, dict) or type(value) in (list, tuple):
        return inside
    return f"it holds a value of type {type(value).__name__}" + (f", and {inside}" if inside else "")


def _same(value: Any, back: Any) -> bool:
    """Equal, except that a tuple with no annotation may come back as a list."""
    if type(value) is type(back) and value == back:
        return True
    if type(value) in (list, tuple) and isinstance(back, list | tuple):
        return len(value) == len(back) and all(map(_same, value, back))
    before, after = fields_of(value), fields_of(back)
    if before is None or after is None:
        return bool(value == back)
    same_kind = type(value) is type(back) or (isinstance(value, dict) and isinstance(back, dict))
    return same_kind and before.keys() == after.keys() and all(_same(before[name], after[name]) for name in before)
