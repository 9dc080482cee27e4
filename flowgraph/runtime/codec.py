"""A step's output to JSON and back. The return annotation restores what plain JSON would lose."""

import json
from functools import cached_property
from typing import Any

from pydantic import PydanticUserError, TypeAdapter

from flowgraph.runtime.outcome import StoreError
from flowgraph.runtime.values import brief, fields_of

_dumps = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode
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
        except PydanticUserError:
            return None  # a class that pydantic does not know: its values are refused when they come

    def round_trip(self, value: Any) -> tuple[str, str, Any]:
        """The record's kind and text, and the value as a resumed run will see it."""
        # Plain JSON is the second try for a value that belies its annotation, as `None` from a `-> Report`.
        for kind in ("json",) if self.annotation in _PLAIN or self.adapter is None else ("typed", "json"):
            try:
                text = _dumps(self._dump(value) if kind == "typed" else value)
                back = self.load(kind, text)
                if _same(value, back):
                    return kind, text, back
            except (TypeError, ValueError, RecursionError):
                continue
        raise StoreError(
            f"Its output cannot be stored as JSON and come back the same: {type(value).__name__} {brief(repr(value))}. "
            "Return JSON values, or annotate the return type so that dates, sets, dataclasses and models are restored."
        )

    def _dump(self, value: Any) -> Any:
        assert self.adapter
        return self.adapter.dump_python(value, mode="json", by_alias=False, round_trip=True, warnings="error")

    def load(self, kind: str, text: str) -> Any:
        if kind == "typed" and self.adapter:
            return self.adapter.validate_json(text, by_alias=False, by_name=True)
        return json.loads(text)


def _same(value: Any, back: Any) -> bool:
    """Equal, except that a tuple with no annotation may come back as a list."""
    if type(value) is type(back) and value == back:
        return True
    if isinstance(value, list | tuple) and isinstance(back, list | tuple):
        return len(value) == len(back) and all(map(_same, value, back))
    before, after = fields_of(value), fields_of(back)
    if before is None or after is None:
        return bool(value == back)
    same_kind = type(value) is type(back) or (isinstance(value, dict) and isinstance(back, dict))
    return same_kind and before.keys() == after.keys() and all(_same(before[name], after[name]) for name in before)
