import pytest

OVER_ROWS = """
flow: each(task, on_error=skip) { a }
agents:
  a: {prompt: "{item.%s}"}
"""


@pytest.mark.parametrize(
    ("column", "arguments", "says"),
    [
        ("txt", ["--task-file", "rows.csv"], "txt"),
        ("text", ["--tasks", "rows.csv"], "Use --task-file"),
        ("text", ["rows.csv"], "TASK is the name of a file"),
    ],
)
def test_a_file_given_in_the_wrong_way_costs_no_call(write, cli, server, column, arguments, says):
    write("rows.csv", "id,text\n1,hello\n")
    refused = cli("run", write("flow.yaml", OVER_ROWS % column), *arguments, "--model", server.model)
    assert (refused.status, server.requests) == (2, [])
    assert says in refused.err
