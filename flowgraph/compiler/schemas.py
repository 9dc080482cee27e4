"""What a JSON Schema says of a value's type and fields. Where it is unclear, anything is allowed."""

from dataclasses import dataclass
from typing import Any

from flowgraph.compiler.graph import Schema

_WORDS = {"string": "text", "array": "a list", "object": "an object", "boolean": "true or false", "null": "None"}
_KINDS = {"integer": "number", "boolean": "number"}  # which Python takes for one another


@dataclass(frozen=True, slots=True)
class Shape:
    """The alternatives that a schema allows, `null` apart. None at all means that nothing is known."""

    options: tuple[Schema, ...] = ()
    root: Schema | None = None

    @classmethod
    def of(cls, schema: Any, root: Schema | None = None) -> "Shape":
        root = schema if root is None or (isinstance(schema, dict) and "$defs" in schema) else root
        options, pending, seen = [], [schema], set()
        while pending:
            option = pending.pop()
            if not isinstance(option, dict):
                return cls()
            if id(option) in seen:
                continue
            seen.add(id(option))
            if isinstance(pointer := option.get("$ref"), str):
                target: Any = root
                for part in pointer.split("/")[1:]:
                    target = target.get(part) if isinstance(target, dict) else None
                pending.append(target)
            elif "type" not in option and isinstance(choices := option.get("anyOf") or option.get("oneOf"), list):
                pending.extend(choices)
            elif option.get("type") != "null":
                options.append(option)
        return cls(tuple(options), root)

    def allows(self, *types: str) -> bool:
        return not self.options or any(not (own := _types(option)) or own & {*types} for option in self.options)

    def excludes(self, other: "Shape") -> bool:
        """Whether both are known, and no value can be of both."""
        kinds = [{_KINDS.get(t, t) for option in shape.options for t in _types(option)} for shape in (self, other)]
        known = all(shape.options and all(map(_types, shape.options)) for shape in (self, other))
        return known and kinds[0].isdisjoint(kinds[1])

    @property
    def fields(self) -> list[str] | None:
        """The fields that a value can have, or `None` if it can have any."""
        objects = [option for option in self.options if "object" in (_types(option) or {"object"})]
        open_ended = ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf")
        if not self.options or any("properties" not in o or any(map(o.get, open_ended)) for o in objects):
            return None
        return [name for option in objects for name in option["properties"]]

    @property
    def choices(self) -> list[Any] | None:
        """Every value that it allows, if they are listed."""
        listed = [
            [True, False] if _types(option) == {"boolean"} else [option["const"]] if "const" in option else
            option.get("enum") for option in self.options
        ]  # fmt: skip
        return [value for values in listed for value in values or ()] if listed and all(listed) else None

    def field(self, name: str) -> "Shape":
        holders = [option["properties"][name] for option in self.options if name in option.get("properties", ())]
        return Shape.of({"anyOf": holders}, self.root) if holders else Shape()

    def item(self) -> "Shape":
        lists = [option.get("items") for option in self.options if "array" in (_types(option) or {"array"})]
        return Shape.of({"anyOf": lists}, self.root) if lists else Shape()

    def __str__(self) -> str:
        return " or ".join(sorted({_WORDS.get(t, "a number") for option in self.options for t in _types(option)}))


def _types(option: Schema) -> set[str]:
    declared = option.get("type", ())
    return {declared} if isinstance(declared, str) else set(declared)
