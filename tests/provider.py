"""Model servers on loopback: a scriptable stand-in for OpenAI's chat protocol, and a real `transformers serve`.

    with Provider(Fail(429, retry_after=0.1), "hello") as server:
        Agent(name="a", model=server.model).run("hi")
        assert len(server.requests) == 2

Each request takes the next entry of the script, and the last entry repeats. An entry is a text, an `Answer`, a `Fail`,
a `Raw`, an `Endless`, `DROP`, `HANG`, or a function from the `Seen` request to one of those. With no script, it echoes
the prompt.

For the real server, put `from provider import served_model` in a conftest.py; the fixture's value is a model's name.
"""

import json
import os
import re
import select
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DROP = object()  # hang up without a word
HANG = object()  # say nothing until the client hangs up
_USED_PORTS = set()

# torch's threads wait for each other at every operation, which on a busy machine makes a small model crawl.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@dataclass
class Answer:
    text: str | None = None
    calls: list = field(default_factory=list)  # (name, arguments as a dict or as raw text)
    finish: str | None = None
    usage: dict | None = field(default_factory=lambda: {"prompt_tokens": 10, "completion_tokens": 5})
    extra: dict = field(default_factory=dict)  # more fields of the message, such as a refusal
    delay: float = 0
    token_delay: float = 0
    cut: str | None = None  # halfway through, "drop" the connection or "end" the body in good order


@dataclass
class Fail:
    status: int
    message: str = "it went wrong"
    retry_after: float | str | None = None
    headers: dict = field(default_factory=dict)
    code: str | None = None


@dataclass
class Raw:
    """Any other protocol's answer: JSON from a dict, an event stream from a list, and text as it is."""

    body: dict | list | str
    status: int = 200
    headers: dict = field(default_factory=dict)


@dataclass
class Endless:
    """A body that repeats `data` until the client hangs up."""

    data: bytes
    pause: float = 0
    status: int = 200
    headers: dict = field(default_factory=dict)


@dataclass
class Seen:
    path: str
    headers: dict
    body: dict
    time: float
    port: int  # the client's, which tells connections apart

    @property
    def prompt(self):
        """The text of the last message."""
        content = self.body["messages"][-1]["content"]
        return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


class Provider:
    def __init__(self, *script, tls=None):
        self.script = list(script) or [lambda seen: f"echo: {seen.prompt}"]
        self.requests = []
        self.in_flight = 0
        self.most_in_flight = 0
        self.lock = threading.RLock()
        self.closing = threading.Event()
        # flowgraph remembers an address that answered 429, so no two stand-ins of a process may have the same.
        while (server := _Server(("127.0.0.1", 0), _Handler)).server_port in _USED_PORTS:
            server.server_close()
        _USED_PORTS.add(server.server_port)
        self._server = server
        self._server.provider = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_address[1]
        self.origin = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.url = f"{self.origin}/v1"
        self.model = f"stand-in@{self.url}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()

    @contextmanager
    def _turn(self, seen):
        with self.lock:
            entry = self.script[min(len(self.requests), len(self.script) - 1)]
            self.requests.append(seen)
            self.in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            yield entry(seen) if callable(entry) else entry
        finally:
            with self.lock:
                self.in_flight -= 1


class _Server(ThreadingHTTPServer):
    request_queue_size = 2048

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError):  # clients may hang up at any time
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_POST(self):
        provider = self.server.provider
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if provider.closing.is_set():
            self.close_connection = True
            return
        headers = {name.lower(): value for name, value in self.headers.items()}
        with provider._turn(Seen(self.path, headers, body, time.monotonic(), self.client_address[1])) as entry:
            match entry:
                case str():
                    self.answer(Answer(entry), body)
                case Answer():
                    self.answer(entry, body)
                case Fail():
                    wait = {} if entry.retry_after is None else {"retry-after": str(entry.retry_after)}
                    error = {"message": entry.message, "type": "error", "code": entry.code}
                    self.whole({"error": error}, entry.status, entry.headers | wait)
                case Raw(body=list()):
                    self.events(entry.body)
                case Raw():
                    self.whole(entry.body, entry.status, entry.headers)
                case Endless():
                    self.close_connection = True
                    self.start(
                        entry.status, {"content-type": "application/json", "connection": "close"} | entry.headers
                    )
                    self.wfile.write(entry.data)
                    while not provider.closing.wait(entry.pause):
                        self.wfile.write(entry.data)
                case _:
                    assert entry in (DROP, HANG), f"not a script entry: {entry!r}"
                    while entry is HANG and not provider.closing.is_set():
                        if select.select([self.connection], [], [], 0.02)[0]:
                            break
                    self.close_connection = True

    def answer(self, answer, request):
        self.server.provider.closing.wait(answer.delay)
        calls = [
            {
                "id": f"call_{len(request['messages'])}_{index}",
                "type": "function",
                "function": {"name": name, "arguments": given if isinstance(given, str) else json.dumps(given)},
            }
            for index, (name, given) in enumerate(answer.calls)
        ]
        finish = answer.finish or ("tool_calls" if calls else "stop")
        head = {"id": "chatcmpl-1", "created": 1, "model": request["model"]}
        usage = {}
        if answer.usage:
            total = answer.usage["prompt_tokens"] + answer.usage["completion_tokens"]
            usage = {"usage": {**answer.usage, "total_tokens": total}}
        if not request.get("stream"):
            message = {"role": "assistant", "content": answer.text, **answer.extra}
            choice = {
                "index": 0,
                "message": message | ({"tool_calls": calls} if calls else {}),
                "finish_reason": finish,
            }
            return self.whole({**head, "object": "chat.completion", "choices": [choice], **usage}, cut=answer.cut)
        head["object"] = "chat.completion.chunk"
        deltas = [{"role": "assistant", "content": "", **answer.extra}]
        deltas += [{"content": word} for word in re.findall(r"\s*\S+|\s+", answer.text or "")]
        for index, call in enumerate(calls):
            name, arguments = call["function"].values()
            deltas.append({"tool_calls": [{**call, "index": index, "function": {"name": name, "arguments": ""}}]})
            for piece in (arguments[:3], arguments[3:]):
                deltas.append({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
        events = [{**head, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
        if answer.cut:
            return self.events(events[: len(events) // 2 + 1], answer.token_delay, drop=answer.cut == "drop")
        events.append({**head, "choices": [{"index": 0, "delta": {}, "finish_reason": finish}]})
        if usage and request.get("stream_options", {}).get("include_usage"):
            events.append({**head, "choices": [], **usage})
        return self.events([*events, "[DONE]"], answer.token_delay)

    def start(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def whole(self, body, status=200, headers=None, cut=None):
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        sent = data[: len(data) // 2] if cut else data
        length = len(data if cut == "drop" else sent)
        self.start(status, {"content-type": "application/json", "content-length": length, **(headers or {})})
        self.wfile.write(sent)
        self.close_connection = cut == "drop"

    def events(self, events, pause=0, drop=False):
        self.start(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked"})
        for event in events:
            kind = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
            text = event if isinstance(event, str) else json.dumps(event, ensure_ascii=False)
            data = f"{kind}data: {text}\n\n".encode()
            self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
            self.server.provider.closing.wait(pause)
        if drop:
            time.sleep(0.05)  # so that the client reads what was sent before it learns of the loss
            self.close_connection = True
        else:
            self.wfile.write(b"0\r\n\r\n")


@pytest.fixture(scope="session")
def served_model(tmp_path_factory):
    """`NAME@URL` of the small model behind a real `transformers serve`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log = tmp_path_factory.mktemp("serve") / "log"
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", SMALL_MODEL]
    with log.open("w") as output:
        server = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port), "--device", "cpu"], stdout=output, stderr=output
        )
    try:
        deadline = time.monotonic() + 600  # the first time, it downloads the model
        while not _is_up(port):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield f"{SMALL_MODEL}@http://127.0.0.1:{port}/v1"
    finally:
        server.kill()
        server.wait()


def _is_up(port):
    with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
        return True
    return False
