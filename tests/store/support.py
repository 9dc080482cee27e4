import json
import os
import sqlite3
import subprocess
import sys
import textwrap
from contextlib import closing
from pathlib import Path

from flowgraph.cli import history
from flowgraph.store.opening import open_store
from flowgraph.testing import ScriptedModel

TESTS = str(Path(__file__).parents[1])


def sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def stored_run(path, run_id="x"):
    """What `flowgraph show --json --full` says of a run."""
    with open_store(path, create=False) as store:
        return json.loads("\n".join(history.as_json(store, run_id, in_full=True)))


def stored_runs(path):
    """What `flowgraph runs --json` lists."""
    with open_store(path, create=False) as store:
        return [history.overview(store, history.find_named(store, name)) for name in store.newest(1000)]


def prune(path, seconds=0):
    with open_store(path, create=False) as store:
        return store.prune(seconds)


def python(code, *arguments, **env):
    """Start a process. `output_of` waits for it."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    paths = os.pathsep.join(filter(None, [TESTS, os.environ.get("PYTHONPATH")]))
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": paths} | env, text=True, **pipes)


def output_of(process, seconds=180):
    try:
        output, errors = process.communicate(timeout=seconds)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output.strip()


def echo():
    """Each reply depends on the whole request, as a real model's does."""
    return ScriptedModel(lambda request: f"{request.agent}: {[message['content'] for message in request.messages]}")


def asked(model):
    """The agents that were called since the last look."""
    names = sorted(request.agent for request in model.requests)
    model.requests.clear()
    return names


def calling(*calls):
    """A script that makes each call in turn, and then answers with all that its tools gave."""

    def reply(request):
        turn = sum(message["role"] == "assistant" for message in request.messages)
        results = [message["content"] for message in request.messages if message["role"] == "tool"]
        return calls[turn] if turn < len(calls) else " | ".join(results)

    return reply
