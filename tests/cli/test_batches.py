import csv
import json
import signal
from pathlib import Path

import pytest

from provider import HANG, Answer, Fail

ONE = "flow: a\nagents: {a: }"
TABLE = [{"name": "Zoë", "note": "late, again"}, {"name": "Bo", "note": "007"}]


@pytest.fixture
def read(cli, write):
    """The rows of a task file, as the flow gets them."""
    write("same.yaml", "flow: pass")

    def read(name, content, *options):
        return cli(
            "run",
            "same.yaml",
            "--tasks",
            write(name, content.encode() if isinstance(content, str) else content),
            *options,
        )

    return read


@pytest.mark.parametrize(
    "content",
    [
        'name,note\nZoë,"late, again"\nBo,007\n',
        '\ufeffname,note\r\nZoë,"late, again"\r\nBo,007',
        "name;note\rZoë;late, again\rBo;007\r",
        "name\tnote\nZoë\tlate, again\nBo\t007\n",
        "sep=;\nname;note\nZoë;late, again\nBo;007\n",
        '\n\nname , note,,\n,,,\nZoë , "late, again",,\n\nBo,007,,\n,,,\n',
    ],
)
def test_csv_as_it_is_really_saved(read, content):
    ran = read("t.csv", content)
    assert (ran.status, [row["output"] for row in ran.rows]) == (0, TABLE)


@pytest.mark.parametrize(
    ("content", "tasks"),
    [
        ("q\nWhy?\nThis, or that?\nHow?\n", [{"q": "Why?"}, {"q": "This, or that?"}, {"q": "How?"}]),
        ('q\n"two\r\nlines"\n', [{"q": "two\nlines"}]),
        (",a\n0,x\n", [{"column 1": "0", "a": "x"}]),
        ("a,b,c\n1,2,3\n4\n", [{"a": "1", "b": "2", "c": "3"}, {"a": "4", "b": "", "c": ""}]),
        (
            "a,b\n1,x;y;z\n2,p;q;r\n3,s;t;u\n",
            [{"a": "1", "b": "x;y;z"}, {"a": "2", "b": "p;q;r"}, {"a": "3", "b": "s;t;u"}],
        ),
        ("a\n" + "x" * 200_000, [{"a": "x" * 200_000}]),
    ],
    ids=range(6),
)
def test_csv_of_other_shapes(read, content, tasks):
    assert [row["output"] for row in read("t.csv", content).rows] == tasks


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.csv", "Tickets\nname,note\nZoë,late\nBo,soon\n", "--header-line 2"),
        ("t.csv", "a,b,a\n1,2,3\n", "Two columns are called 'a'"),
        ("t.csv", 'a,b\n1,"open\n2,x\n', "t.csv:2: A quote"),
        ("t.csv", "a,b\n", "holds no tasks"),
        ("t.csv", "a\nZoë".encode("cp1252"), "--encoding"),
        ("t.csv", "a\nBo".encode("utf-16-le"), "UTF-16"),
        ("t.jsonl", '[\n{"a": 1}\n]\n', "--format json"),
        ("t.json", '{"a": 1}\n{"a": 2}\n', "--format jsonl"),
        ("t.json", '{"a": 1}', "--task-file"),
        ("t.json", "[" * 100_000, "NESTING"),
    ],
    ids=range(10),
)
def test_a_file_that_is_unclear_is_refused_with_the_cause(read, name, content, cause):
    refused = read(name, content)
    assert (refused.status, refused.out) == (2, "")
    assert cause in refused.err


@pytest.mark.parametrize(
    "content",
    [
        'Tickets of May\n\nname,note\nZoë,"late, again"\nBo,007\n',
        "Tickets, May;\n;\nname;note\nZoë;late, again\nBo;007\n",
    ],
)
def test_a_title_is_left_out_only_when_the_user_says_so(read, content):
    refused = read("t.csv", content)
    assert (refused.status, refused.out) == (2, "") and "--header-line 3" in refused.err
    assert [row["output"] for row in read("t.csv", content, "--header-line", "3").rows] == TABLE


def test_options_settle_what_is_unclear(read):
    content = "Tickets\nname;note\nZoë;late, again\nBo;007\n".encode("utf-16")
    ran = read("t.txt", content, "--format", "csv", "--encoding", "utf-16", "--header-line", "2")
    assert [(row["line"], row["output"]) for row in ran.rows] == [(3, TABLE[0]), (4, TABLE[1])]


def test_columns_are_matched_to_the_flow_before_any_call(cli, write, server):
    write("w.yaml", "flow: a -> b\nagents: {a: , b: {prompt: '{task.first_name}'}}")
    refused = cli("run", "w.yaml", "--tasks", write("t.csv", "frist_name,x\nBo,1"))
    assert (refused.status, server.requests) == (2, [])
    assert "Did you mean 'frist_name'" in refused.err
    write("t.csv", "First Name,x\nBo,1")
    assert cli("run", "w.yaml", "--tasks", "t.csv").rows[0]["output"] == "echo: Bo"
    assert cli(
        "run", write("w.yaml", "flow: each(task) { b }\nagents: {b: {prompt: '{item.x}'}}"), "--task-file", "t.csv"
    ).json == ["echo: 1"]


def test_a_bad_row_costs_no_other(read):
    ran = read("t.jsonl", '{"a": 1}\n\n{"a": \n{"a": NaN}\n{"a": 1, "a": 2}\n"\\ud800"\n"text"\n')
    assert ran.status == 1
    assert [(row["line"], row["status"]) for row in ran.rows] == [
        (1, "completed"), (3, "invalid"), (4, "invalid"), (5, "invalid"), (6, "invalid"), (7, "completed"),
    ]  # fmt: skip
    ran = read("t.csv", 'a,b\n1,2\n3,4,5\n"6" x,7\n8,9\n')
    assert [row["status"] for row in ran.rows] == ["completed", "invalid", "invalid", "completed"]
    assert "t.csv:3: This row has 3 cells" in ran.err


def test_a_whole_file_as_one_task(cli, write):
    write("w.yaml", "flow: each(task) { pass }")
    assert cli("run", "w.yaml", "--task-file", write("t.csv", "name;note\nZoë;late, again\nBo;007")).json == TABLE
    assert cli("run", "w.yaml", "--task-file", write("t.json", json.dumps(TABLE))).json == TABLE
    assert cli("run", "w.yaml", "--task-file", write("t.txt", "a\n\nb"), "--format", "lines").json == ["a", "b"]
    assert "t.jsonl:2" in cli("run", "w.yaml", "--task-file", write("t.jsonl", "1\n{")).err


def test_results_keep_task_order_under_a_provider_that_limits_the_rate(cli, write, server):
    def limiting(seen):
        if server.in_flight > 6:
            return Fail(429, retry_after=0.02)
        return Answer(f"done {seen.prompt}", delay=0.001 * (7 * int(seen.prompt) % 20))

    server.script = [Fail(429, retry_after=0.02), limiting]
    tasks = [str(number % 100) for number in range(120)]
    ran = cli("run", write("w.yaml", ONE), "--tasks", write("t.txt", "\n".join(tasks)))
    assert (ran.status, [row["output"] for row in ran.rows]) == (0, [f"done {task}" for task in tasks])
    assert [run["tasks"] for run in cli("runs", "--json").json] == [{"completed": 120}]


def test_csv_results_have_a_column_a_field_and_no_formula(cli, write, server):
    server.script = [lambda seen: json.dumps({"=key": json.loads(seen.prompt)["text"], "n": -5})]
    texts = ["=SUM(A1)", " +1+1", "-2+3", "@x", "\t=1", "a;=1", 'two\n"lines" é']
    write("t.jsonl", "\n".join(json.dumps({"text": text}) for text in texts))
    ran = cli(
        "run", write("w.yaml", "flow: a\nagents: {a: {output: {type: object}}}"), "--tasks", "t.jsonl", "-o", "o.csv"
    )
    assert (ran.status, ran.out) == (0, "")
    with open("o.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    safe = [f"'{text}" for text in texts[:5]] + texts[5:]
    assert [row["output.=key"] for row in rows] == [row["task.text"] for row in rows] == safe
    assert {row["output.n"] for row in rows} == {"-5"}
    assert '"a;=1"' in Path("o.csv").read_text()


@pytest.mark.parametrize(
    ("output", "cause"), [("t.csv", "overwrite"), ("gone/o.csv", "Cannot write"), ("o.xlsx", ".csv")]
)
def test_a_bad_place_for_results_is_found_before_any_call(cli, write, server, output, cause):
    refused = cli("run", write("w.yaml", ONE), "--tasks", write("t.csv", "a\n1"), "-o", output)
    assert (refused.status, server.requests, Path("t.csv").read_text()) == (2, [], "a\n1")
    assert cause in refused.err


def test_resume_repeats_only_the_failed_and_the_new_rows(cli, write, server):
    server.script = [lambda seen: Fail(400) if seen.prompt == "b" else seen.prompt.upper()]
    ran = cli("run", write("w.yaml", ONE), "--tasks", write("t.txt", "a\nb\nc"), "-o", "o.jsonl", "--run-id", "x")
    assert ran.status == 1 and "flowgraph resume x" in ran.err
    assert "3 tasks: 2 completed, 1 failed" in cli("show", "x").out
    server.script, server.requests = [lambda seen: seen.prompt.upper()], []
    write("t.txt", "new\na\nb\nc")
    assert cli("resume", "x").status == 0
    assert [json.loads(line)["output"] for line in Path("o.jsonl").read_text().splitlines()] == ["NEW", "A", "B", "C"]
    assert sorted(request.prompt for request in server.requests) == ["b", "new"]


def test_a_mended_row_leaves_no_failure_behind(cli, write, server):
    server.script = [lambda seen: Fail(400) if seen.prompt == "bad" else "ok"]
    assert cli("run", write("w.yaml", ONE), "--tasks", write("t.txt", "a\nbad")).status == 1
    write("t.txt", "a\ngood")
    assert cli("resume", "last").status == 0
    [listed] = cli("runs", "--json").json
    assert (listed["status"], listed["tasks"]) == ("completed", {"completed": 2})


def test_one_budget_holds_over_a_batch(cli, write, server):
    ran = cli("run", write("w.yaml", ONE), "--tasks", write("t.txt", "a\nb\nc\nd\ne"), "--max-calls", "3")
    assert (ran.status, len(server.requests)) == (1, 3)
    assert (cli("resume", "last").status, len(server.requests)) == (0, 5)


@pytest.mark.parametrize(
    ("ending", "status"), [(signal.SIGINT, "cancelled"), (signal.SIGTERM, "cancelled"), (signal.SIGKILL, "killed")]
)
def test_a_batch_that_is_cut_short(cli, write, server, spawn, wait_until, ending, status):
    server.script = ["A", HANG, lambda seen: seen.prompt.upper()]
    process = spawn("run", write("w.yaml", ONE), "--tasks", write("t.txt", "a\nb\nc"), "--concurrency", "1")
    wait_until(lambda: len(server.requests) == 2)
    assert cli("runs", "--json").json[0]["status"] == "running"
    process.send_signal(ending)
    out, err = process.communicate()
    assert json.loads(out)["output"] == "A"
    assert ("flowgraph resume" in err) == (ending != signal.SIGKILL)
    [listed] = cli("runs", "--json").json
    assert (listed["status"], listed["tasks"]) == (status, {"completed": 1, status: 1, "not started": 1})
    assert ([row["output"] for row in cli("resume", "last").rows], len(server.requests)) == (["A", "B", "C"], 4)


def test_approvals_in_a_batch_are_answered_one_by_one(cli, write):
    paused = cli("run", write("w.yaml", "flow: ok\nsteps: {ok: approval}"), "--tasks", write("t.txt", "a\nb\nc"))
    assert (paused.status, [row["status"] for row in paused.rows]) == (3, ["paused"] * 3)
    assert "several requests" in cli("resume", "last", "--approve", "ok").err
    ids = {request["input"]: request["id"] for request in cli("show", "last", "--json").json["pending"]}
    assert [row["output"] for row in cli("resume", "last", "--approve", ids["b"]).rows] == [None, "b", None]
    ended = cli("resume", "last", "--reject", ids["a"], "--approve-all")
    assert [row["status"] for row in ended.rows] == ["stopped", "completed", "completed"]


@pytest.mark.parametrize("edited", ["name,city,Notes\nAl,Rome,\nBo,Oslo,", "name,town\nAl,Rome\nBo,Oslo"])
def test_other_columns_do_not_run_a_finished_batch_again(cli, write, server, edited):
    cli("run", write("w.yaml", ONE), "--tasks", write("t.csv", "name,city\nAl,Rome\nBo,Oslo"))
    write("t.csv", edited)
    refused = cli("resume", "last")
    assert (refused.status, len(server.requests)) == (2, 2) and "the columns name, city" in refused.err


def test_columns_in_another_order_are_the_same_rows(cli, write, server):
    cli("run", write("w.yaml", ONE), "--tasks", write("t.csv", "name,city\nAl,Rome\nBo,Oslo"))
    write("t.csv", "city,name\nRome,Al\nOslo,Bo")
    assert (cli("resume", "last").status, len(server.requests)) == (0, 2)


@pytest.mark.parametrize("last", ["Total,7", 'grand total:,"1.234,5 €"'])
def test_what_may_be_a_row_of_totals_is_run_only_when_the_user_says_so(read, cli, last):
    refused = read("t.csv", content := f"name,amount\nAl,3\nBo,4\n{last}\n")
    assert (refused.status, refused.out) == (2, "") and "t.csv:4" in refused.err and "--run-totals" in refused.err
    for ran in (read("t.csv", content, "--run-totals"), cli("resume", "last")):
        assert [row["status"] for row in ran.rows] == ["completed"] * 3


def test_a_row_that_is_only_called_total_is_a_task(read):
    assert [row["status"] for row in read("t.csv", "name,sells\nTotal,3\nBo,4\nTotal,fuel\n").rows] == ["completed"] * 3


@pytest.mark.parametrize("results", ["out.csv", "out.jsonl"])
def test_a_refused_command_leaves_the_earlier_results(cli, write, server, results):
    cli("run", write("w.yaml", ONE), "--tasks", write("t.jsonl", '{oops\n"one"'), "-o", results)
    before = Path(results).read_bytes()
    assert b"completed" in before and b"invalid" in before
    assert (cli("resume", "last", "--max-cost", "1").status, Path(results).read_bytes()) == (2, before)


def test_a_rows_cost_includes_replayed_agents_that_tools_and_functions_called(cli, write):
    code = """
        from flowgraph import Agent
        from flowgraph.testing import ScriptedModel, call_tool

        model = ScriptedModel({"outer": [call_tool("inner", request="q"), "done"]}, cost=1.0)
        inner = Agent(name="inner", model=model)
        outer = Agent(name="outer", model=model, tools=[inner])
        ask = lambda text: inner.run(text)
    """
    write("team.py", code)
    write("w.yaml", "flow: outer -> ask\nsteps: {outer: 'team:outer', ask: 'team:ask'}")
    ran = [cli("run", "w.yaml", "--tasks", write("t.txt", "one")), cli("resume", "last")]
    assert [outcome.json["cost"] for outcome in ran] == [4.0, 4.0]
