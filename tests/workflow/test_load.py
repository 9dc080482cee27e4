import importlib
import pickle
import sys

import pytest

from flowgraph import Flow, FlowError, RunError
from flowgraph.testing import ScriptedModel


def test_the_files_run_options_hold_unless_the_call_gives_others(write, stored):
    flow = Flow.load(write("pair.yaml", "flow: a -> b\nagents: {a: , b: }\nrun: {max_calls: 1}"))
    model = ScriptedModel({"a": "first", "b": "second"})
    with pytest.raises(RunError, match="max_calls"):
        flow.run("x", model=model, **stored)
    assert [result.stop_reason for result in flow.map(["x"], model=model)] == ["max_calls"]
    assert flow.run("x", model=model, max_calls=None).output == "second"
    assert (flow.name, flow.resume(**stored, model=model).output) == ("pair", "second")


def test_mistakes_have_their_file_and_line(write):
    write("inner.yaml", "flow: a\nagents:\n  a:\n    prompt: It's {tsk}")
    with pytest.raises(FlowError) as raised:
        Flow.load(write("outer.yaml", "flow: inner -> missing\nsteps: {inner: inner.yaml}"))
    for error in (raised.value, pickle.loads(pickle.dumps(raised.value))):
        assert [(e.file, e.line, e.column) for e in error.errors] == [("outer.yaml", 1, 16), ("inner.yaml", 4, 19)]
        assert "inner.yaml:4:19: " in str(error)


def test_a_reference_is_placed_whatever_the_agent_is_called(write):
    text = "flow: |\n  \"x' uses 'y\"\nagents:\n  \"x' uses 'y\":\n    context: [task, nothing]"
    with pytest.raises(FlowError) as raised:
        Flow.load(write("w.yaml", text))
    assert (raised.value.line, raised.value.column) == (5, 21)


def test_a_file_that_cannot_be_read(write):
    with pytest.raises(FileNotFoundError):
        Flow.load("gone.yaml")
    with pytest.raises(FlowError, match=r"w\.yaml:2: This is not UTF-8"):
        Flow.load(write("w.yaml", b"flow: pass\nname: \xff"))


def test_warnings_are_listed_and_not_printed(write, capsys):
    write("inner.yaml", "flow: pass\nrun: {max_cost: 1}")
    [warning] = Flow.load(write("outer.yaml", "flow: inner\nsteps: {inner: inner.yaml}")).warnings
    assert (warning.file, warning.line, capsys.readouterr()) == ("inner.yaml", 2, ("", ""))
    assert "options" in warning.message


def test_the_programs_own_imports_keep_their_meaning(write, tmp_path):
    for folder in "ab":
        write(f"{folder}/late_{folder}.py", f"NAME = {folder!r}")
        write(f"{folder}/desk.py", f"def name():\n    import late_{folder}\n    return late_{folder}.NAME")
        write(f"{folder}/w.yaml", "flow: name\nsteps: {name: 'desk:name'}")
    before = list(sys.path)
    first = Flow.load("a/w.yaml")
    desk = importlib.import_module("desk")
    second = Flow.load(tmp_path / "b/w.yaml")
    assert [flow.run().output for flow in (first, second, Flow.load("a/w.yaml"))] == ["a", "b", "a"]
    assert importlib.import_module("desk") is desk
    assert sys.path == [*before, str(tmp_path / "a"), str(tmp_path / "b")]


@pytest.mark.parametrize("text", ["flow: f\nsteps: {f: USE}", "flow: a\nagents: {a: {tools: [USE]}}"])
def test_driver_reaches_a_step_and_a_tool(write, text):
    write("desk.py", "def look(text: str) -> str:\n    return text")
    Flow.load(write("w.yaml", text.replace("USE", "{use: 'desk:look', driver: true, pure: true}")))
    with pytest.raises(FlowError, match="stays in the driver cannot ask Ray"):
        Flow.load(write("w.yaml", text.replace("USE", "{use: 'desk:look', driver: true, gpus: 1}")))


@pytest.mark.parametrize("pure", [True, False])
def test_a_pure_tool_lets_a_later_step_start_early(write, pure):
    write("desk.py", "def look(text: str) -> str:\n    return text")
    text = f"flow: a -> b\nagents:\n  a: {{tools: [{{use: 'desk:look', pure: {pure}}}]}}\n  b: {{prompt: '{{task}}'}}"
    model = ScriptedModel(latency={"a": 0.2})
    events = Flow.load(write("w.yaml", text)).stream("x", model=model)
    assert [event.step for event in events if event.type == "step_end"] == (["b", "a"] if pure else ["a", "b"])
