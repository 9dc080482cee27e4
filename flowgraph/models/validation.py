"""Checking values against a JSON Schema, and the schema itself. No `$ref` is ever fetched."""

import difflib
import json
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING, Any

from pydantic_core import SchemaError, SchemaValidator, core_schema

from flowgraph.models.schemas import Schema, map_schema

if TYPE_CHECKING:
    from jsonschema import ValidationError
    from jsonschema.protocols import Validator

_MOST_ERRORS = 10
_LONGEST_MESSAGE = 300
_OTHER_KEYWORDS = {
    *("title", "description", "default", "examples", "example", "deprecated", "readOnly", "writeOnly", "nullable"),
    *("then", "else", "definitions", "dependencies", "additionalItems", "minContains", "maxContains"),
    *("contentEncoding", "contentMediaType", "contentSchema", "discriminator"),
}


def schema_errors(value: Any, schema: Schema) -> list[str]:
    """The first few ways in which `value` breaks `schema`, each with its place."""
    validator, faults = _compile(json.dumps(schema))
    if validator is None:
        return [f"the schema is unsound: {fault}" for fault in faults]
    try:
        return [_describe(error) for error in islice(validator.iter_errors(value), _MOST_ERRORS)]
    except RecursionError:
        return ["$: nested too deeply to check"]


def check_schema(schema: Schema) -> list[str]:
    """What is wrong with the schema itself."""
    try:
        return list(_compile(json.dumps(schema, allow_nan=False))[1]) or _stray_keywords(schema)
    except (TypeError, ValueError) as error:
        return [f"$: not JSON: {error}"]
    except RecursionError:
        return ["$: nested too deeply to check"]


@lru_cache(maxsize=512)
def _compile(text: str) -> "tuple[Validator | None, tuple[str, ...]]":
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry

    schema = json.loads(text)
    if not isinstance(schema, dict) or not isinstance(schema.get("$schema", ""), str):
        return None, ("$: a schema is an object, and its $schema a string",)
    draft = validators.validator_for(schema, default=Draft202012Validator)
    meta = draft(draft.META_SCHEMA, format_checker=draft.FORMAT_CHECKER)
    faults = list(dict.fromkeys(map(_describe, islice(meta.iter_errors(schema), _MOST_ERRORS)))) or _ref_faults(schema)
    draft = validators.extend(draft, {"pattern": _check_pattern})  # type: ignore[no-untyped-call]
    # An empty registry has no way to retrieve; the default one would go to the network.
    return (None, tuple(faults)) if faults else (draft(schema, registry=Registry()), ())


@lru_cache(maxsize=512)
def _linear_matcher(pattern: str) -> Callable[[str], Any] | None:
    """Python's engine can take hours on a pattern as plain as `^(\\w+ ?)*$`, and nothing can interrupt it."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python
    except (SchemaError, ValueError):  # look-around and back-references
        return None


def _check_pattern(validator: Any, pattern: str, value: Any, schema: Schema) -> Iterator["ValidationError"]:
    from jsonschema import ValidationError

    if isinstance(value, str) and not (_linear_matcher(pattern) or re.compile(pattern).search)(value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def unbounded_patterns(schema: Schema) -> list[str]:
    """The patterns of a sound schema that cannot be matched in linear time, which a model's own may not hold."""
    found: list[str] = []

    def visit(node: Schema) -> Schema:
        found.extend(node.get("patternProperties", ()))
        if "pattern" in node and not _linear_matcher(node["pattern"]):
            found.append(node["pattern"])
        return node

    map_schema(schema, visit)
    return found


def _stray_keywords(schema: Schema) -> list[str]:
    """JSON Schema ignores what it does not know, so `{"vote": "string"}` would allow anything."""
    from jsonschema import Draft202012Validator

    known = {*Draft202012Validator.VALIDATORS, *_OTHER_KEYWORDS}
    faults: list[str] = []

    def visit(node: Schema) -> Schema:
        strays = [key for key in node if key not in known and not key.startswith(("x-", "$"))]
        for key in strays:
            if near := difflib.get_close_matches(key, known, n=1, cutoff=0.85):
                faults.append(f"{key!r} is no keyword; did you mean {near[0]!r}?")
            elif not node.keys() & Draft202012Validator.VALIDATORS:
                faults.append(f'{key!r} is no keyword; an object\'s fields go in {{"type": "object", "properties": …}}')
        return node

    map_schema(schema, visit)
    return faults[:_MOST_ERRORS]


def _ref_faults(schema: Schema) -> list[str]:
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
    faults: dict[str, None] = {}

    def fault_in(ref: str | None) -> str | None:
        followed = set()
        while ref is not None:
            if not ref.startswith("#"):
                return f"$ref {ref!r} points outside the schema; put its target under $defs"
            if ref in followed:
                return f"$ref {ref!r} leads only back to itself"
            followed.add(ref)
            try:
                target = resolver.lookup(ref).contents
            except (Unresolvable, ValueError, TypeError):
                target = None
            if not isinstance(target, dict | bool):
                return f"$ref {ref!r} points to no schema"
            ref = target.get("$ref") if isinstance(target, dict) else None
        return None

    def visit(node: Schema) -> Schema:
        if fault := fault_in(node.get("$ref")) or fault_in(node.get("$dynamicRef")):
            faults[fault] = None
        return node

    map_schema(schema, visit)
    return list(faults)


def _describe(error: "ValidationError") -> str:
    message = error.message
    if len(message) > _LONGEST_MESSAGE:  # the value comes first and the rule last
        message = f"{message[: _LONGEST_MESSAGE // 3]} … {message[-_LONGEST_MESSAGE * 2 // 3 :]}"
    return f"{error.json_path}: {message}"
