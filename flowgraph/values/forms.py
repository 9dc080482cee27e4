"""A value that is not plain JSON, taken apart into a tag and simpler values, and built again from those.

Storing and digesting both go by these forms, so they agree on what makes up a value.
"""

import datetime as dt
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from pydantic import Secret, SecretBytes, SecretStr

from flowgraph.values import records, standard
from flowgraph.values.errors import Unreadable, Unstorable

SECRETS = (Secret, SecretStr, SecretBytes)
_LIBRARIES = {"numpy": "flowgraph.values.numpy_forms", "pandas": "flowgraph.values.pandas_forms"}


def library_of(value: Any) -> str:
    """The top package of a value's class. This tells an array or a frame without importing numpy or pandas."""
    return str(type(value).__module__).partition(".")[0]


def take_apart(value: Any) -> list[Any]:
    """`[tag, *parts]`. If the tag is one of `records.BUILDERS`, the first part is the value's class."""
    if form := standard.FORMS.get(type(value)):
        return [form[0], *form[1](value)]
    parts: list[Any] | None = None
    if module := _LIBRARIES.get(library_of(value)):
        parts = importlib.import_module(module).take_apart(value)
    elif not isinstance(value, SECRETS):
        parts = records.take_apart(value)
    if parts is None:
        raise Unstorable(f"a value of type {type(value).__name__}", _advice(value))
    return parts


def builder_of(tag: str) -> Callable[..., Any]:
    build = standard.BUILDERS.get(tag) or records.BUILDERS.get(tag)
    if build is None and (module := _LIBRARIES.get(library := tag.partition(".")[0])):
        try:
            build = importlib.import_module(module).BUILDERS.get(tag)
        except ImportError as error:
            raise Unreadable(f"A stored value needs {library}: pip install {library}") from error
    if build is None:
        raise Unreadable(f"A stored value is of the kind '{tag}', which this version of flowgraph does not know.")
    return build


def _advice(value: Any) -> str:
    if isinstance(value, SECRETS):
        return "A secret is never written to a store. Give it to the steps that need it through deps=."
    if isinstance(value, dt.tzinfo):
        return 'Use a time zone of the standard library, as in value.astimezone(ZoneInfo("Europe/Paris")).'
    if isinstance(value, Iterator) or type(value).__name__.endswith(("_keys", "_values", "_items")):
        return "Use list(value)."
    if library_of(value) in _LIBRARIES:
        return "Use a plain array, Series or DataFrame, or lists and dicts."
    return (
        "Use its data, as a dict, a dataclass or a pydantic model. "
        "Give a client or a connection to the steps that need it through deps=."
    )
