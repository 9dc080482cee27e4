"""A simulated provider that speaks OpenAI's chat protocol on loopback.

It keeps no scenario of its own. A request says how it is to be answered, through a `script(...)` in one of its
messages, so every framework meets the same model however it words its prompts.
"""

import asyncio
import json
import re
import socket
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.request import ProxyHandler, build_opener

Json = dict[str, Any]

SCRIPT = re.compile(r"<sim>(.*?)</sim>")
TOKEN = re.compile(r"\s*\S+|\s+")


def script(**behaviour: Any) -> str:
    """Text for a system prompt that tells the provider how to answer; README.md lists the keywords."""
    return f"<sim>{json.dumps(behaviour)}</sim>"


@contextmanager
def running() -> Iterator[str]:
    """Start the provider in another process, and give its base URL."""
    with subprocess.Popen([sys.executable, __file__], stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            if not url:
                raise RuntimeError("The simulated provider did not start.")
            yield url
        finally:
            process.terminate()


def take_counts(url: str) -> dict[str, int]:
    """The `calls` and prompt `characters` since the counts were last taken."""
    with build_opener(ProxyHandler({})).open(f"{url}/counts") as response:
        return json.load(response)


def text_of(message: Json) -> str:
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content)
    return content + "".join(call["function"]["arguments"] for call in message.get("tool_calls") or ())


def read(request: Json) -> tuple[Json, str]:
    """The behaviour that a request asks for, and its prompt without the script."""
    text = "\n".join(map(text_of, request["messages"]))
    found = SCRIPT.search(text)
    behaviour = json.loads(found[1]) if found else {}
    prompt = SCRIPT.sub("", text)
    case = next((case for marker, case in behaviour.get("cases", {}).items() if marker in prompt), {})
    return behaviour | case, prompt


def answer(request: Json, behaviour: Json, prompt: str) -> Json:
    if "calls" in behaviour and request["messages"][-1]["role"] != "tool":
        calls = [
            {
                "id": f"call_{len(request['messages'])}_{index}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(arguments)},
            }
            for index, (name, arguments) in enumerate(behaviour["calls"])
        ]
        return {"role": "assistant", "content": None, "tool_calls": calls}
    said = " ".join(re.findall(behaviour["echo"], prompt)[-1:]) if "echo" in behaviour else behaviour.get("say", "ok")
    return {"role": "assistant", "content": said if isinstance(said, str) else json.dumps(said)}


def events(head: Json, message: Json, finish_reason: str, usage: Json | None) -> list[bytes]:
    """A reply as server-sent events, a word to each."""
    opening = "data: " + json.dumps(head | {"object": "chat.completion.chunk"})[:-1]

    def event(delta: str, reason: str = "null") -> str:
        # Encoding each event whole would take longer than the quickest client needs to read it.
        return f'{opening}, "choices": [{{"index": 0, "delta": {delta}, "finish_reason": {reason}}}]}}'

    lines = [event('{"role": "assistant", "content": ""}')]
    lines += [event(f'{{"content": {json.dumps(token)}}}') for token in TOKEN.findall(message["content"] or "")]
    for index, call in enumerate(message.get("tool_calls", ())):
        lines.append(event(json.dumps({"tool_calls": [call | {"index": index}]})))
    lines.append(event("{}", json.dumps(finish_reason)))
    if usage:
        lines.append(f'{opening}, "choices": [], "usage": {json.dumps(usage)}}}')
    return [f"{line}\n\n".encode() for line in [*lines, "data: [DONE]"]]


async def serve() -> None:
    from aiohttp import web  # the peers import this module for `script`, and may not have aiohttp

    counts = Counter(calls=0, characters=0)

    async def report(_: web.Request) -> web.Response:
        taken = dict(counts)
        counts.subtract(taken)
        return web.json_response(taken)

    async def complete(http: web.Request) -> web.StreamResponse:
        request = await http.json()
        behaviour, prompt = read(request)
        characters = len(prompt) + sum(len(json.dumps(tool)) for tool in request.get("tools") or ())
        counts.update(calls=1, characters=characters)
        if missing := [text for text in behaviour.get("needs", ()) if text not in prompt]:
            return web.json_response({"error": {"message": f"The prompt lacks {missing}."}}, status=400)
        if latency := behaviour.get("latency"):
            await asyncio.sleep(latency)

        message = answer(request, behaviour, prompt)
        finish_reason = "tool_calls" if "tool_calls" in message else "stop"
        taken, given = characters // 4, len(text_of(message).split())
        usage = {"prompt_tokens": taken, "completion_tokens": given, "total_tokens": taken + given}
        head = {"id": f"chatcmpl-{counts['calls']}", "created": 0, "model": request["model"]}
        if not request.get("stream"):
            choice = {"index": 0, "message": message, "finish_reason": finish_reason}
            return web.json_response(head | {"object": "chat.completion", "choices": [choice], "usage": usage})

        wants_usage = (request.get("stream_options") or {}).get("include_usage")
        stream = events(head, message, finish_reason, usage if wants_usage else None)
        if "pace" not in behaviour:
            return web.Response(body=b"".join(stream), content_type="text/event-stream")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(http)
        for event in stream:
            await response.write(event)
            await asyncio.sleep(behaviour["pace"])
        return response

    app = web.Application(client_max_size=2**30)
    app.add_routes([web.post("/v1/chat/completions", complete), web.get("/v1/counts", report)])
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    listener = socket.create_server(("127.0.0.1", 0))
    await web.SockSite(runner, listener, backlog=1024).start()
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(serve())
