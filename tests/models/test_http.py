"""Both transports over real HTTP."""

import asyncio
import copy
import json
import shutil
import ssl
import subprocess
import threading
import time
import traceback
from email.utils import formatdate
from importlib.metadata import distribution

import pytest

from flowgraph.models import ModelError, resolve_model, schema_errors
from model_calls import VERDICT, WEATHER, Caller, acall, call, run_program
from provider import DROP, HANG, Answer, Fail, Provider, Raw

streaming = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
KEY = "hunter2-0123456789"


def fails(*arguments, **options):
    with pytest.raises(ModelError) as raised:
        call(*arguments, **options)
    return raised.value


def everything_in(error):
    """The text of an error and of all that it is chained to, shown or not."""
    if error is None:
        return ""
    own = "".join(traceback.format_exception(error)) + repr(vars(error))
    return own + everything_in(error.__cause__) + everything_in(error.__context__)


@streaming
@pytest.mark.parametrize("name", ["stand-in", "gpt-4o-mini", "some-org/some-model"])
@pytest.mark.parametrize(
    ("fields", "answer"),
    [
        ({}, Answer("Grüße,\u2028 世界\n\ndata: x")),
        ({"temperature": 0, "max_tokens": 50, "options": {"seed": 1, "extra_body": {"top_k": 3}}}, Answer("ok")),
        ({"tools": [WEATHER]}, Answer("Looking.", calls=[("get_weather", {"city": "Oslo"}), ("nope", "{not json")])),
        ({"schema": VERDICT}, Answer('{"approved": true, "reason": "fine"}')),
        ({"schema": {"type": "array", "items": {"type": "object"}}, "tools": [WEATHER]}, Answer('{"value": [{}]}')),
    ],
    ids=["text", "settings", "tools", "schema", "wrapped schema with tools"],
)
def test_both_transports_send_the_same_request_and_read_the_same_reply(monkeypatch, name, fields, answer, stream):
    before = copy.deepcopy(fields)
    results = []
    with Provider(answer) as server:
        for fast in "10":
            monkeypatch.setenv("FLOWGRAPH_FAST_PATH", fast)
            caller = Caller(stream)
            results.append((call(f"{name}@{server.url}", caller=caller, **fields), "".join(caller.tokens)))
    fast, slow = server.requests
    assert (fast.path, fast.body) == (slow.path, slow.body)
    assert fast.body["model"] == name
    assert results[0] == results[1]
    (reply, _), streamed = results[0]
    assert (reply.text, streamed) == (answer.text, answer.text if stream else "")
    assert [made.name for made in reply.tool_calls] == [name for name, _ in answer.calls]
    assert (reply.usage.calls, reply.usage.input_tokens, reply.usage.output_tokens) == (1, 10, 5)
    assert fields == before


def test_only_what_was_set_is_sent_under_the_name_that_the_server_wants(transport):
    with Provider() as server:
        call(server.model)
        call(server.model, max_tokens=9)
        call(f"gpt-5.4@{server.url}", max_tokens=9)
    extras = [seen.body.keys() - {"model", "messages"} for seen in server.requests]
    assert extras == [set(), {"max_tokens"}, {"max_completion_tokens"}]


@pytest.mark.parametrize("fault", [Fail(429, retry_after=0), Fail(503), DROP, Raw("<html>"), Answer(" \n")])
def test_a_passing_fault_is_retried_and_no_layer_below_retries_too(transport, fault):
    with Provider(fault, fault, fault, "at last") as server:
        error = fails(server.model, retries=1)
        assert len(server.requests) == 2
        assert server.model in str(error)
        assert call(server.model)[1] == "at last"


@streaming
@pytest.mark.parametrize(
    "fault",
    [
        Fail(400, "maximum context length is 8192 tokens"),
        Fail(401, "wrong key"),
        Fail(404, "no such model"),
        Fail(429, "add some credit", code="insufficient_quota"),
        Fail(429, "come back tomorrow", retry_after=86400),
    ],
)
def test_a_lasting_fault_is_not_retried_and_names_model_and_cause(transport, fault, stream):
    with Provider(fault) as server:
        error = fails(server.model, caller=Caller(stream))
    assert len(server.requests) == 1
    assert error.status == fault.status
    assert str(error).startswith(f"{server.model}: HTTP {fault.status}: {fault.message}")


@pytest.mark.parametrize("form", ["seconds", "date", "milliseconds"])
def test_retry_after_is_read_in_each_form(transport, form):
    def refuse(_):
        return {
            "seconds": Fail(429, retry_after=90),
            "date": Fail(429, retry_after=formatdate(time.time() + 90, usegmt=True)),
            "milliseconds": Fail(429, retry_after=5, headers={"retry-after-ms": 90_000}),
        }[form]

    with Provider(refuse) as server:
        assert 70 < fails(f"m@{server.url}/{form}", retries=0).retry_after <= 90


@streaming
@pytest.mark.parametrize("cut", ["drop", "end"])
def test_a_cut_reply_is_asked_for_again_and_no_text_comes_twice(transport, cut, stream):
    caller = Caller(stream)
    with Provider(Answer("one two three four", cut=cut), "one two three four") as server:
        assert call(server.model, caller=caller)[1] == "one two three four"
    assert len(caller.errors) == 1
    assert "".join(caller.tokens) == ("one two three four" if stream else "")


@streaming
@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (Answer("half a", finish="length"), "token limit"),
        (Answer("half a", finish="content_filter"), "content filter"),
        (Answer(extra={"refusal": "I will not."}), "refused: I will not.$"),
    ],
)
def test_a_reply_that_asking_again_cannot_mend_fails_at_once_and_is_counted(transport, answer, cause, stream):
    caller = Caller(stream)
    with Provider(answer) as server, pytest.raises(ModelError, match=cause):
        call(server.model, caller=caller)
    assert (len(server.requests), caller.usage.total_tokens) == (1, 15)


@streaming
def test_a_cut_at_the_users_own_limit_is_kept_and_marked(transport, stream):
    with Provider(Answer("half a", finish="length")) as server:
        reply, text = call(server.model, max_tokens=5, caller=Caller(stream))
        assert (text, reply.finish_reason) == ("half a", "length")
        assert "model's token limit" in str(fails(server.model, max_tokens=5000, caller=Caller(stream)))


@streaming
def test_a_tool_call_cut_by_the_limit_is_never_passed_on(transport, stream):
    with Provider(Answer(calls=[("get_weather", '{"city": "Os')], finish="length")) as server:
        assert "in a tool call" in str(fails(server.model, tools=[WEATHER], max_tokens=5, caller=Caller(stream)))


def test_an_error_inside_a_stream_is_reported(transport):
    events = [{"choices": [{"index": 0, "delta": {"content": "so"}}]}, {"error": {"message": "the GPU fell over"}}]
    with Provider(Raw(events)) as server:
        assert "the GPU fell over" in str(fails(server.model, caller=Caller(stream=True), retries=0))


@streaming
def test_missing_usage_is_not_free_and_equal_tokens_are_fine(transport, stream):
    with Provider(Answer(" ha" * 200, usage=None)) as server:
        reply, text = call(f"gpt-4o-mini@{server.url}", caller=Caller(stream))
    assert text == " ha" * 200
    assert (reply.usage.total_tokens, reply.usage.cost) == (0, None)


@streaming
def test_cost_follows_the_cache_price_and_the_long_context_tier(transport, stream):
    def usage(prompt):
        details = {
            "prompt_tokens_details": {"cached_tokens": 400},
            "completion_tokens_details": {"reasoning_tokens": 7},
        }
        return Answer("ok", usage={"prompt_tokens": prompt, "completion_tokens": 100, **details})

    table = distribution("litellm").locate_file("litellm/model_prices_and_context_window_backup.json")
    row = json.loads(table.read_bytes())["gpt-5.4"]
    with Provider(usage(1000), usage(300_000)) as server:
        for prompt, tier in [(1000, ""), (300_000, "_above_272k_tokens")]:
            used = call(f"gpt-5.4@{server.url}", caller=Caller(stream))[0].usage
            expected = (prompt - 400) * row["input_cost_per_token" + tier] + 100 * row["output_cost_per_token" + tier]
            assert used.cost == pytest.approx(expected + 400 * row["cache_read_input_token_cost" + tier])
            assert (used.cached_tokens, used.reasoning_tokens) == (400, 7)


def test_calls_that_share_an_index_or_lack_an_id_stay_apart():
    def piece(city, **fields):
        function = {"name": "get_weather", "arguments": f'{{"city": "{city}"}}'}
        return {"choices": [{"delta": {"tool_calls": [{"function": function, **fields}]}}]}

    end = {"choices": [{"delta": {}, "finish_reason": "stop"}]}
    with Provider(Raw([piece("A", index=0), piece("B", index=0), piece("C", index=0, id="c"), end])) as server:
        calls = call(server.model, tools=[WEATHER], caller=Caller(stream=True))[0].tool_calls
    assert [made.arguments for made in calls] == [f'{{"city": "{city}"}}' for city in "ABC"]
    assert len({made.id for made in calls} - {""}) == 3


@pytest.mark.parametrize("body", ["[]", "null", "{}", '{"choices": [7]}', '{"choices": [{"message": {"content": 7}}]}'])
def test_json_that_is_no_completion_is_a_model_error(transport, body):
    with Provider(Raw(body)) as server:
        assert str(fails(server.model, retries=0)).startswith(server.model)


def test_a_refused_response_format_is_dropped_and_the_prompt_carries_the_schema(transport):
    def picky(seen):
        if "response_format" in seen.body:
            return Fail(400, "Invalid schema for response_format")
        return 'Sure!\n```json\n{"approved": true, "reason": "ok"}\n```'

    with Provider(picky) as server:
        for _ in range(2):
            assert call(server.model, schema=VERDICT, retries=0)[1] == {"approved": True, "reason": "ok"}
    assert ["response_format" in seen.body for seen in server.requests] == [True, False, False]
    assert '"approved"' in server.requests[-1].body["messages"][0]["content"]


@pytest.mark.parametrize(
    ("schema", "strict"),
    [
        (VERDICT, True),
        ({"type": "array", "items": {"$ref": "#/$defs/v"}, "$defs": {"v": VERDICT}}, True),
        ({**VERDICT, "required": ["approved"]}, False),
        ({**VERDICT, "additionalProperties": True}, False),
        ({"type": "object"}, False),
        ({"type": "array", "items": {"type": "object"}}, False),
        ({"type": "array", "items": {"type": "string"}, "uniqueItems": True}, False),
    ],
)
def test_strict_mode_is_asked_for_only_where_it_loses_nothing(schema, strict):
    with Provider(Fail(404)) as server:
        fails(server.model, schema=schema)
    sent = server.requests[0].body["response_format"]["json_schema"]
    assert (sent["strict"], sent["schema"]["type"]) == (strict, "object")
    if strict:
        assert sent["schema"]["additionalProperties"] is False
    else:
        assert schema in (sent["schema"], sent["schema"].get("properties", {}).get("value"))


def test_a_wrapped_recursive_schema_still_means_the_same():

    with Provider("[[], [[]]]") as server:
        assert call(server.model, schema={"type": "array", "items": {"$ref": "#"}})[1] == [[], [[]]]
    sent = server.requests[0].body["response_format"]["json_schema"]["schema"]
    assert schema_errors({"value": [[], [[]]]}, sent) == []
    assert schema_errors({"value": [{"value": []}]}, sent)


def test_an_own_endpoint_gets_nothing_from_the_environment(transport, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_ORGANIZATION", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Gateway: {KEY}\nAuthorization: Bearer {KEY}")
    with Provider() as server:
        call(server.model)
        call(resolve_model("gpt-4o-mini", base_url=server.url))
        call(resolve_model("gpt-4o-mini", base_url=server.url, api_key="mine"))
    assert KEY not in repr(server.requests)
    assert server.requests[-1].headers["authorization"] == "Bearer mine"


@pytest.mark.parametrize("variable", ["OPENAI_BASE_URL", "OPENAI_API_BASE"])
def test_a_gateway_in_the_environment_gets_the_request_and_the_key(transport, monkeypatch, variable):
    for key in ("first-key", "second-key"):
        with Provider() as server:
            monkeypatch.setenv(variable, server.url)
            monkeypatch.setenv("OPENAI_API_KEY", key + "\n")
            assert call("openai/gpt-4o-mini")[1] == "echo: hi"
        assert server.requests[0].headers["authorization"] == f"Bearer {key}"
        assert server.requests[0].body["model"] == "gpt-4o-mini"


def test_a_model_that_needs_the_responses_api_is_left_to_litellm(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with Provider(Fail(404)) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        fails("gpt-5-pro")
        fails("gpt-5.4", tools=[WEATHER], options={"reasoning_effort": "high"})
        fails("gpt-5.4", tools=[WEATHER])
    assert [seen.path for seen in server.requests] == ["/v1/responses", "/v1/responses", "/v1/chat/completions"]


@streaming
def test_a_key_that_the_provider_echoes_is_in_no_error(transport, stream):
    with Provider(lambda seen: Fail(401, f"refused {seen.headers['authorization']} (sk-abc***xyz)")) as server:
        with_password = resolve_model(f"m@http://me:{KEY}@127.0.0.1:{server.port}/v1")
        for model in (resolve_model("m", base_url=server.url, api_key=KEY), with_password):
            shown = everything_in(fails(model, caller=Caller(stream))) + model.name + repr(model) + repr(vars(model))
            assert "HTTP 401: refused" in shown
            assert server.requests[-1].headers["authorization"].split()[1] not in shown
            assert KEY not in shown
            assert "xyz" not in shown


@pytest.mark.skipif(not shutil.which("openssl"), reason="makes its certificate with openssl")
def test_tls_is_verified(transport, tmp_path, monkeypatch):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test"
    subprocess.run([*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with Provider(tls=tls) as server:
        error = fails(server.model)
        assert "CERTIFICATE_VERIFY_FAILED" in str(error)
        assert (error.retryable, server.requests) == (False, [])
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
        assert run_program("print(call(sys.argv[1])[1])", server.model) == "echo: hi\n"


def test_a_redirect_is_not_followed(transport):
    with Provider() as elsewhere, Provider(Raw("", 307, {"location": elsewhere.url + "/chat/completions"})) as server:
        assert "307" in str(fails(server.model))
    assert elsewhere.requests == []


def test_options_reach_the_server_but_cannot_send_the_key_elsewhere(transport):
    with Provider() as server:
        call(server.model, options={"extra_headers": {"X-Team": "a"}, "reasoning_effort": "low", "top_k": 4})
        call(server.model, options={"extra_headers": {"X-Team": "b"}, "reasoning_effort": "low"})
        assert "agent's base_url" in str(fails(server.model, options={"api_base": server.url}))
    sent = [(seen.headers["x-team"], seen.body["reasoning_effort"], seen.body.get("top_k")) for seen in server.requests]
    assert sent == [("a", "low", 4), ("b", "low", None)]


def test_a_server_that_hangs_is_given_up_on_after_the_timeout_option(transport):
    with Provider(HANG) as server:
        assert fails(server.model, options={"timeout": 0.2}, retries=0).retryable


@pytest.mark.parametrize("answer", [HANG, Answer("word " * 100_000, token_delay=0.01)], ids=["waiting", "streaming"])
def test_cancelling_hangs_up(transport, answer):
    async def main(server):
        caller = Caller(stream=True)
        task = asyncio.create_task(acall(server.model, caller=caller))
        async with asyncio.timeout(60):
            while not (server.requests if answer is HANG else caller.tokens):
                await asyncio.sleep(0.01)
            task.cancel()
            while server.in_flight:
                await asyncio.sleep(0.01)
        assert task.cancelled()

    with Provider(answer) as server:
        asyncio.run(main(server))


def test_what_the_token_callback_raises_is_not_taken_for_the_providers_fault(transport):
    class Failing(Caller):
        async def on_token(self, text):
            raise BrokenPipeError

    with Provider() as server, pytest.raises(BrokenPipeError):
        call(server.model, caller=Failing(stream=True))
    assert len(server.requests) == 1


def test_connections_are_reused_and_not_capped(transport):

    everyone = threading.Barrier(150, timeout=60)

    def once_all_are_here(seen):
        if seen.prompt != "alone":
            everyone.wait()
        return seen.prompt

    async def main(server):
        for stream in (False, True, False):
            await acall(server.model, "alone", caller=Caller(stream))
        return await asyncio.gather(*(acall(server.model, str(item), retries=0) for item in range(150)))

    with Provider(once_all_are_here) as server:
        assert [text for _, text in asyncio.run(main(server))] == [str(item) for item in range(150)]
    assert len({seen.port for seen in server.requests[:3]}) < 3


def test_a_wide_fan_out_finishes_against_a_rate_limited_server(transport):
    served = []

    def ten_a_window(seen):
        with server.lock:
            recent = [at for at in served if at > time.monotonic() - 0.3]
            if len(recent) >= 10:
                return Fail(429, retry_after=0.1)
            served.append(time.monotonic())
        return Answer(seen.prompt, delay=0.02)

    async def main():
        return await asyncio.gather(*(acall(server.model, str(item)) for item in range(60)))

    with Provider(ten_a_window) as server:
        assert [text for _, text in asyncio.run(main())] == [str(item) for item in range(60)]
    assert len(server.requests) < 150
