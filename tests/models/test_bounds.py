"""Replies that never end, and calls that outnumber the files that a process may open."""

import asyncio
import json
import os
import zlib

import pytest

from flowgraph import Agent, Flow, RunError, limits
from flowgraph.models import ModelError, resolve_model
from model_calls import Caller, call, run_program
from provider import Answer, Endless, Provider, Raw

TOKEN = {"id": "1", "object": "chat.completion.chunk", "choices": [{"index": 0, "delta": {"content": "word " * 200}}]}
TOKEN_EVENT = f"data: {json.dumps(TOKEN)}\n\n".encode()
EVENTS = {"content-type": "text/event-stream"}
ROUTES = ["fast path", "litellm", "anthropic/claude-sonnet-4-5", "gemini/gemini-2.5-flash"]


@pytest.fixture(params=ROUTES)
def model_at(request, monkeypatch):
    """Each way to a server: both transports in OpenAI's protocol, and litellm's own clients for other protocols."""
    monkeypatch.setenv("FLOWGRAPH_FAST_PATH", "1" if request.param == "fast path" else "0")
    name = request.param if "/" in request.param else "stand-in"
    return lambda server: resolve_model(name, base_url=server.url)


@pytest.mark.parametrize("stream", [False, True])
def test_the_timeout_is_for_the_whole_reply(model_at, stream):
    drip = Endless(b": waiting\n\n", pause=0.02, headers=EVENTS) if stream else Endless(b" ", pause=0.02)
    with Provider(drip) as server, pytest.raises(ModelError, match=r"within the timeout of 0\.7 s") as failed:
        call(model_at(server), options={"timeout": 0.7}, retries=0, caller=Caller(stream))
    assert failed.value.retryable


def test_a_stream_of_tokens_is_cut_at_the_timeout_and_asked_for_again(transport, wait_until):
    with Provider("warm", Endless(TOKEN_EVENT, pause=0.02, headers=EVENTS), "whole") as server:
        call(server.model, caller=Caller(stream=True))
        flow = Flow("a", [Agent(name="a", model=server.model, options={"timeout": 1})])
        events = list(flow.stream("go"))
        wait_until(lambda: server.in_flight == 0)  # the client has hung up
    assert events[-1].result.output == "whole"
    assert ["timeout of 1 s" in event.error for event in events if event.type == "retry"] == [True]


def test_with_no_timeout_given_the_limit_on_seconds_holds(transport, monkeypatch):
    monkeypatch.setattr(limits, "reply_seconds", 1)
    with Provider(Endless(b" ", pause=0.02)) as server, pytest.raises(RunError, match="FLOWGRAPH_MAX_REPLY_SECONDS"):
        Agent(name="a", model=server.model, retries=0).run("go")


def test_a_timeout_may_be_longer_than_the_limit_on_seconds(transport, monkeypatch):
    monkeypatch.setattr(limits, "reply_seconds", 0.1)
    with Provider(Answer("a b c d e", token_delay=0.05)) as server:
        assert call(server.model, options={"timeout": 60}, retries=0, caller=Caller(stream=True))[1] == "a b c d e"


def test_a_slow_reader_does_not_use_up_the_timeout(transport):
    class Slow(Caller):
        async def on_token(self, text):
            await asyncio.sleep(0.8)

    with Provider("a b c") as server:
        call(server.model, caller=Caller(stream=True))
        assert call(server.model, options={"timeout": 1.2}, retries=0, caller=Slow(stream=True))[1] == "a b c"


def test_the_timeout_still_holds_after_a_slow_reader():
    class SlowAtFirst(Caller):
        async def on_token(self, text):
            await asyncio.sleep(0 if self.tokens else 0.6)
            self.tokens.append(text)

    drip = Endless(TOKEN_EVENT, pause=0.02, headers=EVENTS)
    with Provider(drip) as server, pytest.raises(ModelError, match="within the timeout"):
        call(server.model, options={"timeout": 0.4}, retries=0, caller=SlowAtFirst(stream=True))


@pytest.mark.parametrize("timeout", [0, -1, "5", True, float("nan")])
def test_a_timeout_that_is_no_time(timeout):
    with Provider() as server, pytest.raises(ModelError, match="'timeout' must be a number of seconds"):
        call(server.model, options={"timeout": timeout})
    assert server.requests == []


def zipped_spaces():
    packer = zlib.compressobj(wbits=31)
    return packer.compress(b" " * 3_000_000) + packer.flush()


FLOODS = {
    "body": (False, Endless(b" " * 50_000)),
    "error": (False, Endless(b" " * 50_000, status=500)),
    "compressed": (False, Endless(zipped_spaces(), pause=60, headers={"content-encoding": "gzip"})),
    "one line": (True, Endless(b"x" * 50_000, headers=EVENTS)),
    "comments": (True, Endless(b": " + b"x" * 50_000 + b"\n\n", headers=EVENTS)),
}


@pytest.mark.parametrize("flood", FLOODS)
def test_a_reply_past_the_size_limit_fails_at_once(model_at, flood, monkeypatch):
    monkeypatch.setattr(limits, "reply_bytes", 1_000_000)
    stream, entry = FLOODS[flood]
    with Provider(entry) as server, pytest.raises(ModelError, match=r"limit is 1,000,000.*limits\.reply_bytes"):
        call(model_at(server), caller=Caller(stream), options={"timeout": 20})
    assert len(server.requests) == 1


def test_an_endless_error_ends_a_streamed_call(model_at, monkeypatch):
    monkeypatch.setattr(limits, "reply_bytes", 1_000_000)
    # For some providers litellm drops a body that it could not read, and reports the status alone.
    with Provider(Endless(b" " * 50_000, status=400)) as server, pytest.raises(ModelError, match=r"reply_bytes|400"):
        call(model_at(server), caller=Caller(stream=True), options={"timeout": 20}, retries=0)


def test_endless_tokens_end_at_the_size_limit(transport, monkeypatch, wait_until):
    monkeypatch.setattr(limits, "reply_bytes", 100_000)
    with Provider(Endless(TOKEN_EVENT, headers=EVENTS)) as server:
        with pytest.raises(RunError, match="reply_bytes"):
            list(Flow("a", [Agent(name="a", model=server.model)]).stream("go"))
        wait_until(lambda: server.in_flight == 0)


def test_the_size_limit_leaves_the_programs_own_requests_alone(monkeypatch):
    import httpx

    async def own_request(url):
        async with httpx.AsyncClient(trust_env=False) as client:
            return (await client.post(url, json={})).text

    monkeypatch.setenv("FLOWGRAPH_FAST_PATH", "0")
    monkeypatch.setattr(limits, "reply_bytes", 2000)
    with Provider("ok", Raw("x" * 5000)) as server:
        call(server.model)
        assert asyncio.run(own_request(server.url)) == "x" * 5000


needs_a_file_limit = pytest.mark.skipif(os.name != "posix", reason="needs a limit on open files")
SHORT_OF_FILES = """
        import resource, time
        from concurrent.futures import ThreadPoolExecutor
        from flowgraph import Agent, Flow
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        a, b = (Agent(name=name, model=model, retries=0) for name, model in zip("ab", sys.argv[1:]))
        async def reads(text):
            with open(os.devnull), open(os.devnull), open(os.devnull):
                return text
"""


@needs_a_file_limit
@pytest.mark.parametrize("held", [0, 70])
def test_calls_past_the_limit_on_open_files_wait_and_leave_some_over(transport, held, store):
    program = f"""{SHORT_OF_FILES}
        held = [os.open(os.devnull, os.O_RDONLY) for _ in range({held})]
        flow = Flow("each(task) {{ a -> reads -> b }}", [a, reads, b])
        result = flow.run(list(range(150)), concurrency=150, store=sys.argv[3])
        print(result.status, result.usage.calls)
    """
    slow = Answer("ok", delay=0.2)
    with Provider(slow) as first, Provider(slow) as second:
        assert run_program(program, first.model, second.model, str(store)) == "completed 300\n"
    assert first.most_in_flight > 5


@needs_a_file_limit
def test_threads_share_the_files_and_the_wait_is_not_the_steps_time():
    program = f"""{SHORT_OF_FILES}
        a.run("warm")
        flow = Flow("a", [a])
        with ThreadPoolExecutor() as threads:
            runs = threads.map(lambda _: flow.map(range(100), concurrency=100, step_timeout=3), range(4))
            print([sum(result.status == "completed" for result in results) for results in runs])
    """
    with Provider(Answer("ok", delay=0.5)) as server:
        assert run_program(program, server.model, server.model) == "[100, 100, 100, 100]\n"


@needs_a_file_limit
def test_a_call_waits_while_the_program_holds_every_file(transport):
    program = f"""{SHORT_OF_FILES}
        a.run("warm")
        held = []
        async def takes_all():
            try:
                while True:
                    held.append(os.open(os.devnull, os.O_RDONLY))
            except OSError:
                threading.Timer(0.5, lambda: [os.close(file) for file in held]).start()
            return "go"
        result = Flow("takes_all -> b", [takes_all, b]).run()
        print(result.output, result.usage.calls)
    """
    with Provider("ok") as first, Provider("ok") as second:
        assert run_program(program, first.model, second.model) == "ok 1\n"
