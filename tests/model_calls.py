"""Calling a model through the retry loop, with no flow around it."""

import asyncio
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from flowgraph.models import InvalidReply, Request, ToolSpec, call_model, read_json, resolve_model, schema_errors
from flowgraph.runtime.usage import Usage

WEATHER = ToolSpec(
    "get_weather",
    "Get the current weather in a city.",
    {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
)
VERDICT = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved", "reason"],
}


class Caller:
    def __init__(self, stream=False):
        self.stream = stream
        self.tokens = []
        self.errors = []
        self.attempts = 0
        self.usage = Usage()

    async def attempt(self, model, request):
        self.attempts += 1
        reply = await model.complete(request, self.on_token if self.stream else None)
        self.usage += reply.usage
        return reply

    async def on_token(self, text):
        self.tokens.append(text)

    async def retrying(self, error):
        self.errors.append(error)
        self.tokens.clear()

    async def wait(self, waiting, *, queued=False):
        return await waiting


async def acall(model, prompt="hi", *, caller=None, retries=2, repairs=None, rate_limit=None, **fields):
    """The reply, and its text or its checked JSON."""
    request = Request([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt, **fields)

    def accept(reply):
        if request.schema is None or reply.tool_calls:
            return reply.text
        value = read_json(reply.text, request.schema)
        if errors := schema_errors(value, request.schema):
            raise InvalidReply("; ".join(errors))
        return value

    settings = {"retries": retries, "repairs": repairs, "rate_limit": rate_limit}
    return await call_model(resolve_model(model), request, caller or Caller(), accept=accept, **settings)


def call(*arguments, **options):
    return asyncio.run(acall(*arguments, **options))


def run_program(source, *arguments, cwd=None):
    """Run `source` in a new process that shows unclosed resources. It must succeed and keep standard error empty."""
    prelude = "import asyncio, os, sys, threading\nfrom model_calls import *\n"
    done = subprocess.run(
        [sys.executable, "-W", "always::ResourceWarning", "-c", prelude + textwrap.dedent(source), *arguments],
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parent)},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout
