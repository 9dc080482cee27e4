"""The one retry loop. No layer below it retries."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from flowgraph.models.base import Caller, InvalidReply, Message, Model, ModelError, Reply, Request, T
from flowgraph.models.connections import CONNECTIONS
from flowgraph.models.failures import BROKEN_OFF, FormatRefused
from flowgraph.models.rate_limit import RateLimit
from flowgraph.models.throttle import Throttle, back_off, throttle_of

_LONGEST_WAIT = 600.0
_MOST_EXCUSED = 20  # 429s that one call may put down to the crowd; without a bound, a busy server could hold it forever
_COUNTING_SLACK = 256  # servers differ in whether a reply's count holds its reasoning and its markup


async def call_model(
    model: Model,
    request: Request,
    caller: Caller,
    *,
    retries: int,
    accept: Callable[[Reply], T],
    repairs: int | None = None,
    rate_limit: RateLimit | None = None,
) -> tuple[Reply, T]:
    """Call the model until it gives a whole reply that `accept` takes, or raise `ModelError`.

    When `accept` raises `InvalidReply`, the model is shown the error and asked again. That counts against `repairs`
    if given, else against `retries`. A 429 that other calls brought on counts against neither.
    """
    throttle = throttle_of(model)
    successes_before = throttle.successes
    attempts = failures = repaired = excused = 0
    format_dropped = first_in_line = False
    while True:
        attempts += 1
        try:
            reply = await _attempt(model, request, caller, throttle, rate_limit, first_in_line)
            _judge(reply, request)
        except ModelError as error:
            delay = 0.0
            if (error.retry_after or 0) > _LONGEST_WAIT:
                raise _named(model, f"{error} (asked to wait {error.retry_after:.0f} s)", attempts, error) from error
            if isinstance(error, FormatRefused) and not format_dropped:
                format_dropped = True
            elif not error.retryable:
                raise _named(model, str(error), attempts, error) from error
            elif error.status != 429:
                failures += 1
                delay = max(error.retry_after or 0, back_off(failures))
            elif retries and excused < _MOST_EXCUSED and throttle.is_crowded(successes_before):
                excused += 1
                first_in_line = False
                throttle.hold(error.retry_after, None)
            else:
                failures += 1
                first_in_line = True  # so that a provider which refuses everything fails one call soon, not all late
                throttle.hold(error.retry_after, failures)
            if failures > retries:
                raise _named(model, str(error), attempts, error) from error
            await caller.retrying(_named(model, str(error), 1, error))
            if delay:
                await caller.wait(asyncio.sleep(delay))
            continue
        try:
            return reply, accept(reply)
        except InvalidReply as invalid:
            if reply.finish_reason == "length":
                raise _named(model, f"the reply was cut at max_tokens, and {invalid}", attempts) from invalid
            if repairs is None:
                failures += 1
            else:
                repaired += 1
            if failures > retries or repaired > (repairs or 0):
                raise _named(model, f"invalid reply: {invalid}", attempts) from invalid
            await caller.retrying(invalid)
            request = replace(request, messages=[*request.messages, *_correction(reply, invalid)])


async def _attempt(
    model: Model, request: Request, caller: Caller, throttle: Throttle, limit: RateLimit | None, first: bool
) -> Reply:
    booking = await limit.reserve(request, caller) if limit else None
    connections = CONNECTIONS.current() if model.opens_connections else None
    reply = used_tokens = None
    try:
        await throttle.pass_through(throttle.admit, caller, first=first)
        try:
            if connections:
                await connections.pass_through(connections.admit, caller)
            try:
                if booking:
                    booking.start()
                reply = await caller.attempt(model, request)
            finally:
                if connections:
                    connections.leave()
            used_tokens = reply.usage.total_tokens or None
            return reply
        except ModelError as error:
            used_tokens = 0 if error.status else None
            raise
        finally:
            throttle.leave(served=reply is not None)
    finally:
        if booking:
            booking.settle(used_tokens)


def _judge(reply: Reply, request: Request) -> None:
    reason = reply.finish_reason
    if refusal := reply.message.get("refusal"):
        raise ModelError(f"the model refused: {refusal}")
    if reason in ("content_filter", "refusal"):
        raise ModelError("the provider's content filter refused the reply")
    if reason is None or reason in BROKEN_OFF:
        raise ModelError(f"the reply was cut off: {reply.cut_by or reason or 'the stream ended early'}", retryable=True)
    has_calls = bool(reply.message.get("tool_calls"))
    has_text = bool(reply.text) and not reply.text.isspace()
    if reason == "length":
        options = request.options
        own = options.get("max_completion_tokens") or options.get("max_tokens") or request.max_tokens
        written = reply.usage.output_tokens
        if not own or 0 < written < own - _COUNTING_SLACK:
            raise ModelError("the reply was cut at the model's token limit; ask for less, or set max_tokens to keep it")
        if has_calls or not has_text:
            raise ModelError(f"max_tokens={own} ran out {'in a tool call' if has_calls else 'before any answer'}")
    if not has_text and not has_calls:
        raise ModelError("the reply was empty", retryable=True)


def _correction(reply: Reply, invalid: InvalidReply) -> list[Message]:
    text = f"That reply cannot be used: {invalid}\nGive the whole reply again, corrected."
    # Providers refuse a conversation in which a tool call has no answer.
    answers = [{"role": "tool", "tool_call_id": call.id, "content": text} for call in reply.tool_calls]
    return [reply.message, *(answers or [{"role": "user", "content": text}])]


def _named(model: Model, cause: str, attempts: int, like: ModelError | None = None) -> ModelError:
    message = f"{model.name}: {cause.removeprefix(f'{model.name}: ')}"
    if attempts > 1:
        message += f" (after {attempts} attempts)"
    if like is None:
        return ModelError(message)
    return ModelError(message, retryable=like.retryable, status=like.status, retry_after=like.retry_after)
