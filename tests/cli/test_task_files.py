import os
import tracemalloc

import pytest

from flowgraph.cli.tasks import TaskFile

ROWS = {"t.txt": ("", "{}"), "t.csv": ("n,\n", "{},"), "t.jsonl": ("", '{{"n": "{}"}}')}


@pytest.mark.parametrize("name", ROWS)
def test_a_file_is_never_held_in_memory(write, name):
    header, row = ROWS[name]
    write(name, header + "\n".join(row.format(f"{number:01000}") for number in range(10_000)))
    tracemalloc.start()
    try:
        rows = TaskFile(name).rows()
        counted = sum(1 for _ in rows)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert counted == len(rows) == 10_000 and peak < os.path.getsize(name) / 4


def test_passes_agree_side_by_side_and_after_an_edit(write):
    rows = TaskFile(write("t.jsonl", '"a"\n\n{oops\n[1]')).rows()
    write("t.jsonl", '"other"')
    assert (len(rows), rows.invalid) == (3, 1)
    assert [(one.line, other.task) for one, other in zip(rows, rows, strict=True)] == [(1, "a"), (3, "{oops"), (4, [1])]


def test_csv_through_a_pipe(write, spawn):
    process = spawn("run", write("w.yaml", "flow: pass"), "--tasks", "-", "--format", "csv")
    assert '"output": {"a": "1", "column 2": "2"}' in process.communicate("a;\n0;\n5;\n1;2\n")[0]


@pytest.mark.parametrize(("ending", "cause"), [(b"\xff,1\n", "This is not UTF-8"), (b'"open,1\nx,2\n', "A quote")])
def test_a_fault_far_into_the_file_is_found_before_anything_runs(cli, write, ending, cause):
    write("t.csv", b"a,b\n" + b"some,text\n" * 20_000 + ending)
    refused = cli("run", write("w.yaml", "flow: pass"), "--tasks", "t.csv")
    assert (refused.status, refused.out) == (2, "") and f"t.csv:20002: {cause}" in refused.err


def test_an_unnamed_column_counts_however_late_its_first_value_comes(write):
    rows = list(TaskFile(write("t.csv", "a,b,\n" + "1,2,\n" * 500 + "3,4,late")).rows())
    assert [rows[0].task["column 3"], rows[-1].task["column 3"]] == ["", "late"]
