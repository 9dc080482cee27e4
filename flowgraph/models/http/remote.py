"""A model behind HTTP: picks the transport for each request."""

import asyncio
import json
import os
import re
from collections.abc import Awaitable
from contextlib import aclosing
from functools import cached_property
from typing import Any

from flowgraph.common.open_files import is_out_of_files
from flowgraph.common.secrets import secrets_in
from flowgraph.models.base import CHARACTERS_A_TOKEN, Model, ModelError, OnToken, Reply, Request
from flowgraph.models.failures import FormatRefused, OutOfFiles, scrub
from flowgraph.models.http import fast_path, through_litellm
from flowgraph.models.http.bounds import Deadline
from flowgraph.models.http.endpoint import Endpoint
from flowgraph.models.http.reply_reader import ReplyReader
from flowgraph.models.http.request_body import build_body
from flowgraph.models.prices import Prices
from flowgraph.runtime.executors import on_thread
from flowgraph.runtime.scheduler import current_job

_TRIES_FOR_A_FILE, _SECONDS_BETWEEN_TRIES = 600, 0.1
_AN_ADDRESS = re.compile(r"_(API_BASE|BASE_URL|URL|ENDPOINT)$")
_ABOUT_FORMAT = re.compile(r"response.?format|schema|grammar|structured.output|output.format|guided", re.IGNORECASE)


class RemoteModel(Model):
    opens_connections = True

    def __init__(self, name: str, endpoint: Endpoint, *, fast_path: bool) -> None:
        self.name = name
        self.rate_scope = endpoint.place
        self._endpoint = endpoint
        self._fast_path = fast_path
        self._refused_schemas: set[int] = set()

    def __repr__(self) -> str:
        return f"RemoteModel({self.name!r})"

    @property
    def server(self) -> Any:
        endpoint = self._endpoint
        if endpoint.url is not None:
            return [endpoint.place, endpoint.query]
        # litellm takes a provider's address from a variable such as ANTHROPIC_BASE_URL or OLLAMA_API_BASE.
        provider = endpoint.place.partition("_")[0].upper()
        addresses = (name for name in sorted(os.environ) if name.startswith(provider) and _AN_ADDRESS.search(name))
        return [endpoint.place, {name: os.environ[name] for name in addresses}]

    @property
    def server_is_from_environment(self) -> bool:
        endpoint = self._endpoint
        return bool(self.server[1]) if endpoint.url is None else not (endpoint.own or endpoint.is_openai_host)

    @cached_property
    def _prices(self) -> Prices:
        return Prices(self._endpoint.listing)

    @property
    def priced(self) -> bool:
        return self._prices.known

    def estimated_cost(self, request: Request, reply: Reply) -> float | None:
        written = len(str(reply.message)) // CHARACTERS_A_TOKEN
        return self._prices.cost(
            prompt=request.estimated_tokens,
            cache_read=0,
            cache_written=0,
            output=written,
            reasoning=0,
            service_tier=None,
        )

    def check(self) -> None:
        endpoint = self._endpoint
        problem = None
        if endpoint.key and not (endpoint.key.isascii() and endpoint.key.isprintable()):
            problem = "the API key holds a character that no key has; copy it again"
        elif not endpoint.speaks_openai:
            problem = through_litellm.problem_with(endpoint)
        elif endpoint.is_openai_host and not endpoint.key:
            problem = "no API key: " + ("give api_key" if endpoint.own else "set OPENAI_API_KEY, or give api_key")
        if problem:
            raise ModelError(f"{self.name}: {problem}")

    async def acheck(self) -> None:
        if self._endpoint.speaks_openai or through_litellm.is_loaded():
            self.check()
        else:
            await on_thread(self.check)

    async def complete(self, request: Request, on_token: OnToken | None) -> Reply:
        # Calls are let in only while files are free, but the user's own code may take the last of them at any time.
        for _ in range(_TRIES_FOR_A_FILE):
            try:
                return await self._ask(request, on_token)
            except OutOfFiles:
                pass
            job = current_job.get()
            pause = asyncio.sleep(_SECONDS_BETWEEN_TRIES)
            await (job.wait(pause, queued=True) if job else pause)
        raise OutOfFiles

    async def _ask(self, request: Request, on_token: OnToken | None) -> Reply:
        await _loading(self.acheck())
        offer_format = not self._refused_schemas or _fingerprint(request) not in self._refused_schemas
        body = build_body(request, self._endpoint, stream=on_token is not None, offer_format=offer_format)
        reader = ReplyReader(self._prices)
        transport = fast_path if self._fast_path and fast_path.can_send(body, self._endpoint) else through_litellm
        if not transport.is_loaded():
            await _loading(on_thread(transport.load))
        try:
            async with Deadline(request.options) as deadline, aclosing(transport.send(body, self._endpoint)) as batches:
                async for batch in batches:
                    for chunk in batch:
                        if (text := reader.read(chunk)) and on_token:
                            deadline.pause()
                            await on_token(text)
                            deadline.resume()
            return reader.reply()
        except OutOfFiles:
            raise
        except ModelError as error:
            failure = error
        message = scrub(str(failure), [*self._endpoint.secrets, *secrets_in(request.options)])
        if reader.has_begun and (failure.retryable or reader.finish_reason):  # what was written has to be paid for
            return reader.reply(cut_by=message)
        kind = ModelError
        ours = "response_format" in body and "response_format" not in request.options
        if ours and failure.status in (400, 422) and _ABOUT_FORMAT.search(message):
            self._refused_schemas.add(_fingerprint(request))
            kind = FormatRefused
        # Raised outside the handler, so that no chained exception carries the key along.
        raise kind(message, retryable=failure.retryable, status=failure.status, retry_after=failure.retry_after)


async def _loading(library: Awaitable[object]) -> None:
    try:
        await library
    except OSError as error:
        if is_out_of_files(error):
            raise OutOfFiles from error
        raise


def _fingerprint(request: Request) -> int:
    return hash(json.dumps(request.schema))
