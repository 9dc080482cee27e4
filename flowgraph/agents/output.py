"""An agent's `output`: a JSON Schema, or a type that pydantic can check."""

import json
from typing import Any

from pydantic import TypeAdapter, ValidationError

from flowgraph.compiler.graph import Schema
from flowgraph.durable.work import Work
from flowgraph.models import InvalidReply, check_schema, read_json, schema_errors
from flowgraph.values.codec import decode, encode
from flowgraph.values.digests import Digests, digest
from flowgraph.values.errors import Unstorable


def complaints(error: ValidationError) -> list[str]:
    return [f"{'.'.join(map(str, e['loc']))}: {e['msg']}".removeprefix(": ") for e in error.errors()[:20]]


class Output:
    def __init__(self, output: Any) -> None:
        self._adapter: TypeAdapter[Any] | None = None if isinstance(output, dict) else TypeAdapter(output)
        if self._adapter is None and (faults := check_schema(output)):
            raise ValueError(f"The output schema is not valid: {'; '.join(faults)}")
        self.type = output if self._adapter else None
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


class ReadOutput(Work[Any]):
    """What was read from a reply the first time, since a type may fill in a new id or the time."""

    kind = "output"
    suffix = "/output"
    is_free = True

    def __init__(self, turn: Work[Any], reply: str, output: Output, value: Any) -> None:
        super().__init__(turn.job)
        self.turn, self.output = turn, output
        self._reply, self._value = reply, value

    def definition(self) -> str:
        return self.turn.definition()

    def given(self, digests: Digests) -> str:
        return digest(self.turn.given(digests), self._reply).hex()

    async def perform(self) -> Any:
        return self._value

    def encode(self, value: Any) -> str | None:
        try:
            return encode(value, self.output.type)
        except Unstorable:
            return None  # the reply is stored, and is read again

    def decode(self, text: str) -> Any:
        return decode(text, self.output.type)

    def replayed(self, value: Any) -> None:
        """Its turns say whether the step was replayed."""
