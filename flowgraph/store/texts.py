"""Keeps each long text once, however many runs, records, requests and events hold it.

In packed JSON, `§` and a digest stand for the text of that digest. The JSON itself is ASCII, so it has no `§`.
"""

import hashlib
import json
import re
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from flowgraph.store.interface import Store
from flowgraph.store.rows import Change, PutText, UseText
from flowgraph.values.text import plain, to_json

LONG = 512

_STRING = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")')
_REFERENCE = re.compile("§([0-9a-f]{32})")
_encode = json.JSONEncoder(default=plain, separators=(",", ":")).encode


def _digest_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def stored_json(value: Any) -> str:
    return to_json(value, _encode)


def sealed(text: str) -> str:
    """JSON followed by its checksum, for a column that has no other."""
    return f"{text} {zlib.crc32(text.encode()):08x}"


def unsealed(column: Any, store: Store) -> str:
    if not isinstance(column, str) or sealed(column[:-9]) != column:
        raise store.damaged()
    return column[:-9]


class Packer:
    """Packs the JSON of one commit. `changes` has the texts that must be written with it."""

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}

    def pack(self, text: str) -> str:
        if len(text) < LONG:
            return text
        pieces = _STRING.split(text)
        pieces[1::2] = [self._set_apart(string) if len(string) >= LONG else string for string in pieces[1::2]]
        return self._set_apart("".join(pieces))

    def value(self, value: Any) -> str:
        return self.pack(stored_json(value))

    def growing_list(self, values: Iterable[Any]) -> str:
        """For a list that begins as others do, such as a conversation. What they have in common is kept once."""
        pieces: list[str] = []
        size = 0
        for value in values:
            pieces.append(piece := self.value(value))
            size += len(piece)
            if size >= LONG:
                pieces, size = [self._set_apart(",".join(pieces))], 0
        return f"[{','.join(pieces)}]"

    def fields(self, fields: Mapping[str, Any], **packed: str) -> str:
        """An object whose fields are packed one by one, so that a long one is found among the records' texts."""
        parts = {name: self.value(field) for name, field in fields.items() if name not in packed} | packed
        return "{" + ",".join(f'"{name}":{part}' for name, part in parts.items()) + "}"

    def _set_apart(self, text: str) -> str:
        if len(text) < LONG:
            return text
        digest = _digest_of(text)
        self._texts[digest] = text
        return f"§{digest}"

    def changes(self, run_id: str) -> list[Change]:
        changes: list[Change] = []
        inner: set[str] = set()
        for digest, text in self._texts.items():
            inner.update(parts := references_in(text))
            changes.append(PutText(digest, text, json.dumps(parts)))
        return changes + [UseText(run_id, digest) for digest in self._texts if digest not in inner]


def references_in(packed: str) -> list[str]:
    return _REFERENCE.findall(packed) if "§" in packed else []


class Unpacker:
    """Reads packed JSON. It keeps the texts that it has read, so `fetch` can be done ahead, off the event loop."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._texts: dict[str, str] = {}

    def fetch(self, packed: str) -> None:
        """Read the texts that it needs, and raise if one is not as it was written."""
        needed = references_in(packed)
        for digest in needed:  # grows as it goes, since a long conversation would overflow a recursion
            if digest not in self._texts:
                text = self._store.text(digest)
                if not isinstance(text, str) or _digest_of(text) != digest:
                    raise self._store.damaged()
                self._texts[digest] = text
                needed += references_in(text)

    def learn(self, packer: Packer) -> None:
        """Take in texts that are yet to be written."""
        self._texts |= packer._texts

    def unpack(self, packed: str) -> str:
        if "§" not in packed:
            return packed
        self.fetch(packed)
        done, pending = [], [packed]
        while pending:
            if "§" in (piece := pending.pop()):
                pieces = _REFERENCE.split(piece)
                if len(pieces) == 1:
                    raise self._store.damaged()
                pieces[1::2] = map(self._texts.__getitem__, pieces[1::2])
                pending += reversed(pieces)
            else:
                done.append(piece)
        return "".join(done)

    def loads(self, packed: str) -> Any:
        return json.loads(self.unpack(packed))

    def column(self, column: str) -> Any:
        """The value of a column that is packed and sealed."""
        return json.loads(self.text_in(column))

    def text_in(self, column: str) -> str:
        return self.unpack(unsealed(column, self._store))
