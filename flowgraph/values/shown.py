"""The form in which a value reaches a model: whole and faithful, or not at all.

Text goes as it is, a picture or a PDF as a `File`, and the rest as JSON. `values/text.py` has the forms for logs, which
never fail and may lose something.
"""

import dataclasses
import json
import re
from collections import UserString
from collections.abc import Iterator, Mapping, MappingView, Sequence, Set, ValuesView
from enum import Enum
from fractions import Fraction
from pathlib import PurePath
from typing import Any
from zoneinfo import ZoneInfo

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, to_jsonable_python

from flowgraph.common.errors import StepError
from flowgraph.values.file import KINDS, File, media_type_of
from flowgraph.values.libraries import unpacked
from flowgraph.values.text import SCALARS, fields_of

Part = str | File

_FILE_MARK = re.compile(r'("\\u0000file [0-9a-f]+")')
_BOX = "\0json"
_REFUSAL = "{} cannot be shown to a model: it holds {}. {}."
_WRITE_INSTEAD = "Give text, numbers, lists, dicts, dataclasses, pydantic models, arrays, data frames or a File"


class _NoForm(Exception):
    """Its arguments are what was found, and what to write in its place."""


def shown(value: Any, where: str) -> list[Part]:
    """The text of `value`, cut where it holds a file. `where` starts the message of a `StepError`, as in "The task"."""
    if isinstance(value, str):
        return [str.__str__(value)]  # `str` would give the name of an enum's member
    form = _Form()
    try:
        text = form.json(value)
    except _NoForm as error:
        raise StepError(_REFUSAL.format(where, *error.args)) from None
    except RecursionError:
        raise StepError(f"{where} cannot be shown to a model: it holds itself, or nests too deeply.") from None
    if not form.files:
        return [text]
    return [form.files.get(piece, piece) for piece in _FILE_MARK.split(text) if piece]


def shown_text(value: Any, where: str = "The tool's result") -> str:
    """`shown`, for a place that takes only text."""
    texts = []
    for part in shown(value, where):
        if isinstance(part, File):
            raise StepError(f"{where} can only be text, and it holds {part!r}. Have a step give the file to the agent.")
        texts.append(part)
    return "".join(texts)


def shown_fields(model: BaseModel, without: set[str]) -> dict[str, Any] | None:
    """The other fields of a pydantic model, as the model would be shown with them. `None` if it shows no fields."""
    form = _Form()
    try:
        fields = form.with_files(form.record(model, without))
    except _NoForm as error:
        raise StepError(_REFUSAL.format(f"A {type(model).__name__}", *error.args)) from None
    return fields if isinstance(fields, dict) else None


class _Form:
    """Turns one value into what `json` can write. A file leaves a mark, at which the text is cut afterwards."""

    def __init__(self) -> None:
        self.files: dict[str, File] = {}  # by their marks, as JSON writes those

    def json(self, value: Any) -> str:
        try:
            return json.dumps(value, default=self.of, ensure_ascii=False, check_circular=False)
        except TypeError:  # `json` takes only scalars as keys
            return json.dumps(self.of(value), ensure_ascii=False)

    def of(self, value: Any) -> Any:
        if type(value) in SCALARS:
            return value
        if isinstance(value, UserString | PurePath | ZoneInfo | Fraction):  # their text is all that they are
            return str(value)
        if isinstance(value, Enum):
            return self.of(value.value)
        if isinstance(value, str | int | float):
            return value
        if isinstance(value, File | bytes | bytearray | memoryview):
            return self._mark(value)
        if isinstance(value, BaseModel) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
            return self.record(value)
        if isinstance(value, Mapping):
            return self._mapping(value)
        if isinstance(value, Set) and not isinstance(value, MappingView):  # a dict's keys have an order of their own
            return self._sorted(list(map(self.of, value)))
        if isinstance(value, Sequence | Set | ValuesView):
            return list(map(self.of, value))
        if isinstance(value, Iterator):
            raise _NoForm(f"a {type(value).__name__}, which can be read only once", "Give list(...) of it")
        if (plainer := unpacked(value)) is not value:
            return self.of(plainer)
        try:
            return to_jsonable_python(value)  # dates, decimals, addresses and the like
        except (PydanticSerializationError, ValueError):
            raise _NoForm(f"a value of type {type(value).__qualname__}", f"{_WRITE_INSTEAD} in its place") from None

    def _mark(self, value: File | bytes | bytearray | memoryview) -> str:
        if not isinstance(value, File):
            if not media_type_of(data := bytes(value)):
                raise _NoForm(f"bytes that are not {KINDS}", "If they are text, give .decode() of them")
            value = File(data)
        mark = f"\0file {value.fingerprint}"
        self.files[json.dumps(mark)] = value
        return mark

    def with_files(self, form: Any) -> Any:
        """`form` with files in place of their marks."""
        if not self.files:
            return form
        if isinstance(form, dict):
            return {name: self.with_files(field) for name, field in form.items()}
        return list(map(self.with_files, form)) if isinstance(form, list) else self.files.get(json.dumps(form), form)

    def _sorted(self, elements: list[Any]) -> list[Any]:
        # A set's order differs from process to process, and a resumed run must build the same prompts.
        return sorted(elements, key=self.json)

    def _mapping(self, value: Mapping[Any, Any]) -> dict[str, Any]:
        keys = (self.of(key) for key in value)
        names = [key if isinstance(key, str) else self.json(key) for key in keys]
        if len(set(names)) < len(names):
            raise _NoForm("a dict with two keys that read the same as text", "Give it keys of one type")
        return dict(zip(names, map(self.of, value.values()), strict=True))

    def record(self, value: Any, without: set[str] | None = None) -> Any:
        """Pydantic writes a record, so that its excluded fields and its own serializers hold."""
        serializer = getattr(value, "__pydantic_serializer__", None)
        if serializer is None:
            return self.of(fields_of(value))
        try:
            dumped = serializer.to_python(value, mode="json", by_alias=False, exclude=without, fallback=self._boxed)
        except (PydanticSerializationError, ValueError):  # it holds bytes, or text that is not valid Unicode
            return self.of(serializer.to_python(value, by_alias=False, exclude=without))
        return self._mended(dumped, value.root if getattr(value, "__pydantic_root_model__", False) else value)

    def _boxed(self, value: Any) -> dict[str, str]:
        """A value that pydantic does not know, as text that it will not change. `_mended` opens the box."""
        return {_BOX: self.json(value)}

    def _mended(self, dumped: Any, value: Any) -> Any:
        """Undo what pydantic's JSON loses: it reads bytes as text, writes NaN as null, and leaves sets in any order."""
        if isinstance(value, Iterator) or (dumped is None and isinstance(value, float) and value - value != 0):
            return self.of(value)
        if isinstance(value, bytes | bytearray) and dumped == value.decode(errors="replace"):
            return self.of(value)
        if isinstance(dumped, list):
            value = getattr(value, "root", value)
            is_alike = isinstance(value, Sequence | Set) and len(value) == len(dumped)
            elements = list(map(self._mended, dumped, value if is_alike else [None] * len(dumped)))
            return self._sorted(elements) if is_alike and isinstance(value, Set) else elements
        if isinstance(dumped, dict):
            if _BOX in dumped:
                return json.loads(dumped[_BOX])
            fields = fields_of(value) or {}
            if isinstance(value, dict) and len(dumped) == len(value):  # its keys may have been turned into text
                fields = dict(zip(dumped, value.values(), strict=True))
            return {name: self._mended(field, fields.get(name)) for name, field in dumped.items()}
        return dumped
