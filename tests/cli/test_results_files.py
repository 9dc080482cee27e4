import csv
import json
import os
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from flowgraph.cli.results_file import ResultsFile

pytestmark = pytest.mark.usefixtures("own_folder")
both_formats = pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])


def record(task, line, output, batch="b"):
    rest = {"status": "completed", "error": None, "failures": [], "cost": 0.0}
    return {"line": line, "task": task, "output": output, "run_id": batch and f"{batch}-{task}", **rest}


def outputs(name):
    with open(name, encoding="utf-8-sig", newline="") as file:
        return [row["output"] for row in (csv.DictReader(file) if name.endswith(".csv") else map(json.loads, file))]


def write_all(name, tasks):
    with ResultsFile(name) as results:
        for index, task in enumerate(tasks):
            results.add(index, record(task, index + 1, task))
        results.finish()


@both_formats
def test_records_come_in_any_order_and_may_be_replaced(name):
    with ResultsFile(name) as results:
        for index, output in [(2, "c"), (0, "old"), (4, "e"), (0, "a"), (1, "b\n\u2028é")]:
            results.add(index, record(index, index + 1, output))
    assert outputs(name) == ["a", "b\n\u2028é", "c", "e"]


@both_formats
def test_earlier_rows_stay_in_their_places_until_a_command_reaches_its_end(name):
    write_all(name, "abcde")
    with ResultsFile(name) as results:  # the tasks are now x, y, a, b, c, d, e
        for index, task in [(0, "x"), (1, "y"), (2, "a"), (4, "c")]:
            results.add(index, record(task, index + 1, task.upper()))
    assert "".join(outputs(name)) == "XYAbCde"
    write_all(name, "ea")
    assert outputs(name) == ["e", "a"]


@both_formats
def test_a_mended_row_and_another_batchs_row_are_not_kept_beside_their_successors(name):
    with ResultsFile(name) as results:
        for index, (task, batch) in enumerate([("broken", None), ("b", "old"), ("c", "old"), ("bad", None)]):
            results.add(index, record(task, index + 1, task, batch))
    with ResultsFile(name) as results:
        results.add(0, record("a", 1, "A"))
        results.add(1, record("b", 2, "B"))
    assert outputs(name) == ["A", "B", "c", "bad"]


def test_json_lines_grow_by_new_runs_even_after_half_a_line():
    write_all("out.jsonl", "a")
    with open("out.jsonl", "a") as file:
        file.write('{"line": 2, "ta')
    with ResultsFile("out.jsonl") as results:
        results.add(0, record("a", 1, "a"))
        results.add(1, record("b", 2, "b"))
        first, _, last = Path("out.jsonl").read_text().splitlines()
        assert [json.loads(line)["output"] for line in (first, last)] == ["a", "b"]
    assert outputs("out.jsonl") == ["a", "b"]


@both_formats
def test_a_link_and_permissions_survive(name):
    (real := Path("real")).touch()
    real.chmod(0o640)
    Path(name).symlink_to(real)
    write_all(name, "ab")
    assert (Path(name).is_symlink(), real.stat().st_mode & 0o777, outputs(name)) == (True, 0o640, ["a", "b"])
    assert sorted(os.listdir()) == [name, "real"]


def test_a_named_pipe_is_written_to_and_not_replaced():
    os.mkfifo("out.jsonl")
    with subprocess.Popen(["cat", "out.jsonl"], stdout=subprocess.PIPE) as reader:
        write_all("out.jsonl", "ab")
        assert [json.loads(line)["output"] for line in reader.stdout] == ["a", "b"]
    assert Path("out.jsonl").is_fifo()


@both_formats
def test_results_are_not_held_in_memory(name):
    tracemalloc.start()
    try:
        for count in (2000, 1000):
            with ResultsFile(name) as results:
                for index in reversed(range(count)):
                    results.add(index, record(index, index + 1, f"{index:05000}"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(outputs(name)) == 2000 and peak < os.path.getsize(name) / 4


@pytest.fixture
def hanging_batch(write, spawn, wait_until):
    """Starts 60 rows, one at a time, and returns once the row named in the file `hang` hangs."""
    code = """
        import time
        from pathlib import Path

        def work(row):
            if row == Path("hang").read_text():
                Path("hung").touch()
                time.sleep(600)
            return row
    """
    write("code_of_batch.py", code)
    write("w.yaml", "flow: work\nsteps: {work: {use: 'code_of_batch:work', pure: true}}\nrun: {concurrency: 1}")
    write("t.txt", "\n".join(map(str, range(60))))

    def start(row, *arguments):
        write("hang", row)
        process = spawn(*arguments)
        wait_until(lambda: Path("hung").exists() or process.poll() is not None)
        return process

    return start


@pytest.mark.parametrize(
    ("name", "signals", "status"),
    [
        ("out.csv", [signal.SIGTERM], 143),
        ("out.csv", [signal.SIGHUP], 129),
        ("out.csv", [signal.SIGINT, signal.SIGTERM, signal.SIGINT], 130),
        ("out.jsonl", [signal.SIGKILL], -signal.SIGKILL),
    ],
)
def test_a_stopped_batch_has_written_what_finished(hanging_batch, name, signals, status):
    process = hanging_batch("40", "run", "w.yaml", "--tasks", "t.txt", "-o", name)
    for number in signals:
        process.send_signal(number)
    said = process.communicate()[1]
    assert (process.returncode, "flowgraph resume" in said) == (status, status > 0)
    assert outputs(name)[:39] == [str(number) for number in range(39)]


@both_formats
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_resume_loses_no_earlier_row(hanging_batch, write, name, ending):
    assert hanging_batch("none", "run", "w.yaml", "--tasks", "t.txt", "-o", name).wait() == 0
    write("t.txt", "\n".join(["0", "new", *map(str, range(1, 60))]))
    process = hanging_batch("new", "resume", "last")
    process.send_signal(ending)
    process.communicate()
    assert outputs(name) == [str(number) for number in range(60)]


@pytest.mark.parametrize("moment", ["__exit__", "signals_held", "write", "_entry", "copymode"])
def test_signals_at_any_moment_of_the_closing_write_lose_nothing(moment):
    write_all("out.csv", "abc")
    program = f"""
import os, signal, sys
from flowgraph.cli.results_file import ResultsFile
from flowgraph.cli.signals import stopping_on_signals

def interrupt(frame, event, argument):
    if frame.f_code.co_name == {moment!r}:
        os.kill(os.getpid(), signal.SIGTERM)

with stopping_on_signals(), ResultsFile("out.csv") as results:
    results.add(1, {record("b", 2, "B")!r})
    sys.settrace(interrupt)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 143
    assert outputs("out.csv") == ["a", "B", "c"]
