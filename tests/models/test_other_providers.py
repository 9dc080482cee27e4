"""What litellm sends to Anthropic and Gemini, and what is read back, against stand-ins for their protocols."""

import json

import pytest

from flowgraph.models import ModelError, resolve_model
from model_calls import VERDICT, WEATHER, Caller, call
from provider import DROP, Fail, Provider, Raw

KEY = "ambient-0123456789"
THOUGHT = {"type": "thinking", "thinking": "Look it up.", "signature": "c2lnbmVk"}
USE = {"type": "tool_use", "id": "toolu_1", "name": "get_weather", "input": {"city": "Oslo"}}
SYSTEM = {"role": "system", "content": "Be brief."}
streaming = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def claude(server, **settings):
    return resolve_model("anthropic/claude-sonnet-4-5", base_url=server.origin, **settings)


def gemini(server, **settings):
    return resolve_model("gemini/gemini-2.5-flash", base_url=server.url, **settings)


def anthropic_says(*blocks, stop="end_turn", cut=False):
    usage = {"input_tokens": 10, "output_tokens": 5, "cache_read_input_tokens": 100, "cache_creation_input_tokens": 20}
    blocks = [{"type": "text", "text": block} if isinstance(block, str) else block for block in blocks]
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "claude-sonnet-4-5", "usage": usage}

    def answer(seen):
        if not seen.body.get("stream"):
            return Raw({**message, "content": blocks, "stop_reason": stop})
        events = [{"type": "message_start", "message": {**message, "content": []}}]
        for index, block in enumerate(blocks):
            if block["type"] == "text":
                start, deltas = {"text": ""}, [{"type": "text_delta", "text": block["text"]}]
            elif block["type"] == "thinking":
                start = {"thinking": "", "signature": ""}
                pieces = (block["thinking"][:4], block["thinking"][4:])
                deltas = [{"type": "thinking_delta", "thinking": piece} for piece in pieces]
                deltas.append({"type": "signature_delta", "signature": block["signature"]})
            else:
                start, deltas = (
                    {"input": {}},
                    [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}],
                )
            events.append({"type": "content_block_start", "index": index, "content_block": block | start})
            events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            events.append({"type": "content_block_stop", "index": index})
        ending = [{"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage}, {"type": "message_stop"}]
        return Raw(events if cut else events + ending)

    return answer


def gemini_says(*parts, finish="STOP"):
    def answer(seen):
        candidate = {"content": {"role": "model", "parts": list(parts)}, **({"finishReason": finish} if finish else {})}
        usage = {"promptTokenCount": 10, "candidatesTokenCount": 5, "totalTokenCount": 15}
        body = {"candidates": [candidate], "usageMetadata": usage}
        return Raw([body] if "stream" in seen.path else body)

    return answer


def tool_round(model, stream):
    messages = [SYSTEM, {"role": "user", "content": "Weather in Oslo?"}]
    options = {"reasoning_effort": "low"}
    reply, _ = call(model, messages, tools=[WEATHER], options=options, caller=Caller(stream))
    [made] = reply.tool_calls
    assert (made.name, json.loads(made.arguments)) == ("get_weather", {"city": "Oslo"})
    messages += [json.loads(json.dumps(reply.message)), {"role": "tool", "tool_call_id": made.id, "content": "rain"}]
    return call(model, messages, tools=[WEATHER], options=options, caller=Caller(stream))[0]


@streaming
def test_claude_gets_its_signed_thinking_back_and_its_cache_is_priced(stream):
    with Provider(anthropic_says(THOUGHT, USE, stop="tool_use"), anthropic_says("Rain.")) as server:
        reply = tool_round(claude(server), stream)
    sent = server.requests[1].body
    assert sent["system"][0]["text"] == "Be brief."
    assert [message["role"] for message in sent["messages"]] == ["user", "assistant", "user"]
    assert sent["messages"][1]["content"] == [THOUGHT, USE]
    assert sent["messages"][2]["content"][0]["cache_control"] == {"type": "ephemeral"}
    assert (reply.text, reply.usage.input_tokens, reply.usage.cached_tokens) == ("Rain.", 130, 100)
    assert reply.usage.cost == pytest.approx((10 * 3 + 100 * 0.3 + 20 * 3.75 + 5 * 15) / 1e6)


@streaming
def test_gemini_gets_its_thought_signature_back(stream):
    use = {"functionCall": {"name": "get_weather", "args": {"city": "Oslo"}}, "thoughtSignature": "c2lnbmVk"}
    with Provider(gemini_says(use), gemini_says({"text": "Rain."})) as server:
        reply = tool_round(gemini(server), stream)
    contents = server.requests[1].body["contents"]
    assert [content["role"] for content in contents] == ["user", "model", "user"]
    assert [part.get("thoughtSignature") for part in contents[1]["parts"]] == ["c2lnbmVk"]
    assert (reply.text, reply.usage.total_tokens) == ("Rain.", 15)
    assert reply.usage.cost > 0


def test_claude_is_told_to_cache_what_items_share_and_nothing_of_a_single_call():
    with Provider(anthropic_says("ok")) as server:
        call(claude(server), [SYSTEM, {"role": "user", "content": "<task>x</task>\n\n<item>7</item>"}], path=(7,))
        call(claude(server), [SYSTEM, {"role": "user", "content": "<task>x</task>"}])
    item, single = (seen.body for seen in server.requests)
    assert item["messages"][0]["content"] == [
        {"type": "text", "text": "<task>x</task>", "cache_control": {"type": "ephemeral"}},
        {"type": "text", "text": "\n\n<item>7</item>"},
    ]
    assert "cache_control" not in json.dumps(single)


@pytest.mark.parametrize(
    ("model", "says"), [(claude, anthropic_says), (gemini, lambda text: gemini_says({"text": text}))]
)
def test_a_schema_is_enforced_natively_unless_that_loses_answers_or_tools(model, says):
    with Provider(says('{"approved": true, "reason": "ok"}')) as server:
        for fields in ({"schema": VERDICT}, {"schema": VERDICT, "tools": [WEATHER]}, {"schema": {"type": "object"}}):
            assert call(model(server), **fields)[1] == {"approved": True, "reason": "ok"}
    sent = [json.dumps(seen.body) for seen in server.requests]
    assert ["json_schema" in body or "response_schema" in body for body in sent] == [True, False, False]
    assert all("JSON Schema" in body for body in sent)


@pytest.mark.parametrize(
    ("model", "answer", "stream", "cause"),
    [
        (claude, anthropic_says("half", cut=True), True, "cut off"),
        (claude, anthropic_says("half", stop="max_tokens"), True, "token limit"),
        (claude, anthropic_says("half", stop="max_tokens"), False, "token limit"),
        (claude, anthropic_says("half", stop="model_context_window_exceeded"), False, "token limit"),
        (claude, anthropic_says("half", stop="refusal"), True, "refused"),
        (claude, anthropic_says("half", stop="refusal"), False, "refused"),
        (gemini, gemini_says({"text": "half"}, finish=None), True, "cut off"),
        (gemini, gemini_says({"text": "half"}, finish="MAX_TOKENS"), True, "token limit"),
        (gemini, gemini_says({"text": "half"}, finish="SAFETY"), True, "refused"),
        (gemini, gemini_says({"text": "half"}, finish="SAFETY"), False, "refused"),
        (gemini, gemini_says({"text": "half"}, finish="MALFORMED_FUNCTION_CALL"), False, "cut off"),
        (gemini, gemini_says({"text": "half"}, finish="MALFORMED_FUNCTION_CALL"), True, "cut off"),
    ],
)
def test_an_unfinished_reply_is_never_a_success(model, answer, stream, cause):
    with Provider(answer) as server, pytest.raises(ModelError, match=cause):
        call(model(server), caller=Caller(stream), retries=0)


@streaming
@pytest.mark.parametrize("model", [claude, gemini])
@pytest.mark.parametrize(
    ("fault", "retryable"), [(Fail(429, retry_after=0.01), True), (Fail(529), True), (DROP, True), (Fail(400), False)]
)
def test_one_attempt_is_one_request_and_its_failure_is_classified(model, fault, retryable, stream):
    with Provider(fault) as server, pytest.raises(ModelError) as raised:
        call(model(server), caller=Caller(stream), retries=0)
    assert len(server.requests) == 1
    assert raised.value.retryable == retryable
    if fault is not DROP:
        assert (raised.value.status, raised.value.retry_after) == (fault.status, fault.retry_after)
        assert fault.message in str(raised.value)


@pytest.mark.parametrize("model", [claude, gemini])
def test_an_own_endpoint_gets_no_key_from_the_environment(monkeypatch, model):
    for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "GEMINI_API_KEY", "GOOGLE_API_KEY"):
        monkeypatch.setenv(name, KEY)
    with Provider(Fail(401)) as server, pytest.raises(ModelError):
        call(model(server))
    assert len(server.requests) == 1
    assert KEY not in repr(server.requests)


def test_a_key_from_the_environment_is_used_and_kept_out_of_errors(monkeypatch):
    with Provider(lambda seen: Fail(401, f"no such key: {seen.headers['x-api-key']}")) as server:
        monkeypatch.setenv("ANTHROPIC_API_BASE", server.origin)
        monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
        with pytest.raises(ModelError, match=r"no such key: \*\*\*$"):
            call("claude-sonnet-4-5")
    assert server.requests[0].headers["x-api-key"] == KEY
