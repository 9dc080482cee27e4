"""Every provider, through litellm.

litellm runs on an event loop of its own. Its clients and its logging queue are global yet bound to one loop, and it
imports and computes as it goes, which would stall the caller's.
"""

import asyncio
import atexit
import copy
import os
import sys
import threading
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache, wraps
from typing import Any

from flowgraph.common.collector import loading_a_library
from flowgraph.common.forks import after_fork, never_finalize
from flowgraph.common.open_files import is_out_of_files
from flowgraph.models.base import ModelError
from flowgraph.models.failures import OutOfFiles, causes, connection_error, detail_of, http_error
from flowgraph.models.http.bounds import TooLarge, within_size_limit
from flowgraph.models.http.endpoint import NO_KEY, Endpoint
from flowgraph.models.http.fast_path import PLAIN_FIELDS
from flowgraph.models.http.reply_reader import Chunk
from flowgraph.models.http.request_body import Body
from flowgraph.runtime.loop_threads import LoopThread

# litellm's own check asks these for a key, though they have other ways to sign in or need none.
_KEY_OPTIONAL = {"azure", "azure_ai", "bedrock", "sagemaker", "vertex_ai", "ollama", "ollama_chat", "hosted_vllm"}

_LONGEST_CALLBACKS = 5.0

_litellm: Any = None
_loop: LoopThread | None = None
_in_own_call = ContextVar("flowgraph_in_litellm_call", default=False)
_import_lock = threading.Lock()
_loop_lock = threading.Lock()


def is_loaded() -> bool:
    return _litellm is not None


def load() -> Any:
    global _litellm
    with _import_lock:
        if _litellm is None:
            # Without these, litellm fetches tables from the network and loads `.env` into the environment.
            os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
            os.environ.setdefault("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "True")
            for_import = {"LITELLM_MODE": "PRODUCTION", "AIOHTTP_CONNECTOR_LIMIT": "0"}
            for_import |= {"AIOHTTP_CONNECTOR_LIMIT_PER_HOST": "0", "LITELLM_LOG": "CRITICAL"}
            added = {name: value for name, value in for_import.items() if name not in os.environ}
            os.environ.update(added)
            try:
                with loading_a_library():
                    import litellm
            finally:
                for name in added:
                    del os.environ[name]
            settings = {
                "suppress_debug_info": True,
                "REPEATED_STREAMING_CHUNK_LIMIT": sys.maxsize,
                "disable_token_counter": True,  # it would pass a guess off as usage, and download tokenizers to make it
                "disable_hf_tokenizer_download": True,
            }
            for name, setting in settings.items():
                setattr(litellm, name, setting)
            _limit_sizes()
            _litellm = litellm
    return _litellm


def _limit_sizes() -> None:
    """litellm makes its own clients for most providers and reads a body whole, with no hook or setting for its size.

    So httpx's way to read a body is wrapped. Responses to anything but flowgraph's own calls are read as before.
    """
    import httpx
    import httpx2

    def limited(read: Callable[..., Any]) -> Any:
        @wraps(read)
        def aiter_bytes(*args: Any, **kwargs: Any) -> Any:
            body = read(*args, **kwargs)
            return within_size_limit(body) if _in_own_call.get() else body

        return aiter_bytes

    for response in (httpx.Response, httpx2.Response):
        response.aiter_bytes = limited(response.aiter_bytes)  # type: ignore[method-assign]


@lru_cache(maxsize=1024)
def _provider_of(model: str) -> str | None:
    litellm = load()
    try:
        return str(litellm.get_llm_provider(model)[1])
    except litellm.BadRequestError:
        return None


def problem_with(endpoint: Endpoint) -> str | None:
    """Why a call is bound to fail, if it is."""
    provider = _provider_of(endpoint.model)
    if provider is None:
        return "no provider is known for this name; write PROVIDER/MODEL, local/MODEL or MODEL@http://host:port/v1"
    if endpoint.own or endpoint.key or provider in _KEY_OPTIONAL or _litellm.api_key:
        return None
    missing = [name for name in _litellm.validate_environment(endpoint.model)["missing_keys"] if "API_KEY" in name]
    return f"no API key: set {' or '.join(missing)}, or give api_key" if missing else None


def _own_loop() -> asyncio.AbstractEventLoop:
    global _loop
    with _loop_lock:
        if _loop is None:
            _loop = LoopThread(asyncio.new_event_loop(), "flowgraph-litellm")
            atexit.register(_stop, _loop)
        return _loop.loop


def _stop(own: LoopThread) -> None:
    """litellm works on after a reply. Frozen by the exit in one of its imports, it would hang the process."""
    if own is not _loop:  # a forked child inherits this handler
        return
    with suppress(TimeoutError):
        asyncio.run_coroutine_threadsafe(_wind_up(), own.loop).result(2 * _LONGEST_CALLBACKS)
    own.stop()
    own.thread.join(_LONGEST_CALLBACKS)


async def _wind_up() -> None:
    from litellm.litellm_core_utils.logging_worker import GLOBAL_LOGGING_WORKER

    with suppress(TimeoutError):
        await asyncio.wait_for(GLOBAL_LOGGING_WORKER.flush(), _LONGEST_CALLBACKS)
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    await _litellm.close_litellm_async_clients()


def _forget_parents_loop() -> None:
    global _loop, _import_lock, _loop_lock
    if _loop is not None and _litellm is not None:
        clients = _litellm.in_memory_llm_clients_cache
        never_finalize((_loop, dict(clients.cache_dict)))
        clients.flush_cache()
    _loop, _import_lock, _loop_lock = None, threading.Lock(), threading.Lock()


after_fork(_forget_parents_loop)


async def send(body: Body, endpoint: Endpoint) -> AsyncGenerator[Iterable[Chunk], None]:
    """The chunks of the reply, one at a time."""
    loop = asyncio.get_running_loop()
    arrived: asyncio.Queue[Chunk | None] = asyncio.Queue()

    def deliver(chunk: Chunk | None) -> None:
        with suppress(RuntimeError):  # the caller's loop has ended
            loop.call_soon_threadsafe(arrived.put_nowait, chunk)

    call = asyncio.run_coroutine_threadsafe(_call(body, endpoint, deliver), _own_loop())
    call.add_done_callback(lambda _: deliver(None))
    try:
        while (chunk := await arrived.get()) is not None:
            yield [chunk]
        if failure := call.result():
            raise failure
    finally:
        call.cancel()


async def _call(body: Body, endpoint: Endpoint, deliver: Callable[[Chunk], None]) -> ModelError | None:
    litellm = load()
    _in_own_call.set(True)
    try:
        response = await litellm.acompletion(**await _arguments(body, endpoint))
        if "stream" not in body:
            deliver(response.model_dump(exclude_none=True, warnings=False))
            return None
        async with response:
            async for chunk in response:
                fields = chunk.model_dump(exclude_none=True, warnings=False)
                if not (response.received_finish_reason or response.intermittent_finish_reason):
                    for choice in fields["choices"]:  # litellm makes up a "stop" for a stream that just ended
                        choice.pop("finish_reason", None)
                deliver(fields)
    except Exception as error:  # litellm lets every library's exceptions through
        return _translate(error, endpoint)
    return None


async def _arguments(body: Body, endpoint: Endpoint) -> dict[str, Any]:
    # litellm edits messages and schemas in place.
    arguments = body | {
        key: copy.deepcopy(body[key]) for key in ("messages", "tools", "response_format") if key in body
    }
    arguments |= {"max_retries": 0, "num_retries": 0, "api_base": endpoint.url, "api_key": endpoint.key}
    if endpoint.url and not endpoint.key:
        arguments["api_key"] = NO_KEY
    if endpoint.speaks_openai:
        from flowgraph.models.http.clients import client_for

        arguments |= {"model": f"openai/{endpoint.model}", "client": await client_for(endpoint)}
        if not endpoint.is_openai_model:  # litellm cannot know what another server takes
            arguments.setdefault(
                "allowed_openai_params", list(body.keys() & PLAIN_FIELDS & {"reasoning_effort", "verbosity"})
            )
    return arguments


def _translate(error: Exception, endpoint: Endpoint) -> ModelError:
    """litellm gives a status to failures that had none, so the truth is looked for among the causes."""
    import aiohttp
    import httpx
    import httpx2

    chain = list(causes(error))
    if any(isinstance(cause, TooLarge) for cause in chain):
        return TooLarge()
    if any(map(is_out_of_files, chain)):
        return OutOfFiles()
    for cause in reversed(chain):
        response = getattr(cause, "response", None)
        if isinstance(cause, httpx.HTTPStatusError | httpx2.HTTPStatusError) and response is not None:
            return http_error(response.status_code, _reason(response, error), response.headers)
    if any(isinstance(cause, httpx.TransportError | httpx2.TransportError | aiohttp.ClientError) for cause in chain):
        return connection_error(error, endpoint.place)
    headers = getattr(error, "litellm_response_headers", None)
    found = http_error(getattr(error, "status_code", None) or 400, str(error), headers)
    return ModelError(str(error), retryable=found.retryable, status=found.status, retry_after=found.retry_after)


def _reason(response: Any, error: Exception) -> str:
    try:
        body = response.json()
    except (ValueError, RuntimeError):
        return str(error)
    return detail_of(body.get("error", body) if isinstance(body, dict) else body)
