"""Both ways with the official SDK: its server as an agent's tools, and its client calling a flow."""

import asyncio
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from mcp import Client, MCPError, StdioServerParameters, stdio_client

from flowgraph import Agent, Flow, MCPServer, RunError, SetupError, Swarm
from flowgraph.testing import ScriptedModel, call_tool

KEY = {"Authorization": "Bearer the-right-key"}


class Shop:
    def __init__(self, folder):
        self.log = folder / "shop.log"
        self.log.touch()
        self.command = [sys.executable, Path(__file__).with_name("mcp_shop.py"), self.log]

    def __call__(self, **settings):
        return MCPServer(self.command, **settings)

    def logged(self, verb):
        return [line.partition(" ")[2] for line in self.log.read_text().splitlines() if line.startswith(verb)]

    def assert_gone(self, starts):
        assert len(self.logged("started")) == starts
        for pid in self.logged("started"):
            with pytest.raises(ProcessLookupError):
                os.kill(int(pid), 0)


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path)


def clerk(tools, calls, name="clerk", **settings):
    """An agent that makes the calls, and then answers with what it was told."""

    def reply(request):
        told = [message["content"] for message in request.messages if message["role"] == "tool"]
        return "|".join(told) if told else calls(request.prompt) if callable(calls) else calls

    return Agent(name=name, tools=tools, model=ScriptedModel(reply), **settings)


def doubling(prompt):
    return call_tool("add", a=int(prompt), b=int(prompt))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def listening(command):
    port = free_port()
    with subprocess.Popen([*command, str(port)]) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}/mcp"
        finally:
            process.kill()


def test_a_map_of_fan_outs_shares_one_connection_and_closes_it(shop):
    first, second = (clerk([shop()], doubling, name, context="input") for name in ("first", "second"))
    flow = Flow("each(task) { first -> second }", [first, second])
    results = flow.map([[1, 2, 3], [4], [5, 6]], concurrency=2)
    assert [result.output for result in results] == [["4", "8", "12"], ["16"], ["20", "24"]]
    shop.assert_gone(starts=1)
    add = next(tool for tool in first.model.requests[0].tools if tool.name == "add")
    assert (add.description, add.parameters["required"]) == ("Add two numbers.", ["a", "b"])


def test_every_call_gets_its_answer_and_the_server_only_its_own_variables(shop, monkeypatch):
    monkeypatch.setenv("OTHER_KEY", "not for the server")
    calls = call_tool("order", thing="unicorn") + call_tool("add", a="x") + call_tool("photo")
    calls += call_tool("variable", name="SHOP_KEY") + call_tool("variable", name="OTHER_KEY") + call_tool("hang")
    agent = clerk([shop(env={"SHOP_KEY": "k"}, only=["order", "add", "photo", "variable"])], calls)
    refused, bad, photo, own, other, hidden = Swarm([agent]).run("go").output.split("|")
    assert refused.startswith("Error:") and "out of stock" in refused
    assert bad.startswith("Error:") and "valid integer" in bad
    assert (photo, own, other) == ("[image left out]", "set", "unset")
    assert "There is no tool 'hang'" in hidden


def test_a_name_clash_is_an_error_that_a_prefix_mends(shop):
    def add(a: int, b: int):
        return "mine"

    calls = call_tool("add", a=1, b=2) + call_tool("shop_add", a=1, b=2)
    with pytest.raises(RunError, match=r"Two tools are named 'add'.*prefix"):
        clerk([add, shop()], calls).run("go")
    assert clerk([add, shop(prefix="shop_")], calls).run("go") == "mine|3"


def test_a_guarded_call_waits_for_approval_and_happens_once_and_no_key_is_stored(shop, tmp_path):
    server = shop(approval=["order"], env={"SHOP_KEY": "sk-very-secret"})
    agent = clerk([server], call_tool("order", thing="tea"))
    flow, store = Flow("clerk", [agent]), tmp_path / "runs" / "store.db"
    with pytest.raises(SetupError, match="store"):
        flow.run("go")
    with pytest.raises(
        RunError, match=r"(?s)waits for approval of order.*Flow\('clerk', \[agent\]\).resume"
    ) as waiting:
        agent.run("go", store=store, run_id="r")
    paused = waiting.value.result
    assert (paused.status, shop.logged("ordered")) == ("paused", [])
    assert flow.resume("r", store, {paused.pending[0].id: True}).output == "tea is on its way"
    assert flow.resume("r", store).output == "tea is on its way"
    assert shop.logged("ordered") == ["tea"]
    assert "secret" not in repr(server)
    assert not any(b"very-secret" in file.read_bytes() for file in store.parent.rglob("*") if file.is_file())


def test_a_typo_in_approval_leaves_no_tool_unguarded(shop):
    with pytest.raises(RunError, match=r"no tool 'ordr'\. Did you mean 'order'"):
        clerk([shop(approval=["ordr"])], call_tool("order", thing="tea")).run("go", store=True)
    assert shop.logged("ordered") == []


def test_a_crash_costs_no_later_task(shop):
    agent = clerk([shop()], lambda prompt: call_tool("crash") if prompt == "0" else doubling(prompt))
    results = Flow("clerk", [agent]).map(["0", "2"], concurrency=1)
    assert [result.output for result in results] == ["Error: The tool raised MCPServerError.", "4"]
    shop.assert_gone(starts=2)


def test_cancelling_a_run_ends_the_server(shop):
    async def main():
        running = asyncio.create_task(clerk([shop()], call_tool("hang")).arun("go"))
        while not shop.logged("hanging") and not running.done():
            await asyncio.sleep(0.02)
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(main())
    shop.assert_gone(starts=1)


@pytest.mark.parametrize(
    ("code", "timeout", "cause"), [("pass", 60, "closed"), ("import sys; sys.stdin.read()", 0.3, "within 0.3 s")]
)
def test_a_program_that_is_no_server(code, timeout, cause):
    agent = clerk([MCPServer([sys.executable, "-c", code], timeout=timeout)], "unused")
    with pytest.raises(RunError, match=f"Cannot connect to the MCP server 'python.*{cause}"):
        agent.run("go")
    assert not agent.model.requests


def test_a_missing_program_is_found_before_any_step():
    ran = []
    flow = Flow("note -> clerk", {"note": ran.append, "clerk": clerk([MCPServer("no-such-program --x")], "unused")})
    with pytest.raises(SetupError, match="'no-such-program' was not found"):
        flow.run("go")
    assert not ran


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"command": "a", "url": "http://127.0.0.1"},
        {"command": "http://127.0.0.1/mcp"},
        {"url": "127.0.0.1/mcp"},
        {"command": "a", "headers": {"a": "b"}},
        {"command": "a", "env": {"KEY": None}},
        {"command": "a", "approval": "order"},
    ],
)
def test_bad_settings(settings):
    with pytest.raises(ValueError, match="MCP server"):
        MCPServer(**settings)


def test_over_http_with_a_key_that_no_message_shows(shop):
    def agent(key):
        server = MCPServer(url=f"{url}?token=query-secret", headers={"Authorization": f"Bearer {key}"})
        assert "secret" not in repr(server)
        return clerk([server], doubling, context="input")

    with listening(shop.command) as url:
        assert Flow("each(task) { clerk }", [agent("the-right-key")]).run([1, 2]).output == ["2", "4"]
        with pytest.raises(RunError, match=r"Cannot connect to the MCP server '127\.0\.0\.1.*401") as refused:
            agent("wrong-secret").run("1")
    with pytest.raises(RunError, match="Cannot connect") as gone:
        agent("wrong-secret").run("1")
    assert "secret" not in f"{refused.value} {gone.value}"


def test_over_http_a_call_that_times_out_or_loses_its_server_gets_an_answer(shop):
    script = [call_tool("hang"), call_tool("add", a=1, b=1), call_tool("crash"), call_tool("add", a=1, b=1), "done"]
    with listening(shop.command) as url:
        agent = Agent(name="a", tools=[MCPServer(url=url, headers=KEY, timeout=4)], model=ScriptedModel(script))
        calls = [event for event in Flow("a", [agent]).stream("go") if event.type == "tool_call"]
    failed = "Error: The tool raised MCPServerError."
    assert [call.output for call in calls] == [failed, "2", failed, failed]
    assert "timed out" in calls[0].error.lower()
    assert "Cannot connect" in calls[3].error


NOISY_FLOW = """
import os, sys
from flowgraph import Flow, serve_mcp

def shout(text):
    print("printed", end="")
    os.write(1, b"written")
    if text == "bad":
        raise KeyError("password hunter2")
    return text.upper()

def build():
    print("building", end="", flush=True)
    return Flow("shout", [shout], name="Loud Voice", description="Shouts.")

serve_mcp(build, *map(int, sys.argv[1:]))
"""


def test_a_flow_that_prints_is_served_over_stdio(tmp_path):
    async def main(log):
        started = StdioServerParameters(command=sys.executable, args=["-c", NOISY_FLOW], env=dict(os.environ))
        async with Client(stdio_client(started, log), read_timeout_seconds=60) as client:
            [tool] = (await client.list_tools()).tools
            assert (tool.name, tool.description) == ("Loud_Voice", "Shouts.")
            requests = [{"request": "héllo"}, {"request": "bad"}, {}, {"request": "again"}]
            results = await asyncio.gather(*(client.call_tool(tool.name, request) for request in requests))
            with pytest.raises(MCPError, match="no tool 'other'"):
                await client.call_tool("other", {})
        return [(result.is_error, result.content[0].text) for result in results]

    with (tmp_path / "stderr").open("w") as log:
        assert asyncio.run(main(log)) == [
            (False, "HÉLLO"),
            (True, "The run failed at the step 'shout' with KeyError."),
            (True, "Bad arguments: 'request' is required."),
            (False, "AGAIN"),
        ]
    logged = (tmp_path / "stderr").read_text()
    assert all(word in logged for word in ("building", "printed", "written", "hunter2"))


def test_a_flow_is_served_over_http():
    async def main(url):
        async with Client(url) as client:
            return await client.call_tool("Loud_Voice", {"request": "hi"})

    with listening([sys.executable, "-c", NOISY_FLOW]) as url:
        assert asyncio.run(main(url)).content[0].text == "HI"


def test_a_dry_run_starts_no_server(shop, tmp_path):
    clerk = f"Agent(name='clerk', model='gpt-4o', tools=[MCPServer({list(map(str, shop.command))})])"
    (tmp_path / "mine.py").write_text(f"from flowgraph import Agent, MCPServer\nclerk = {clerk}")
    (tmp_path / "w.yaml").write_text("flow: clerk\nsteps: {clerk: 'mine:clerk'}")
    command = [sys.executable, "-m", "flowgraph", "run", "w.yaml", "go", "--dry-run"]
    assert "── clerk ──" in subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    shop.assert_gone(starts=0)
