"""A value as the JSON text that a store keeps, and back.

Plain JSON is written as it is. Any other value is written as `{"$": [tag, *parts]}`, and so is a dict that has the key
`$` itself. `forms` has the tags.
"""

import json
from json.encoder import encode_basestring_ascii
from typing import Any

from flowgraph.values import records
from flowgraph.values.classes import Classes
from flowgraph.values.errors import Unreadable, Unstorable
from flowgraph.values.forms import builder_of, take_apart
from flowgraph.values.read_only import ReadOnly, ordinary
from flowgraph.values.standard import BETWEEN_SURROGATES

_write = json.JSONEncoder(check_circular=False, separators=(",", ":")).encode
_read = json.JSONDecoder().decode
_MOST_BITS = 2000  # Python can be set to refuse decimal numbers of over 640 digits
_DEEPEST = 200  # well within what the JSON parser can read back, however deep the stack is by then


def encode(value: Any, annotation: Any = Any) -> str:
    """ASCII JSON from which `decode` gives an equal value, of the same types at every depth, or else `Unstorable`."""
    kind = type(value)
    if kind is str and value.isascii():
        return encode_basestring_ascii(value)
    if (kind is int and value.bit_length() < _MOST_BITS) or (kind is float and value - value == 0):
        return repr(value)
    if value is None or kind is bool:
        return "null" if value is None else "true" if value else "false"
    try:
        return _write(_packed(value, Classes(annotation), 0))
    except RecursionError:
        raise Unstorable(
            f"a value that holds itself, or nests over {_DEEPEST} deep,", "Refer to its parts by an id instead."
        ) from None


def decode(text: str, annotation: Any = Any) -> Any:
    """The value that `encode` was given, or else `Unreadable`.

    The annotation only helps to find classes. It may also be a tuple of types and functions. A function stands for the
    classes that it refers to and the modules that it imports.
    """
    try:
        if '{"$":' not in text:
            return _read(text)
        classes = Classes(annotation)
        return json.loads(text, object_hook=lambda found: _built(found["$"], classes) if "$" in found else found)
    except Unreadable:
        raise
    except Exception as error:  # each library has its own errors for parts that do not fit
        raise Unreadable(f"A stored value cannot be rebuilt ({type(error).__name__}).") from error


def _packed(value: Any, classes: Classes, depth: int) -> Any:
    kind = type(value)
    if kind is str:
        if value.isascii() or not BETWEEN_SURROGATES.search(value):
            return value
    elif kind is int:
        if value.bit_length() < _MOST_BITS:
            return value
    elif value is None or kind is bool or (kind is float and value - value == 0):
        return value
    elif depth > _DEEPEST:
        raise RecursionError
    elif kind is list:
        return _packed_elements(value, classes, depth + 1, "[{}]")
    elif kind is dict and _has_plain_keys(value):
        fields = {}
        try:
            for key, field in value.items():
                fields[key] = _packed(field, classes, depth + 1)
        except Unstorable as error:
            # A key that is no name, such as an address, is the user's data, and is kept out of the message.
            error.where = (f".{key}" if key.isidentifier() else "[…]") + error.where
            raise
        return fields
    elif isinstance(value, ReadOnly):
        return _packed(ordinary(value), classes, depth)
    return {"$": _tagged(value, classes, depth + 1)}


def _has_plain_keys(value: dict[Any, Any]) -> bool:
    for key in value:
        if type(key) is not str or (not key.isascii() and BETWEEN_SURROGATES.search(key)):
            return False
    return "$" not in value


def _packed_elements(elements: list[Any], classes: Classes, depth: int, place: str) -> list[Any]:
    packed = []
    try:
        for element in elements:
            packed.append(_packed(element, classes, depth))
    except Unstorable as error:
        error.where = place.format(len(packed)) + error.where
        raise
    return packed


def _tagged(value: Any, classes: Classes, depth: int) -> list[Any]:
    tag, *parts = take_apart(value)
    if tag in records.BUILDERS:
        kind = parts.pop(0)
        if tag == "parsed" and not _may_parse(kind, classes):
            raise Unstorable(f"a value of type {kind.__name__}", "Name that type in the step's return annotation.")
        return [tag, classes.reference_to(kind), *_packed_elements(parts, classes, depth, "")]
    place = "[{}]" if tag == "tuple" else ".tzinfo" if tag in ("datetime", "time") else "[…]"
    packed = _packed_elements(parts, classes, depth, place)
    if tag in ("set", "frozenset"):
        packed.sort(key=_write)
    return [tag, *packed]


def _may_parse(kind: type, classes: Classes) -> bool:
    """Such a class's own code reads the stored data, so the program must have chosen it, and not the store."""
    return kind.__module__ == "pydantic.networks" or classes.is_hinted(kind)


def _built(tagged: list[Any], classes: Classes) -> Any:
    tag, *parts = tagged
    if tag in records.BUILDERS:
        parts[0] = kind = classes.resolve(parts[0])
        if tag == "parsed" and not _may_parse(kind, classes):
            raise Unreadable(f"A stored value is of type {kind.__name__}, which the return annotation no longer names.")
    return builder_of(tag)(*parts)
