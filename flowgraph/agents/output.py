"""An agent's `output`: a JSON Schema, or a type that pydantic can check."""

import json
from typing import Any

from pydantic import TypeAdapter, ValidationError

from flowgraph.compiler.graph import Schema
from flowgraph.models import InvalidReply, check_schema, read_json, schema_errors
from flowgraph.values.codec import Codec


def complaints(error: ValidationError) -> list[str]:
    return [f"{'.'.join(map(str, e['loc']))}: {e['msg']}".removeprefix(": ") for e in error.errors()[:20]]


class Output:
    def __init__(self, output: Any) -> None:
        self._adapter: TypeAdapter[Any] | None = None if isinstance(output, dict) else TypeAdapter(output)
        if self._adapter is None and (faults := check_schema(output)):
            raise ValueError(f"The output schema is not valid: {'; '.join(faults)}")
        self.codec = Codec(output) if self._adapter else None
        self.schema: Schema = self._adapter.json_schema() if self._adapter else output
        # References name attributes, where the model sees aliases.
        self.fields: Schema = (
            self._adapter.json_schema(by_alias=False, mode="serialization") if self._adapter else output
        )

    def read(self, text: str) -> Any:
        return self.check(read_json(text, self.schema))

    def check(self, value: Any) -> Any:
        if self._adapter is None:
            faults = schema_errors(value, self.schema)
        else:
            try:
                return self._adapter.validate_json(json.dumps(value))
            except ValidationError as error:
                faults = complaints(error)
        if faults:
            raise InvalidReply("The JSON does not fit the schema: " + "; ".join(faults))
        return value
