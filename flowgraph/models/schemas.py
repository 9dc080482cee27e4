"""Reshaping a JSON Schema for a provider. The user's schema is never changed."""

from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

WRAPPER_KEY = "value"

_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_HOLD_SCHEMAS = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}
_STRICT_KEYWORDS = {
    *("type", "title", "description", "enum", "const", "anyOf", "$ref", "$defs", "$schema"),
    *("properties", "required", "additionalProperties", "items", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}


def map_schema(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """A copy with `change` applied to every subschema, innermost first. Data such as an `enum` is left alone."""
    if isinstance(schema, list):
        return [map_schema(part, change) for part in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _HOLD_SCHEMAS:
            copy[keyword] = map_schema(value, change)
        elif keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            copy[keyword] = {name: map_schema(part, change) for name, part in value.items()}
    return change(copy)


def is_object(schema: Schema) -> bool:
    return bool(schema.get("type", "object" if "properties" in schema else None) == "object")


def as_object(schema: Schema) -> Schema:
    """Providers take only an object as the root, so anything else becomes the one field of an object."""
    if is_object(schema):
        return {"type": "object", **schema}
    inner = moved(schema, f"/properties/{WRAPPER_KEY}", staying=("#/$defs/", "#/definitions/"))
    root: Schema = {key: inner.pop(key) for key in ("$schema", "$id", "$defs", "definitions") if key in inner}
    wrapper = {"properties": {WRAPPER_KEY: inner}, "required": [WRAPPER_KEY], "additionalProperties": False}
    return {"type": "object", **wrapper, **root}


def moved(schema: Schema, pointer: str, staying: tuple[str, ...] = ()) -> Schema:
    """The schema with its `$ref`s made right for a place inside another, but for those into the parts `staying`."""

    def repoint(node: Schema) -> Schema:
        ref = node.get("$ref", "")
        if (ref == "#" or ref.startswith("#/")) and not ref.startswith(staying):
            node["$ref"] = f"#{pointer}{ref[1:]}"
        return node

    copy: Schema = map_schema(schema, repoint)
    return copy


def as_strict(schema: Schema) -> Schema | None:
    """The schema as strict mode wants it, or `None` if that would rule out an answer that the schema describes."""
    fits = "anyOf" not in schema

    def close(node: Schema) -> Schema:
        nonlocal fits
        fits = fits and _fits_strict_mode(node)
        return {**node, "additionalProperties": False} if "properties" in node else node

    strict: Schema = map_schema(schema, close)
    return strict if fits else None


def _fits_strict_mode(node: Schema) -> bool:
    if "$ref" in node:
        return len(node) == 1
    if not node.keys() <= _STRICT_KEYWORDS or not ("type" in node or "anyOf" in node):
        return False
    types = node.get("type", ())
    if "array" in types and not isinstance(node.get("items"), dict):
        return False
    if "object" not in types:
        return "properties" not in node
    fields = node.get("properties", {})
    return (
        bool(fields)
        and fields.keys() == set(node.get("required", ()))
        and all(isinstance(field, dict) for field in fields.values())
        and node.get("additionalProperties", False) is False
    )
