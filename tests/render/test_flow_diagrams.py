import copy
import pickle
import re
import subprocess
import sys
from xml.etree import ElementTree

import networkx as nx
import pytest

from drawings import AWKWARD, SVG, arrows, boxes, nodes, quoted, shown
from flowgraph import Agent, AgentRearrange, Approval, Flow, PhasedFanOutWorkflow, Swarm
from flowgraph.blocks.plan_data import Plan
from flowgraph.render import DrawError
from flowgraph.testing import ScriptedModel
from helpers import agents, schema

DIAMOND = Flow("a -> b, c -> d", agents("a b c d"))


def test_arrows_are_the_written_edges():
    assert set(arrows(DIAMOND)) == {("a", "b"), ("a", "c"), ("b", "d"), ("c", "d")}


@pytest.mark.parametrize(
    ("name", "start"),
    [("x.svg", b"<svg"), ("x.PNG", b"\x89PNG"), ("x.pdf", b"%PDF"), ("x.dot", b"digraph"), ("x.mmd", b"flowchart")],
)
def test_the_ending_picks_the_format(tmp_path, name, start):
    assert DIAMOND.draw(tmp_path / name).read_bytes().startswith(start)


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("x.docx", {}, ValueError, "End it in .svg"),
        ("x.svg", {"theme": "blue"}, ValueError, "auto, light, dark"),
        ("x.png", {"direction": "up"}, ValueError, "auto, right, down"),
        ("x.svg", {"wait": True}, TypeError, "'wait' is not a drawing option"),
    ],
)
def test_a_bad_request_leaves_the_file_alone(tmp_path, name, options, error, message):
    (tmp_path / name).write_text("kept")
    with pytest.raises(error, match=message):
        DIAMOND.draw(tmp_path / name, **options)
    assert (tmp_path / name).read_text() == "kept"


def test_without_graphviz_it_says_what_to_install_and_still_writes_text(no_graphviz, tmp_path):
    with pytest.raises(DrawError, match=r"flowgraph-agents\[viz\]"):
        DIAMOND.draw(tmp_path / "x.svg")
    assert not (tmp_path / "x.svg").exists()
    assert "n1 --> n2" in DIAMOND.to_mermaid()
    assert "n1 -> n2" in DIAMOND.to_dot()


def test_a_system_dot_is_preferred_and_its_complaint_is_passed_on(tmp_path, monkeypatch):
    (tmp_path / "dot").write_text('#!/bin/sh\necho "no plugin for $1" >&2\nexit 1\n')
    (tmp_path / "dot").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(DrawError, match="no plugin for -Tpdf"):
        DIAMOND.draw(tmp_path / "x.pdf")


def test_kinds_differ_in_shape_and_not_only_in_colour():
    flow = Flow("a -> ok -> save -> pass", {"a": Agent(name="a"), "ok": Approval("ok"), "save": lambda text: text})
    assert len({(look["shape"], look["style"]) for look in nodes(flow).values()}) == 4


def test_a_route_labels_its_arms_and_a_try_its_fallback():
    flow = Flow("a -> route(a) { bug, crash => b; else => try { c } else { d } }", agents("a b c d"))
    labels = {ends: look["label"] for ends, look in arrows(flow).items()}
    assert labels == {("a", "?"): "", ("?", "b"): "bug, crash", ("?", "c"): "else", ("c", "d"): "if it fails"}
    assert set(boxes(flow, "cluster")) == {"route a", "try"}


def test_a_loop_shows_its_way_back_and_its_condition():
    flow = Flow("loop(until=b.ok, max=3) { a -> b }", [Agent(name="a"), Agent(name="b", output=schema(ok=bool))])
    assert arrows(flow)["?", "a"]["label"] == "until b.ok, max 3"


def test_a_swarm_shows_its_members_and_who_starts():
    drawn = boxes(Swarm(agents("a b c"), entry_point="b"))
    assert [name for name in "abc" if "starts" in drawn[name]] == ["b"]


def test_patterns_and_nested_flows_show_their_steps():
    inner = AgentRearrange(agents("x y"), "x -> y", name="inner")
    assert set(arrows(Flow("a -> inner", [Agent(name="a"), inner]))) == {("a", "x"), ("x", "y")}
    assert set(boxes(PhasedFanOutWorkflow("some-model", agents=agents("w")))) == {"lead", "w", "new agents"}


def test_a_leads_plan_is_drawn_by_phase_and_is_still_plain_data():
    listing = {"id": "list", "agent": "w", "prompt": "List", "output_schema": schema(xs=list)}
    reading = {"id": "read", "agent": "w", "prompt": "Read {item}", "for_each": "list.xs"}
    written = {"phases": [{"title": "Find", "steps": [listing]}, {"title": "Study", "steps": [reading]}]}
    model = ScriptedModel({"lead": [written, "done"], "w": [{"xs": [1]}, "read"]})
    workflow = PhasedFanOutWorkflow(model, agents=agents("w"))
    workflow.run("task")
    plan = workflow.last_plan
    assert list(boxes(plan, "cluster")) == ["1. Find", "2. Study"]
    assert boxes(plan)["read"] == ["by w", "for each of list.xs", "“Read {item}”"]
    assert set(arrows(plan, waits=True)) == {("list", "read")}
    assert Plan(**written) == plan == copy.deepcopy(plan) == pickle.loads(pickle.dumps(plan))


def test_waits_show_what_the_optimizer_dropped_and_what_takes_its_place():
    flow = Flow("a -> b -> c -> d", [*agents("a b d"), Agent(name="c", context=["a"])])
    styles = {"".join(ends): look.get("style", "") for ends, look in arrows(flow, waits=True).items()}
    assert styles == {"ab": "", "bc": "dotted", "ac": "dashed", "cd": "", "bd": "dashed"}
    assert set(arrows(flow)) == {("a", "b"), ("b", "c"), ("c", "d")}


def test_waits_show_a_pipeline_but_not_where_failure_is_caught():
    text = "each(task) { a } -> each(a) { b }"
    assert arrows(Flow(text, agents("a b")), waits=True)["a", "b"]["label"] == "item by item"
    assert arrows(Flow(f"try {{ {text} }} else {{ pass }}", agents("a b")), waits=True)["a", "b"]["label"] == ""


def test_wide_and_long_flows_fold_unless_asked_not_to():
    wide = Flow("a -> " + ", ".join(["b"] * 40) + " -> c", agents("a b c"))
    assert boxes(wide)["b"] == ["40 steps"]
    assert len(shown(wide, fold=False)) == 42
    long = shown(Flow(" -> ".join(["a"] * 3000), agents("a")))
    assert len(long) == 10
    assert ["a", "2,991 steps"] in long


def test_a_dense_graph_folds_without_losing_count():
    graph = nx.DiGraph((f"s{a}", f"s{b}") for a, b in nx.gnp_random_graph(120, 0.3, seed=1).edges)
    drawn = shown(Flow.from_graph(graph, agents(" ".join(graph))))
    assert len(drawn) < 20
    assert sum(1 if note == "agent" else int(note.split()[0]) for _, note in drawn) == 120


def test_flows_that_hold_each_other_twice_over_are_drawn_closed_past_a_point():
    flow = Flow("a", agents("a"))
    for _ in range(12):
        flow = Flow("inner -> inner", {"inner": flow})
    assert 100 < len(re.findall(r"\bid=n\d+", flow.to_dot())) < 200


def awkward_flow():
    arms = "; ".join(f"{quoted(name)} => {quoted(name)}" for name in AWKWARD)
    return Flow(f"route(task) {{ {arms} }}", [Agent(name=name) for name in AWKWARD])


def test_names_stay_text_in_svg():
    flow = awkward_flow()
    assert list(boxes(flow)) == ["?", *AWKWARD]
    assert sorted(" ".join(lines) for lines in shown(flow, "edge")) == sorted(AWKWARD)
    tags = {element.tag.removeprefix(SVG) for element in ElementTree.fromstring(flow.to_svg()).iter()}
    assert tags <= {"svg", "style", "g", "title", "text", "path", "polygon"}


def test_names_stay_text_in_mermaid():
    labels = re.findall(r'\(\["<b>(.*)</b><br/>agent"\]\)', awkward_flow().to_mermaid())
    assert not re.search(r'[<>"&*`$\\\[\]{}|#]', re.sub(r"#\d+;", "", "".join(labels)))
    decoded = [re.sub(r"#(\d+);", lambda code: chr(int(code[1])), label).replace("\u2060", "") for label in labels]
    assert decoded == AWKWARD


def test_no_key_or_address_is_drawn():
    steps = [Agent(name="a", model="gpt-5.4", api_key="sk-hidden"), Agent(name="b", model="http://me:hidden@host/v1#m")]
    flow = Flow("a -> b", steps)
    assert boxes(flow) == {"a": ["agent · gpt-5.4"], "b": ["agent"]}
    assert "hidden" not in flow.to_dot() + flow.to_mermaid()
    assert "hidden" not in Flow('plan(a, worker_model_name="http://me:hidden@host/v1#m")', steps).to_dot()


def test_importing_flowgraph_loads_no_drawing_library():
    code = "import flowgraph, sys; print(*{'graphviz', 'pygraphviz', 'rich', 'IPython', 'pandas'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"


def test_a_last_routes_arms_are_drawn_from_the_top_as_written():
    svg = Flow("s -> route(s) { x => a; y => b; else => c }", agents("s a b c")).to_svg(direction="right")
    heights = {name: float(y) for y, name in re.findall(r'<text[^>]* y="([-\d.]+)"[^>]*>([abc])</text>', svg)}
    assert sorted(heights, key=heights.get) == ["a", "b", "c"]


def test_a_model_at_an_address_is_named_without_the_address():
    dot = Flow("a", agents("a", model="qwen3@http://me:secret@host/v1")).to_dot()
    assert "qwen3" in dot and "secret" not in dot and "host" not in dot
