"""The replies that 0.1 cached."""

import json
from typing import Any

from flowgraph.agents.model_calls import ModelTurn
from flowgraph.durable.cache import Cache
from flowgraph.format_1.keys import Keys, agent_of
from flowgraph.format_1.values import digest


async def cached_reply(turn: ModelTurn[Any], cache: Cache) -> Any:
    """Their keys left out a server that the environment chose, so for one of those a reply may be another's."""
    if turn.calls.model.server_is_from_environment:
        return None
    for key in turn.job.run.shared(Keys).of(turn):
        at_server = digest(key.hex(), agent_of(turn.job).agent.base_url)
        if text := await cache.store.call_briefly(cache.store.reply, digest(at_server.hex(), cache.sample), True):
            return json.loads(text)
    return None
