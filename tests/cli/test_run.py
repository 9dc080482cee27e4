import asyncio
import os
import pty
import re
import select
import shlex
import signal
import sys
import tempfile
import time
from pathlib import Path

import pytest

import flowgraph
from flowgraph import Flow
from provider import HANG, Answer, Fail, Provider

CHAIN = "flow: a -> b\nagents: {a: , b: {context: input}}"
GUARDED = "flow: a -> ok -> b\nagents: {a: , b: {context: input}}\nsteps: {ok: approval}"


def advice(outcome, word="resume"):
    """The arguments of the first command that a message suggests."""
    return shlex.split(re.search(rf"^  flowgraph ({word} .*)", getattr(outcome, "err", outcome), re.MULTILINE)[1])


class Terminal:
    def __init__(self, spawn, *arguments):
        self._ours, theirs = pty.openpty()
        self.process = spawn(*arguments, stdin=theirs, stdout=theirs, stderr=theirs)
        os.close(theirs)
        self.seen = b""

    def reply(self, question, answer):
        start = len(self.seen)
        while question.encode() not in self.seen[start:]:
            assert self._read(), self.seen
        os.write(self._ours, answer.encode() + b"\n")

    def finish(self):
        while self._read():
            pass
        os.close(self._ours)
        return self.process.wait(), self.seen.decode()

    def _read(self):
        assert select.select([self._ours], [], [], 120)[0], self.seen
        try:
            chunk = os.read(self._ours, 4096)
        except OSError:
            return False
        self.seen += chunk
        return bool(chunk)


def test_the_answer_goes_to_standard_output_and_the_rest_to_standard_error(cli, write, server):
    ran = cli("run", write("w.yaml", CHAIN), "T")
    assert (ran.status, ran.out) == (0, "echo: echo: T\n")
    assert "2 calls" in ran.err
    assert cli("run", "w.yaml", "T", "-q").err == ""
    ran = cli("run", "w.yaml", "T", "--json", "--target", "a").json
    assert (ran["status"], ran["outputs"], ran["usage"]["calls"]) == ("completed", {"a": "echo: T"}, 1)


def test_a_task_from_a_pipe_a_file_or_json(cli, write, server, spawn):
    write("w.yaml", "flow: a\nagents: {a: }")
    assert spawn("run", "w.yaml").communicate("piped\n")[0] == "echo: piped\n"
    assert "There is no task" in spawn("run", "w.yaml").communicate("")[1]
    assert cli("run", "w.yaml", "--task-file", write("t.txt", b"\xef\xbb\xbfone\r\ntwo\r\n")).out == "echo: one\ntwo\n"
    write("w.yaml", "flow: a\nagents: {a: {prompt: '{task.x}'}}")
    assert cli("run", "w.yaml", '{"x": "in"}', "--format", "json").out == "echo: in\n"


def test_model_image_and_key_options(cli, write, monkeypatch):
    monkeypatch.setenv("MY_KEY", "abc")
    write("w.yaml", "flow: a\nagents: {a: {model: gpt-5.4, api_key_env: NOT_SET}}")
    assert "NOT_SET is not set" in cli("run", "w.yaml", "T").err
    with Provider("seen") as own:
        picture = write("p.png", b"\x89PNG\r\n\x1a\n")
        assert cli("run", "w.yaml", "T", "-m", own.model, "--api-key-env", "MY_KEY", "--image", picture).out == "seen\n"
    assert own.requests[0].headers["authorization"] == "Bearer abc"
    assert own.requests[0].body["messages"][0]["content"][1]["image_url"]["url"].startswith("data:image/png")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "w.yaml", "T", "--model", "gpt-5.4"], "OPENAI_API_KEY"),
        (["run", "w.yaml", "T", "--max-cost", "1"], "price"),
        (["run", "w.yaml", "T", "--concurrency", "0"], "concurrency must be"),
        (["run", "w.yaml", "T", "--target", "c"], "not in the flow"),
        (["run", "w.yaml", "T", "--image", "gone.png"], "gone.png"),
        (["run", "w.yaml", "T", "--store", "w.yaml"], "not a flowgraph store"),
        (["run", "w.yaml", "T", "--tasks", "w.yaml"], "only one of"),
        (["run", "w.yaml", "T", "-o", "out.csv"], "-o is for --tasks"),
        (["run", "w.yaml", "T", "--run-id", ""], "run_id"),
        (["run", "w.yaml", "T", "--api-key-env", "PATH"], "goes with --model"),
        (["run", "w.yaml", "--task-file", "."], "Cannot read ."),
        (["run", "a -> b", "T"], "needs a workflow file"),
        (["run"], "Missing argument"),
        (["resume", "x"], "no store"),
        (["runs", "--prune", "soon"], "such as 30d"),
    ],
)
def test_bad_input_exits_with_2_and_wastes_no_call(cli, write, server, arguments, cause):
    write("w.yaml", CHAIN)
    refused = cli(*arguments)
    assert (refused.status, refused.out, server.requests) == (2, "", [])
    assert cause in refused.err


def test_a_failed_run_says_how_to_carry_on_and_that_works_from_elsewhere(cli, write, monkeypatch):
    with Provider("first", Fail(400, "too long"), "second") as own:
        store = Path("my runs.db").absolute()
        failed = cli("run", write("w.yaml", CHAIN), "T", "--model", own.model, "--store", store, "--json")
        assert (failed.status, failed.json["status"]) == (1, "failed")
        assert "too long" in failed.err and "store=" not in failed.err
        monkeypatch.chdir("/")
        assert cli(*advice(failed)).out == "second\n"
    assert len(own.requests) == 3
    assert cli("runs", "--json", "--store", store).json[0]["usage"]["calls"] == 3


def test_a_function_that_raises_is_placed_without_a_traceback(cli, write):
    write("mine.py", "def a(x):\n    return 1 / 0")
    failed = cli("run", write("w.yaml", "flow: a\nsteps: {a: 'mine:a'}"), "T")
    assert failed.status == 1
    assert "mine.py:2, in a" in failed.err and "Traceback" not in failed.err


def test_a_spent_budget_and_the_command_line_over_the_file(cli, write, server):
    write("w.yaml", CHAIN + "\nrun: {max_calls: 1}")
    stopped = cli("run", "w.yaml", "T")
    assert (stopped.status, len(server.requests)) == (1, 1)
    assert (cli(*advice(stopped)).status, len(server.requests)) == (0, 2)
    assert cli("run", "w.yaml", "T", "--max-calls", "2").status == 0


def test_run_id_and_cache(cli, write, server):
    write("w.yaml", CHAIN)
    assert [cli("run", "w.yaml", "T", "--run-id", "x", "--cache").status for _ in range(2)] == [0, 0]
    assert (cli("run", "w.yaml", "T", "--cache").status, len(server.requests)) == (0, 2)
    assert "another task" in cli("run", "w.yaml", "U", "--run-id", "x").err
    assert "A single run has the id" in cli("run", "w.yaml", "--tasks", write("t.txt", "T"), "--run-id", "x").err


def test_a_model_with_credentials_must_be_given_again(cli, write, server):
    with Provider(Fail(400), "ok") as own:
        model = own.model.replace("://", "://me:hush123@")
        failed = cli("run", write("w.yaml", CHAIN), "T", "--model", model, "--run-id", "x")
        assert "hush" not in failed.err + cli("show", "x", "--json").out
        assert b"hush" not in Path("home/runs.db").read_bytes()
        assert (cli("resume", "x").status, server.requests) == (2, [])
        assert cli("resume", "x", "--model", model).out == "ok\n"


def test_a_signed_image_address_must_be_given_again(cli, write, server):
    image = f"{server.origin}/p.png?signature=hush123"
    assert cli("run", write("w.yaml", GUARDED), "T", "--image", image).status == 3
    assert b"hush" not in Path("home/runs.db").read_bytes()
    assert "--image" in cli("resume", "last", "--approve", "ok").err
    assert (cli("resume", "last", "--approve", "ok", "--image", image).status, len(server.requests)) == (0, 2)


def test_approvals_are_answered_later(cli, write, server):
    paused = cli("run", write("w.yaml", GUARDED), "T", "--run-id", "x")
    assert (paused.status, paused.out) == (3, "")
    assert "│ echo: T" in paused.err and "│ echo: T" in cli("show", "x").out
    assert "not waiting for approval" in cli("resume", "x", "--approve", "okk").err
    assert "both approved and rejected" in cli("resume", "x", "--approve", "ok", "--reject", "ok").err
    assert cli("resume", "x").status == 3
    assert (cli(*advice(paused)).out, len(server.requests)) == ("echo: echo: T\n", 2)
    cli("run", "w.yaml", "T")
    refused = cli("resume", "last", "--reject", "ok")
    assert (refused.status, refused.out, len(server.requests)) == (1, "", 3)


def test_a_refused_tool_call_tells_the_model_why(cli, write, server):
    write("mine.py", "def pay(sum: int):\n    open('paid', 'w').close()\ndef large(sum):\n    return sum > 10")
    write("w.yaml", "flow: a\nagents: {a: {tools: [{use: 'mine:pay', approval: 'mine:large'}]}}")
    server.script = [Answer(calls=[("pay", {"sum": 50})]), lambda seen: seen.prompt]
    assert cli("run", "w.yaml", "T").status == 3
    assert "too much" in cli("resume", "last", "--reject", "pay", "--reason", "too much").out
    assert not Path("paid").exists()


def test_retry_failed(cli, write, server):
    server.script = [Fail(400), "mended"]
    ran = cli("run", write("w.yaml", "flow: each(1, on_error=skip) { a }\nagents: {a: }"), "T")
    assert (ran.status, ran.json, cli("resume", "last").json) == (0, [None], [None])
    assert cli(*advice(ran)).json == ["mended"]


def test_a_moved_file_and_a_run_from_python(cli, write, server):
    cli("run", write("w.yaml", GUARDED), "T", "--run-id", "x")
    Path("w.yaml").rename("moved.yaml")
    assert "--file" in cli("resume", "x", "--approve", "ok").err
    assert cli("resume", "x", "--approve", "ok", "--file", "moved.yaml").status == 0
    Flow("f", {"f": str.upper}).run("t", store=True, run_id="mine")
    assert "│ T" in cli("show", "mine").out
    assert "started from Python" in cli("resume", "mine").err


def test_ctrl_c_says_how_to_carry_on(cli, write, server, spawn, wait_until):
    server.script = ["first", HANG, "second"]
    process = spawn("run", write("w.yaml", CHAIN), "T")
    wait_until(lambda: len(server.requests) == 2)
    process.send_signal(signal.SIGINT)
    out, err = process.communicate()
    assert (process.returncode, out, "Traceback" in err) == (130, "", False)
    assert (cli(*advice(err)).out, len(server.requests)) == ("second\n", 3)


def test_a_killed_run_is_told_from_a_live_one(cli, write, server, spawn, wait_until):
    server.script = ["first", HANG, "second"]
    process = spawn("run", write("w.yaml", CHAIN), "T", "--run-id", "x")
    wait_until(lambda: len(server.requests) == 2)
    assert cli("runs", "--json").json[0]["status"] == "running"
    assert "already running" in cli("resume", "x").err
    process.kill()
    process.wait()
    assert cli("runs").out.splitlines()[1].split()[:2] == ["x", "killed"]
    shown = cli("show", "x").out
    assert "flowgraph resume x" in shown and re.search(r"RESULTS STORED\na +1\n", shown)
    assert cli("resume", "x").out == "second\n"


def test_what_a_killed_attempt_spent_is_counted_once(cli, write, server, spawn, wait_until):
    def spent():
        usage = cli("runs", "--json").json[0]["usage"]
        return usage["calls"], usage["total_tokens"]

    def killed_at(requests):
        process = spawn("run", "w.yaml", "T", "--run-id", "x")
        wait_until(lambda: len(server.requests) == requests)
        process.kill()
        process.wait()
        return spent()

    server.script = ["1", HANG, "2", HANG, "3", Fail(400), "4", HANG, "5"]
    write("w.yaml", "flow: loop(max=5) { a }\nagents: {a: }")
    assert [killed_at(2), killed_at(4)] == [(1, 15), (2, 30)]
    assert (cli("resume", "x").status, spent(), killed_at(8)) == (1, (4, 45), (5, 60))
    assert (cli("resume", "x").out, spent()) == ("5\n", (6, 75))


SIGNING = "flow: each(task) { a -> ok }\nagents: {a: {prompt: 'draft {item}'}}\nsteps: {ok: approval}"


def test_ctrl_c_at_a_question_keeps_the_answers_before_it(cli, write, server, spawn):
    server.script = [lambda seen: Answer(seen.prompt, delay=0.2 * ("y" in seen.prompt))]
    terminal = Terminal(spawn, "run", write("w.yaml", SIGNING), '["x", "y", "z"]', "--format", "json", "--run-id", "r")
    terminal.reply("Approve?", "y")
    terminal.reply('ok[1], for "y", waits', "l")
    time.sleep(0.3)  # Python misses a signal that comes in the instant before a read
    terminal.process.send_signal(signal.SIGINT)
    assert terminal.finish()[0] == 130
    assert [request["item"] for request in cli("show", "r", "--json").json["pending"]] == ["y", "z"]


def test_the_other_requests_outlast_a_refusal(cli, write, server):
    cli("run", write("w.yaml", SIGNING), '["x", "y"]', "--format", "json", "--run-id", "r")
    refused = cli("resume", "r", "--reject", "ok[0]")
    assert refused.status == 1 and 'ok[1], for "y"' in refused.err
    assert cli("runs", "--prune", "0s", "--json").json == {"pruned": 0}
    assert cli(*advice(refused), "--json").json["outputs"]["ok"] == [None, "echo: draft y"]
    assert cli("runs", "--prune", "0s", "--json").json == {"pruned": 1}


def test_a_run_carries_on_in_the_folder_where_it_began(cli, write, monkeypatch):
    write("saving.py", "import pathlib\ndef save(text): pathlib.Path('out.txt').write_text(text)")
    write("w.yaml", "flow: ok -> save\nsteps: {ok: approval, save: 'saving:save'}")
    cli("run", "w.yaml", "T", "--store", "runs.db")
    assert re.search(r"^save +waiting", cli("show", "last", "--store", "runs.db").out, re.MULTILINE)
    monkeypatch.chdir(Path(write("elsewhere/notes", "")).parent)
    assert cli("resume", "last", "--store", "../runs.db", "--approve-all").status == 0
    assert (Path("../out.txt").read_text(), os.listdir()) == ("T", ["notes"])


def test_a_terminal_is_asked_there_and_then_and_sees_no_escape_code(write, server, spawn):
    server.script = ["\x1b]0;title\x07[red]draft", "\x1b]0;title\x07final"]
    terminal = Terminal(spawn, "run", write("w.yaml", GUARDED), "T")
    terminal.reply("Approve?", "what")
    terminal.reply("Approve?", "y")
    status, seen = terminal.finish()
    assert status == 0
    assert "[red]draft" in seen and "final" in seen and "\x1b]0" not in seen


def test_one_command_has_one_budget_across_its_approvals(write, server, spawn):
    terminal = Terminal(spawn, "run", write("w.yaml", GUARDED), "T", "--max-calls", "1")
    terminal.reply("Approve?", "y")
    assert (terminal.finish()[0], len(server.requests)) == (1, 1)


def test_a_batch_asks_on_a_terminal_and_keeps_what_is_left_for_later(write, server, spawn):
    tasks = write("t.txt", "one\ntwo\nthree")
    terminal = Terminal(spawn, "run", write("w.yaml", GUARDED), "--tasks", tasks, "-o", "out.jsonl", "-q")
    terminal.reply("Approve?", "l")
    terminal.reply("Approve?", "n")
    terminal.reply("Reason", "no good")
    terminal.reply("Approve?", "y")
    assert terminal.finish()[0] == 1
    assert re.findall(r'"status": "(\w+)"', Path("out.jsonl").read_text()) == ["paused", "stopped", "completed"]


def test_a_pipe_gets_the_answer_as_it_is(cli, write, server):
    server.script = ["\x1b[1m [b]\u2028\x9b"]
    write("w.yaml", "flow: a\nagents: {a: }")
    assert cli("run", "w.yaml", "T").out == "\x1b[1m [b]\u2028\x9b\n"
    ran = cli("run", "w.yaml", "T", "--json")
    assert ran.out.isascii() and ran.json["output"] == "\x1b[1m [b]\u2028\x9b"


def test_a_pipe_gets_utf_8_in_any_locale(write, spawn, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    process = spawn("run", write("w.yaml", "flow: pass"), "--task-file", write("t.txt", "Zoë"), encoding="utf-8")
    assert process.communicate()[0] == "Zoë\n"


def test_runs_show_view_and_prune(cli, write, server):
    assert (cli("runs", "--json").json, Path("home").exists()) == ([], False)
    cli("run", write("w.yaml", CHAIN), "the task", "--run-id", "done")
    cli("run", write("g.yaml", GUARDED), "T", "--run-id", "waits")
    assert [line.split()[:2] for line in cli("runs").out.splitlines()[1:]] == [
        ["waits", "paused"],
        ["done", "completed"],
    ]
    assert "Did you mean 'done'" in cli("show", "don").err
    assert "b: user\n  │ echo: the task" in cli("show", "done", "--full").out
    assert cli("view", "done", "-o", "r.html").status == cli("view", "done", "-o", "r.mmd").status == 0
    assert "<html" in Path("r.html").read_text() and "flowchart" in Path("r.mmd").read_text()
    assert "Cannot write" in cli("view", "done", "-o", "gone/r.html").err
    assert [cli("runs", "--prune", age, "--json").json["pruned"] for age in ("1h", "0s")] == [0, 1]
    assert [run["run_id"] for run in cli("runs", "--json").json] == ["waits"]


def test_version_and_completion(cli, write, server, spawn, monkeypatch):
    assert cli("--version").out == f"flowgraph {flowgraph.__version__}\n"
    cli("run", write("w.yaml", CHAIN), "T", "--run-id", "nightly")
    for name, value in {
        "_FLOWGRAPH_COMPLETE": "complete_bash",
        "COMP_WORDS": "flowgraph show ni",
        "COMP_CWORD": "2",
    }.items():
        monkeypatch.setenv(name, value)
    assert spawn().communicate()[0].split() == ["nightly"]


def test_a_workflow_as_an_mcp_tool(write, server, spawn):
    from mcp import Client, StdioServerParameters

    write("mine.py", "print('loading')\ndef shout(text):\n    print('noise')\n    return text.upper()")
    write("desk.yaml", "description: Helps.\nflow: a -> shout\nagents: {a: }\nsteps: {shout: 'mine:shout'}")
    command = StdioServerParameters(
        command=sys.executable, args=["-m", "flowgraph", "mcp", "desk.yaml"], env=dict(os.environ)
    )

    async def use():
        async with Client(command) as client:
            return (await client.list_tools()).tools[0], await client.call_tool("desk", {"request": "hi"})

    offered, result = asyncio.run(use())
    assert (offered.description, result.content[0].text) == ("Helps.", "ECHO: HI")
    assert "│ ECHO: HI" in spawn("show", "last").communicate()[0]


def test_functions_beside_the_file_run_on_ray(write, spawn, monkeypatch, tmp_path):
    write("deep/mine.py", "import os\ndef where(_):\n    return os.getpid()")
    write("deep/w.yaml", "flow: where\nsteps: {where: 'mine:where'}")
    with tempfile.TemporaryDirectory() as short:  # pytest's path is too long for Ray's sockets
        monkeypatch.setenv("RAY_TMPDIR", short)
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.delenv("RAY_ADDRESS", raising=False)
        process = spawn("run", "deep/w.yaml", "T", "--executor", "ray")
        out, err = process.communicate()
    assert process.returncode == 0, err
    assert int(out) != process.pid


def test_spans_hold_prompts_only_if_asked(write, server, spawn):
    code = """
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export
        provider = TracerProvider()
        provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter(out=open("spans", "w"))))
        trace.set_tracer_provider(provider)
        def same(text): return text
    """
    write("mine.py", code)
    write("w.yaml", "flow: a -> same\nagents: {a: }\nsteps: {same: 'mine:same'}")
    seen = []
    for options in ([], ["--otel"], ["--otel-content"]):
        spawn("run", "w.yaml", "private words", *options).communicate()
        seen.append([part in Path("spans").read_text() for part in ("gen_ai", "private words")])
    assert seen == [[False, False], [True, False], [True, True]]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a full device")
def test_a_full_disk_under_the_answer_is_no_traceback(write, spawn):
    with open("/dev/full", "w") as full:
        process = spawn("run", write("w.yaml", "flow: pass"), "T", "-q", stdout=full)
        assert process.communicate()[1] == "Cannot write the output: No space left on device.\n"


def test_an_agent_from_python_with_headers_takes_the_files_model(cli, write, server):
    write("team.py", "from flowgraph import Agent\na = Agent(name='a', options={'extra_headers': {'X-Team': 'red'}})")
    with Provider("from the file's") as named:
        ran = cli("run", write("w.yaml", f"flow: a\nmodel: {named.model}\nsteps: {{a: 'team:a'}}"), "T")
    assert (ran.out, named.requests[0].headers["x-team"], server.requests) == ("from the file's\n", "red", [])
