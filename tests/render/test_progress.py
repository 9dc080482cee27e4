import asyncio
import gc
import io
import os
import subprocess
import sys
import textwrap
import weakref

import pyte
import pytest

from flowgraph import Flow, RunError
from flowgraph.render.progress import showing_progress
from flowgraph.render.text import one_line, printable
from flowgraph.runtime.options import Options
from flowgraph.testing import ScriptedModel, virtual_time
from helpers import agents


async def check(item):
    if item % 1000 == 999:
        raise ValueError("bad\n\x1b[2J")


def test_log_writes_a_line_for_each_real_step_to_standard_error(capsys):
    Flow("a -> each(2) { b -> pass }", agents("a b")).run("task", model=ScriptedModel(cost=0.5), progress="log")
    out, err = capsys.readouterr()
    assert out == ""
    assert [line.split(" (")[0] for line in err.splitlines()] == ["a completed", "b[0] completed", "b[1] completed"]
    assert err.count("$0.5000") == 3


def test_plain_lines_stay_few_on_a_wide_fan_out_and_still_show_failures(capsys):
    Flow("each(3000, on_error=skip) { check }", [check]).run(progress=True)
    lines = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("so far")]
    assert len(lines) == 5 + 3 + 1
    assert lines[5].startswith("check[999] failed")
    assert lines[5].endswith(r"ValueError: bad \x1b[2J")
    assert lines[-1].startswith("2,997 steps done · 3 failed")


def test_a_map_counts_its_tasks_and_their_cost_with_nested_runs_once(capsys):
    flow = Flow("a -> inner", [*agents("a"), Flow("b", agents("b"), name="inner")])
    results = flow.map(map(str, range(200)), model=ScriptedModel(cost=0.25), progress=True)
    tokens = sum(result.usage.total_tokens for result in results)
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith(f"200 of 200 tasks · 400 steps done · 400 calls · {tokens:,} tokens · $100.00")


def test_it_lets_go_of_the_runs_that_have_ended():
    flow = Flow("check", [check])

    async def runs_kept():
        runs = []
        with showing_progress(True, flow.body) as listeners:
            for task in range(500):
                runs.append(weakref.ref((await flow.program.run(task, Options(), listeners)).frame.run))
            gc.collect()
            return sum(run() is not None for run in runs)

    assert asyncio.run(runs_kept()) < 100


def test_a_cancelled_step_is_not_left_running(capsys):
    with virtual_time(), pytest.raises(RunError):
        Flow("a", agents("a")).run("task", model=ScriptedModel(latency=600), timeout=0.2, progress=True)
    assert capsys.readouterr().err.splitlines()[-1].startswith("0 steps done · 1 cancelled")


@pytest.mark.parametrize("choice", [True, "log"])
def test_a_closed_pipe_does_not_fail_the_run(monkeypatch, choice):
    class Broken(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    monkeypatch.setattr(sys, "stderr", Broken())
    assert Flow("check", [check]).run(1, progress=choice).status == "completed"


def test_an_unknown_choice_is_refused():
    with pytest.raises(ValueError, match="progress must be"):
        Flow("check", [check]).run(1, progress="yes")


def test_text_has_no_power_over_a_terminal():
    assert printable("a\x1b]0;t\x07\x9b\rb\r\n\t研\u202e\ud800") == "a\\x1b]0;t\\x07\\x9b\\rb\n\t研\\u202e\\ud800"
    assert one_line("a\n  b" + "c" * 10**6, 6) == "a bcc…"


class Terminal:
    """A program whose standard error is a pseudo-terminal, and the screen that a person would see."""

    def __init__(self, program, term="xterm"):
        prelude = "from flowgraph import *; from flowgraph.testing import ScriptedModel, virtual_time\n"
        self._reader, writer = pytest.importorskip("pty").openpty()
        pytest.importorskip("termios").tcsetwinsize(writer, (30, 100))
        self._screen = pyte.Screen(100, 30)
        self._stream = pyte.ByteStream(self._screen)
        self.written = b""
        self.process = subprocess.Popen(
            [sys.executable, "-c", prelude + textwrap.dedent(program)],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=writer,
            env=os.environ | {"TERM": term, "COLUMNS": "100", "LINES": "30", "PYTHONUTF8": "1"},
        )  # fmt: skip
        os.close(writer)

    @property
    def lines(self):
        return [" ".join(line.split()) for line in self._screen.display if line.strip()]

    def _read(self):
        try:
            chunk = os.read(self._reader, 4096)
        except OSError:  # how Linux says that the other end is closed
            chunk = b""
        self.written += chunk
        self._stream.feed(chunk)
        return chunk

    def wait_for(self, text):
        while text not in "\n".join(self.lines):
            assert self._read(), self.lines

    def finish(self):
        self.process.stdin.close()
        while self._read():
            pass
        os.close(self._reader)
        with self.process:
            return self.process.stdout.read()


WAITS_FOR_INPUT = """
    import sys, tqdm

    def download():
        for _ in tqdm.tqdm(range(50), desc="weights", mininterval=0):
            pass
        print("the answer")

    steps = {"[red]a": Agent(name="a"), "hold": lambda: sys.stdin.read(), "download": download}
    flow = Flow('each(3) { "[red]a" } -> hold -> download', steps)
    flow.run(model=ScriptedModel(cost=0.5), progress=True)
"""


def test_a_terminal_shows_the_cost_so_far_and_makes_way_for_other_output():
    terminal = Terminal(WAITS_FOR_INPUT)
    terminal.wait_for("3 steps done · 1 running · 3 calls")
    terminal.wait_for("$1.50")
    assert terminal.finish() == b"the answer\n"
    bar, each, hold, download, summary = terminal.lines
    assert bar.startswith("weights: 100%")
    assert (each[:8], each[-3:], hold, download) == ("✓ [red]a", "3/3", "✓ hold completed", "✓ download completed")
    assert summary.startswith("5 steps done")


def test_a_maps_bars_count_the_tasks_that_have_not_started():
    terminal = Terminal("""
        import sys
        Flow("f", {"f": lambda n: n == 4 and sys.stdin.read()}).map(range(10), concurrency=1, progress=True)
    """)
    terminal.wait_for("4 of 10 tasks · 4 steps done · 1 running")
    step, tasks, _ = terminal.lines
    terminal.finish()
    assert step.endswith("4/10 1 running")
    assert (tasks[:5], tasks[-4:]) == ("tasks", "4/10")


def test_a_dumb_terminal_gets_plain_lines():
    terminal = Terminal(WAITS_FOR_INPUT, term="dumb")
    terminal.finish()
    assert terminal.lines[0].startswith("[red]a[0] completed")
    assert b"\x1b" not in terminal.written
