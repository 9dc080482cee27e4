"""OpenAI's chat protocol through the openai SDK, which costs a fraction of litellm's time to load and to call."""

import json
import re
from collections.abc import AsyncGenerator, Iterable
from typing import Any

from flowgraph.common.collector import loading_a_library
from flowgraph.models.base import ModelError
from flowgraph.models.failures import connection_error, detail_of, http_error
from flowgraph.models.http.endpoint import Endpoint
from flowgraph.models.http.reply_reader import Chunk
from flowgraph.models.http.request_body import Body

# Any other option may mean something to litellm.
PLAIN_FIELDS = {
    *("model", "messages", "tools", "tool_choice", "parallel_tool_calls", "response_format"),
    *("stream", "stream_options", "max_tokens", "max_completion_tokens", "stop", "seed", "user", "store"),
    *("temperature", "top_p", "frequency_penalty", "presence_penalty", "logit_bias", "logprobs", "top_logprobs"),
    *("reasoning_effort", "verbosity", "service_tier", "prompt_cache_key", "safety_identifier"),
    *("extra_body", "extra_headers", "timeout"),
}
_BEFORE_GPT_5_4 = re.compile(r"(ft:)?(gpt-[34]|o\d|gpt-5(\.[1-3])?(-|$))")
_BEFORE_GPT_5_6 = re.compile(r"gpt-5\.[45](-|$)")
_EVENT_DATA = re.compile(r"^data: *+(?!\[DONE\])(.*\S)", re.MULTILINE)

_loaded = False


def can_send(body: Body, endpoint: Endpoint) -> bool:
    """False wherever litellm might use the Responses API, or do anything but pass the body on."""
    if not endpoint.speaks_openai or not body.keys() <= PLAIN_FIELDS:
        return False
    if not endpoint.is_openai_model:
        return True
    effort = body.get("reasoning_effort") or (body.get("extra_body") or {}).get("reasoning_effort")
    if endpoint.listing.get("mode") != "chat" or effort == "max" or isinstance(effort, dict):
        return False
    if "tools" not in body or _BEFORE_GPT_5_4.match(endpoint.model):
        return True
    return effort is None and (not endpoint.is_openai_host or bool(_BEFORE_GPT_5_6.match(endpoint.model)))


def is_loaded() -> bool:
    return _loaded


@loading_a_library()
def load() -> None:
    global _loaded
    import aiohttp  # noqa: F401  # the SDK would import it on the loop

    import flowgraph.models.http.clients  # noqa: F401

    _loaded = True


async def send(body: Body, endpoint: Endpoint) -> AsyncGenerator[Iterable[Chunk], None]:
    """The chunks of the reply, as many at a time as have arrived.

    They are read from the raw response, because the SDK's typed chunks are most of what a stream costs.
    """
    import aiohttp
    import httpx2
    import openai

    from flowgraph.models.http.clients import client_for

    content, options = _encode(body)
    try:
        client = await client_for(endpoint)
        response = await client.post(
            "/chat/completions", cast_to=httpx2.Response, content=content, options=options, stream=True
        )
        try:
            if "stream" not in body or "application/json" in response.headers.get("content-type", ""):
                yield [_decode((await response.aread()).decode(errors="replace"))]
                return
            unfinished: list[bytes] = []
            async for data in response.aiter_bytes():
                lines, newline, rest = data.rpartition(b"\n")
                if newline:
                    yield _events(b"".join([*unfinished, lines]))
                    unfinished.clear()
                unfinished.append(rest)
            yield _events(b"".join(unfinished))
        finally:
            await response.aclose()
    except openai.APIStatusError as error:
        raise http_error(error.status_code, detail_of(error.body), error.response.headers) from None
    except (openai.APIConnectionError, httpx2.HTTPError, aiohttp.ClientError, OSError) as error:
        raise connection_error(error, endpoint.place) from None


def _encode(body: Body) -> tuple[bytes, Any]:
    fields = dict(body)
    options = {"headers": fields.pop("extra_headers", None) or {}}
    if timeout := fields.pop("timeout", None):
        options["timeout"] = timeout
    fields.update(fields.pop("extra_body", None) or {})
    try:
        return json.dumps(fields, separators=(",", ":"), allow_nan=False).encode(), options
    except (TypeError, ValueError) as error:
        raise ModelError(f"the request is not JSON: {error}") from None


def _events(lines: bytes) -> Iterable[Chunk]:
    return map(_decode, _EVENT_DATA.findall(lines.decode(errors="replace")))


def _decode(text: str) -> Chunk:
    try:
        chunk: Chunk = json.loads(text)
    except (ValueError, RecursionError):
        raise ModelError(f"the answer is not JSON: {text!r}", retryable=True) from None
    return chunk
