"""Replies that outlive their run."""

import json
import time
from dataclasses import dataclass
from typing import Any

from flowgraph.store.database import checksum
from flowgraph.store.store import Store
from flowgraph.values.digests import digest


@dataclass(frozen=True, slots=True)
class Cache:
    """`sample` tells apart runs that are alike and yet must not share replies, such as equal tasks of one `map`."""

    store: Store
    sample: str

    def cached_reply(self, key: bytes) -> Any:
        key = digest(key.hex(), self.sample)
        for text, written in self.store.execute("SELECT value, checksum FROM replies WHERE key = ?", key):
            if checksum(key, "turn", text) != written:
                raise self.store.damaged()
            return json.loads(text)
        return None

    def cache_reply(self, key: bytes, reply: Any) -> None:
        key, text = digest(key.hex(), self.sample), json.dumps(reply)
        insert = "INSERT OR REPLACE INTO replies VALUES (?, ?, ?, ?)"
        self.store.execute(insert, key, text, checksum(key, "turn", text), time.time())
