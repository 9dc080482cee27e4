"""The openai SDK's clients: one for each event loop and endpoint, over the loop's pool of connections."""

import os
import ssl
from functools import cache
from typing import Any

import httpx2
import openai

from flowgraph.models.http.bounds import limit_size
from flowgraph.models.http.endpoint import NO_KEY, Endpoint
from flowgraph.models.http.loops import PerLoop

_TIMEOUT = httpx2.Timeout(600, connect=30)
_IDLE_SECONDS = 4  # below the 5 after which many servers hang up, which would fail a request just then sent
_MOST_CLIENTS = 256


@cache
def _tls(secure: bool) -> ssl.SSLContext:
    # Loading the trusted certificates is slow, so plain HTTP gets a context that trusts none.
    return httpx2.create_ssl_context() if secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class _Clients:
    def __init__(self) -> None:
        self.pools: dict[bool, httpx2.AsyncClient] = {}
        self.by_endpoint: dict[Endpoint, openai.AsyncOpenAI] = {}

    def add(self, endpoint: Endpoint) -> openai.AsyncOpenAI:
        secure = endpoint.place.startswith("https:")
        if secure not in self.pools:
            unlimited = httpx2.Limits(max_connections=0, keepalive_expiry=_IDLE_SECONDS)  # aiohttp reads 0 as no cap
            self.pools[secure] = openai.DefaultAioHttpClient(
                verify=_tls(secure), limits=unlimited, follow_redirects=False, event_hooks={"response": [limit_size]}
            )
        if len(self.by_endpoint) >= _MOST_CLIENTS:
            self.by_endpoint.clear()
        client = self.by_endpoint[endpoint] = openai.AsyncOpenAI(
            base_url=endpoint.place,
            default_query=endpoint.query,
            api_key=endpoint.key or NO_KEY,
            max_retries=0,
            timeout=_TIMEOUT,
            http_client=self.pools[secure],
            default_headers=_headers(endpoint),
        )
        return client

    async def close(self) -> None:
        for pool in self.pools.values():
            await pool.aclose()


def _headers(endpoint: Endpoint) -> dict[str, Any]:
    if not endpoint.own:
        return {"Authorization": endpoint.authorization} if "@" in str(endpoint.url) else {}
    # The SDK adds these from the environment, where they were put for another host.
    custom = [line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()]
    names = [name for name in ("OpenAI-Organization", "OpenAI-Project", *custom) if name.lower() != "authorization"]
    return {**dict.fromkeys(names, openai.omit), "Authorization": endpoint.authorization}


_CLIENTS = PerLoop(_Clients, _Clients.close)


async def client_for(endpoint: Endpoint) -> openai.AsyncOpenAI:
    clients = await _CLIENTS.get()
    return clients.by_endpoint.get(endpoint) or clients.add(endpoint)
