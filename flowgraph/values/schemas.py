"""What a type annotation says of a value, for the compiler's checks."""

from typing import Any

from pydantic import PydanticUserError, TypeAdapter
from pydantic_core import SchemaError


def schema_of(annotation: Any) -> dict[str, Any] | None:
    """Its JSON Schema, or `None` for `Any` and for a class that pydantic does not know."""
    if annotation is Any:
        return None
    try:
        return TypeAdapter(annotation).json_schema(by_alias=False, mode="serialization")
    except (PydanticUserError, SchemaError):
        return None
