"""A model behind HTTP: picks the transport for each request."""

import json
import re
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from functools import cached_property

from flowgraph.common.secrets import secrets_in
from flowgraph.models.base import CHARACTERS_A_TOKEN, Model, ModelError, OnToken, Reply, Request
from flowgraph.models.failures import FormatRefused, scrub
from flowgraph.models.http import fast_path, through_litellm
from flowgraph.models.http.endpoint import Endpoint
from flowgraph.models.http.reply_reader import Chunk, ReplyReader
from flowgraph.models.http.request_body import Body, build_body
from flowgraph.models.prices import Prices
from flowgraph.runtime.executors import on_thread

_ABOUT_FORMAT = re.compile(r"response.?format|schema|grammar|structured.output|output.format|guided", re.IGNORECASE)


class RemoteModel(Model):
    def __init__(self, name: str, endpoint: Endpoint, *, fast_path: bool) -> None:
        self.name = name
        self.rate_scope = endpoint.place
        self._endpoint = endpoint
        self._fast_path = fast_path
        self._refused_schemas: set[int] = set()

    def __repr__(self) -> str:
        return f"RemoteModel({self.name!r})"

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
        await self.acheck()
        offer_format = not self._refused_schemas or _fingerprint(request) not in self._refused_schemas
        body = build_body(request, self._endpoint, stream=on_token is not None, offer_format=offer_format)
        reader = ReplyReader(self._prices)
        try:
            async with aclosing(self._send(body)) as batches:
                async for batch in batches:
                    for chunk in batch:
                        if (text := reader.read(chunk)) and on_token:
                            await on_token(text)
            return reader.reply()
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

    def _send(self, body: Body) -> AsyncGenerator[Iterable[Chunk], None]:
        transport = fast_path if self._fast_path and fast_path.can_send(body, self._endpoint) else through_litellm
        batches: AsyncGenerator[Iterable[Chunk], None] = transport.send(body, self._endpoint)
        return batches


def _fingerprint(request: Request) -> int:
    return hash(json.dumps(request.schema))
