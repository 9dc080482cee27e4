"""Replies that outlive their run."""

import json
import time
from dataclasses import dataclass
from typing import Any

from flowgraph.store.interface import Store
from flowgraph.store.rows import PutReply
from flowgraph.values.digests import digest


@dataclass(frozen=True, slots=True)
class Cache:
    """`sample` tells apart runs that are alike and yet must not share replies, such as equal tasks of one `map`."""

    store: Store
    sample: str

    async def reply(self, key: bytes) -> Any:
        text = await self.store.call_briefly(self.store.reply, digest(key.hex(), self.sample))
        return text and json.loads(text)

    async def keep(self, key: bytes, reply: Any) -> None:
        if written := self.store.commit([PutReply(digest(key.hex(), self.sample), json.dumps(reply), time.time())]):
            await written
