"""Keeps each long text of a run once, however many records, requests and traces hold it.

In stored JSON, `§` and a digest stand for the text of that digest. The JSON itself is ASCII, so it has no `§`.
"""

from __future__ import annotations

import hashlib
import json
import re
import zlib
from typing import TYPE_CHECKING, Any

from flowgraph.values.text import plain, to_json

if TYPE_CHECKING:
    from flowgraph.store.store import Store

_LONG = 512
_STRING = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")')
_REFERENCE = re.compile("§([0-9a-f]{32})")
_encode = json.JSONEncoder(default=plain, separators=(",", ":")).encode


def _name_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def stored_json(value: Any) -> str:
    return to_json(value, _encode)


def sealed(text: str) -> str:
    """JSON followed by its checksum, for a column that has no other. `Store.unsealed` checks it."""
    return f"{text} {zlib.crc32(text.encode()):08x}"


class Texts:
    def __init__(self, store: Store, run: int) -> None:
        self._store = store
        self._run = run
        self._written: set[str] = set()
        self._read: dict[str, str] = {}

    def pack(self, text: str) -> str:
        """Writes the long texts, so this object must not outlive a transaction that takes them back."""
        return self._shortened(self._with_short_strings(text))

    def _with_short_strings(self, text: str) -> str:
        if len(text) < _LONG:
            return text
        pieces = _STRING.split(text)
        pieces[1::2] = [string if len(string) < _LONG else self._shortened(string) for string in pieces[1::2]]
        return "".join(pieces)

    def _shortened(self, text: str) -> str:
        if len(text) < _LONG:
            return text
        name = _name_of(text)
        if name not in self._written and name not in self._read:
            self._store.execute("INSERT OR IGNORE INTO texts VALUES (?, ?, ?)", self._run, name, text)
            self._written.add(name)
        return f"§{name}"

    def pack_fields(self, fields: dict[str, Any]) -> str:
        """Each field by itself, so that a long one is found among the records' texts."""

        def packed(name: str) -> str:
            if name == "pending":
                return f"[{','.join(map(self.pack_fields, fields[name]))}]"
            return self.pack(stored_json(fields[name]))

        return "{" + ",".join(f'"{name}":{packed(name)}' for name in fields) + "}"

    def pack_trace(self, trace: dict[str, Any]) -> str:
        """The task, and by step number the outputs that are not text, are set apart as the records have them."""
        steps, outputs = list(trace["steps"]), {}
        for number, step in enumerate(steps):
            if not isinstance(step.get("output"), str | int | float | None):
                outputs[str(number)], steps[number] = step["output"], step | {"output": None}
        rest = self._with_short_strings(stored_json(trace | {"task": None, "steps": steps}))
        return f"[{rest},{self.pack(stored_json(trace['task']))},{self.pack_fields(outputs)}]"

    def unpack_trace(self, packed: str) -> dict[str, Any]:
        trace, task, outputs = self.loads(packed)
        for number, output in outputs.items():
            trace["steps"][int(number)]["output"] = output
        return {**trace, "task": task}

    def check(self, packed: str) -> None:
        """Read the texts that it needs, and raise if one is not as it was written."""
        for name in _REFERENCE.findall(packed) if "§" in packed else ():
            if name not in self._read:
                rows = self._store.execute("SELECT text FROM texts WHERE run = ? AND digest = ?", self._run, name)
                if not (rows and isinstance(text := rows[0][0], str) and _name_of(text) == name):
                    raise self._store.damaged()
                self._read[name] = text
                self.check(text)

    def unpack(self, packed: str) -> str:
        if "§" not in packed:
            return packed
        self.check(packed)
        return _REFERENCE.sub(lambda found: self.unpack(self._read[found[1]]), packed)

    def loads(self, packed: str) -> Any:
        return json.loads(self.unpack(packed))
