"""Makes up a value that fits a JSON Schema."""

import math
import re
from collections.abc import Callable
from typing import Any

from flowgraph.compiler.graph import Schema

Choose = Callable[[int], int]
"""Gives a number below its argument. Zero is always the plainest choice."""
Matching = Callable[[Schema], str]
"""Gives a text for a schema that has a `pattern`."""

_DEEPEST = 30
_FORMATS = {
    "date-time": "2030-01-01T12:00:00Z",
    "date": "2030-01-01",
    "time": "12:00:00",
    "duration": "PT1H",
    "email": "someone@example.com",
    "uri": "https://example.com/",
    "hostname": "example.com",
    "ipv4": "192.0.2.1",
    "ipv6": "2001:db8::1",
    "uuid": "00000000-0000-4000-8000-000000000000",
    "uuid4": "00000000-0000-4000-8000-000000000000",
}
_MULTIPLES = (1, 2, 3, 100, 0, 1000, -1, 25, 1_000_000)
_ODD_TEXTS = ("", "{task}", "a -> b", "两行\ntwo lines")


def plainest(_: int) -> int:
    return 0


def example_of(
    schema: Schema, name: str = "example", choose: Choose = plainest, matching: Matching | None = None
) -> Any:
    """By default booleans are true, lists have two items, every field is filled, and text is its field's name.

    Without `matching`, raises `ValueError` for a `pattern` that neither plain text nor one of its `examples` matches.
    """
    return _Maker(schema, choose, matching).value(schema, name, ())


class _Maker:
    def __init__(self, root: Schema, choose: Choose, matching: Matching | None) -> None:
        self._root = root
        self._choose = choose
        self._matching = matching

    def _pick(self, options: Any) -> Any:
        return options[self._choose(len(options)) if len(options) > 1 else 0]

    def value(self, schema: Any, name: str, inside: tuple[str, ...], nth: int = 0) -> Any:
        """`inside` holds the `$ref`s followed so far, and `nth` keeps the items of a list apart."""
        schema = schema if isinstance(schema, dict) else {}
        if len(inside) > _DEEPEST:
            raise ValueError(f"The schema of '{name}' holds itself without end.")
        # Within itself, a recursive schema gets only what it must have.
        least = len(set(inside)) < len(inside)
        if pointer := schema.get("$ref"):
            return self.value(_merged(schema, "$ref", [self._target(pointer)]), name, (*inside, pointer), nth)
        if "allOf" in schema:
            parts = [_merged(p, "$ref", [self._target(p["$ref"])]) if _refers(p) else p for p in schema["allOf"]]
            return self.value(_merged(schema, "allOf", parts), name, inside, nth)
        for union in ("anyOf", "oneOf"):
            if union in schema:
                options = sorted(schema[union], key=lambda option: (option == {"type": "null"}) != least)
                option = min(options, key=lambda option: any(p in str(option) for p in inside)) if least else None
                return self.value(_merged(schema, union, [option or self._pick(options)]), name, inside, nth)
        if "const" in schema:
            return schema["const"]
        if listed := schema.get("enum"):
            return listed[(self._choose(len(listed)) + nth) % len(listed)]
        kinds = schema.get("type") or ("object" if "properties" in schema else "array" if "items" in schema else "")
        match (
            kinds if isinstance(kinds, str) else self._pick(sorted(kinds, key=lambda kind: (kind == "null") != least))
        ):
            case "null":
                return None
            case "boolean":
                return (self._choose(2) + nth) % 2 == 0
            case "integer" | "number" as kind:
                return self._number(schema, kind == "integer", nth)
            case "array":
                return self._list(schema, name, inside, least)
            case "object":
                return self._object(schema, name, inside, least, nth)
        return self._text(schema, f"{name} {nth + 1}" if nth else name)

    def _target(self, pointer: str) -> Any:
        target: Any = self._root
        for part in pointer.split("/")[1:]:
            target = target[int(part) if isinstance(target, list) else part.replace("~1", "/").replace("~0", "~")]
        return target

    def _number(self, schema: Schema, whole: bool, nth: int) -> float:
        above, below = schema.get("exclusiveMinimum", -math.inf), schema.get("exclusiveMaximum", math.inf)
        low = max(schema.get("minimum", -math.inf), above)
        high = min(schema.get("maximum", math.inf), below)
        step = schema.get("multipleOf", 1)
        ends = [end for end in (low, high) if math.isfinite(end)]
        near_ends = [(round(end / step) + offset) * step for end in ends for offset in (0, 1, -1, 2, -2)]
        between = [sum(ends) / 2] if len(ends) == 2 and not (whole or "multipleOf" in schema) else []
        tried = dict.fromkeys([*(n * step for n in _MULTIPLES), *between, *near_ends])
        fitting = [n for n in tried if low <= n <= high and above < n < below and not (whole and n % 1)]
        if not fitting:
            raise ValueError(f"No number fits {schema}.")
        number = fitting[(self._choose(len(fitting)) + nth) % len(fitting)]
        return int(number) if whole else float(number)

    def _text(self, schema: Schema, plain: str) -> str:
        if known := _FORMATS.get(schema.get("format", "")):
            return known
        shortest, longest = schema.get("minLength", 0), schema.get("maxLength")
        tried = [
            text.ljust(shortest, "x")[-longest:] if longest else text.ljust(shortest, "x")
            for text in (plain, *_ODD_TEXTS)
        ]
        tried += [text for text in (*schema.get("examples", ()), schema.get("default")) if isinstance(text, str)]
        pattern = schema.get("pattern", "")
        try:
            re.compile(pattern)
        except re.error as error:  # pydantic takes some that Python does not
            raise ValueError(f"No text can be made for the pattern {pattern!r}: {error}.") from None
        if not (fitting := [text for text in tried if re.search(pattern, text) and not (text and longest == 0)]):
            if self._matching:
                return self._matching(schema)
            raise ValueError(f"No text is known for '{plain}' that matches {pattern!r}. Add examples to its schema.")
        return str(self._pick(fitting))

    def _list(self, schema: Schema, name: str, inside: tuple[str, ...], least: bool) -> list[Any]:
        first, rest = schema.get("prefixItems", []), schema.get("items", {})
        wanted = len(first) or (0 if least else self._pick((2, 1, 0, 3)))
        count = min(max(wanted, schema.get("minItems", 0)), schema.get("maxItems", math.inf))
        items = [self.value(item, name, inside) for item in first[:count]]
        items += [self.value(rest, name, inside, nth) for nth in range(count - len(items))]
        if not schema.get("uniqueItems"):
            return items
        items += [_Maker(self._root, plainest, self._matching).value(rest, name, inside, nth) for nth in range(count)]
        return [item for n, item in enumerate(items) if item not in items[:n]][:count]

    def _object(self, schema: Schema, name: str, inside: tuple[str, ...], least: bool, nth: int) -> dict[str, Any]:
        required, others = schema.get("required", ()), schema.get("additionalProperties")
        fields = dict(schema.get("properties", {}))
        fields |= {key: others for key in required if key not in fields}
        kept = [key for key in fields if key in required or not (least or self._choose(2))]
        spare = max(schema.get("minProperties", 0) - len(kept), isinstance(others, dict) and not (fields or least))
        keys = [self.value(schema.get("propertyNames"), name, inside, n) for n in range(spare)]
        return {key: self.value(fields.get(key, others), key, inside, nth) for key in (*kept, *keys)}


def _refers(schema: Any) -> bool:
    return isinstance(schema, dict) and "$ref" in schema


def _merged(schema: Schema, without: str, parts: list[Any]) -> Schema:
    merged = {key: value for key, value in schema.items() if key != without}
    for part in (part for part in parts if isinstance(part, dict)):
        both = {key: [*merged.get(key, ()), *part[key]] for key in ("required",) if key in part}
        fields = {key: merged.get(key, {}) | part[key] for key in ("properties",) if key in part}
        merged |= part | both | fields
    return merged
