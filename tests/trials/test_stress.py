"""Small by default. `FLOWGRAPH_TEST_SCALE=50 pytest -s tests/trials` runs them at full size, and prints the counts."""

import asyncio
import json
import os
import random
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from flowgraph import Agent, Flow
from helpers import schema
from provider import DROP, HANG, Answer, Fail, Provider, Raw

SCALE = int(os.environ.get("FLOWGRAPH_TEST_SCALE", "1"))


def marks_in(text):
    return re.findall(r"#\d+\.\d+", text)


def echo(seen):
    """Repeats the marks in the prompt, so that an answer shows whose it is."""
    prompt = next(message["content"] for message in seen.body["messages"] if message["role"] == "user")
    return '{"mark": "' + " ".join(marks_in(prompt)) + '"}'


def flow_on(server, **settings):
    agent = Agent(name="echo", model=server.model, output=schema(mark=str), **settings)
    return Flow("each(task, on_error=skip) { echo }", [agent])


@pytest.mark.parametrize("fast_path", ["1", "0"], ids=["openai", "litellm"])
def test_a_provider_that_fails_one_call_in_five(fast_path, monkeypatch):
    monkeypatch.setenv("FLOWGRAPH_FAST_PATH", fast_path)
    chance, faults = random.Random(8), Counter()

    def reply(seen):
        kinds = {
            "429": Fail(429, retry_after=0.01),
            "5xx": Fail(chance.choice([500, 502, 503])),
            "hang": HANG,
            "drop": DROP,
            "cut": Answer(echo(seen) + " and more words", cut=chance.choice(["drop", "end"])),
            "broken body": Raw('{"choices": [{"mess'),
            "broken answer": '{"mark": "#0.',
        }
        kind = chance.choice(list(kinds)) if chance.random() < 0.2 else None
        faults[kind] += 1
        return kinds[kind] if kind else echo(seen)

    async def one(flow, number):
        task = [f"#{number}.{item}" for item in range(10)]
        texts = {}
        if number % 2:
            return task, await flow.arun(task, timeout=600), texts
        async for event in flow.astream(task, timeout=600):
            if event.type in ("token", "retry"):
                texts[event.path] = texts.get(event.path, "") + event.text if event.type == "token" else ""
        return task, event.result, texts

    async def all_runs(flow):
        gate = asyncio.Semaphore(20)

        async def gated(number):
            async with gate:
                return await one(flow, number)

        return await asyncio.gather(*map(gated, range(17 * SCALE)))

    with Provider(reply) as server:
        runs = asyncio.run(all_runs(flow_on(server, options={"timeout": 3})))
    failed = 0
    for task, result, texts in runs:
        gave_up = {failure.item for failure in result.failures}
        assert result.output == [None if mark in gave_up else {"mark": mark} for mark in task]
        assert all("stand-in" in failure.error and "attempts" in failure.error for failure in result.failures)
        assert all(marks_in(text) == [task[index]] for (index,), text in texts.items() if task[index] not in gave_up)
        failed += len(gave_up)
    assert failed < len(runs) * 10 * 0.1
    print(f"\n{len(server.requests)} requests, {len(runs) * 10} items, {failed} gave up; {dict(faults)}")


def test_many_runs_of_one_flow_at_once():
    tasks = [[f"#{number}.0", f"#{number}.1"] for number in range(min(100 * SCALE, 1000))]

    async def as_tasks():
        return await asyncio.gather(*map(flow.arun, tasks))

    with Provider(lambda seen: Answer(echo(seen), delay=0.2)) as server, ThreadPoolExecutor(len(tasks)) as pool:
        flow = flow_on(server)
        for results in (list(pool.map(flow.run, tasks)), asyncio.run(as_tasks())):
            assert [result.output for result in results] == [[{"mark": mark} for mark in task] for task in tasks]
            assert {result.usage.calls for result in results} == {2}


def test_nothing_grows_with_the_number_of_runs():
    def forgetful(seen):
        server.requests.clear()
        return echo(seen)

    # In a process of its own, so that neither the server nor what other tests left behind is counted.
    script, runs = Path(__file__).with_name("many_runs.py"), 2000 * SCALE if SCALE > 1 else 500
    with Provider(forgetful) as server:
        printed = subprocess.check_output([sys.executable, script, server.model, str(runs)], text=True)
    before, after = map(json.loads, printed.splitlines())
    print(f"\nbefore {before}\nafter {after}")
    allowed = {"objects": 100, "sockets": 6, "files": 0, "threads": 4, "tasks": 0, "rss_mb": 20}
    assert {name: after[name] - before[name] for name in allowed if after[name] - before[name] > allowed[name]} == {}
