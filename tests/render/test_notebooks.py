from pathlib import Path
from xml.etree import ElementTree

import nbformat
import pytest
from nbclient import NotebookClient

from drawings import AWKWARD
from flowgraph import Flow, Swarm
from flowgraph.testing import ScriptedModel
from helpers import agents

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
CELLS = {
    "setup": """
import asyncio
from flowgraph import Agent, Flow
from flowgraph.testing import ScriptedModel
%load_ext flowgraph
writer = Agent(name="writer")
analyst = Agent(name="Risk Analyst")
team = [Agent(name="listed")]
twins = [Agent(name="twin"), Agent(name="twin", system_prompt="Differ.")]
shout = lambda text: text.upper()
""",
    "magic": "%%flow mine\nwriter -> Risk Analyst, analyst -> each(2) { swarm(listed) -> shout }",
    "result": "mine.run('task', model=ScriptedModel())",
    "typo": "%%flow mine\nwriter ->\n  writre",
    "twins": "%%flow\ntwin",
    "live": """
from IPython import get_ipython
publisher, updated = get_ipython().display_pub, []
publish = publisher.publish
publisher.publish = lambda data, **rest: (updated.append(data["text/plain"]), publish(data, **rest))

async def hold():
    while not any("1 step done · 1 running" in text for text in updated):
        await asyncio.sleep(0.05)

Flow("writer -> hold", [writer, hold]).run("task", model=ScriptedModel(cost=0.5), progress=True, timeout=60);
""",
}


def execute(notebook, folder, **settings):
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": folder}}, **settings).execute()
    return [cell.get("outputs", []) for cell in notebook.cells]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_each_notebook_runs_with_no_key_and_draws(path, tmp_path):
    outputs = [output for cell in execute(nbformat.read(path, 4), tmp_path) for output in cell]
    assert any("image/svg+xml" in output.get("data", ()) for output in outputs)
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in CELLS.values()])
    return dict(zip(CELLS, execute(notebook, tmp_path_factory.mktemp("kernel"), allow_errors=True), strict=True))


def test_the_magic_finds_steps_by_variable_by_name_and_in_lists(outputs):
    texts = set(ElementTree.fromstring(outputs["magic"][0].data["image/svg+xml"]).itertext())
    assert {"writer", "Risk Analyst", "analyst", "listed", "shout"} <= texts
    assert "ANSWER" in outputs["result"][0].data["text/html"]


def test_the_magic_points_at_a_mistake_with_no_traceback(outputs):
    (typo,), (twins,) = outputs["typo"], outputs["twins"]
    assert "line 2, column 3" in typo.text
    assert "Did you mean 'writer'?" in typo.text
    assert "Two steps in the notebook are named 'twin'" in twins.text


def test_a_running_flow_updates_one_output_in_place(outputs):
    (only,) = outputs["live"]
    assert only.data["text/plain"].startswith("2 steps done · 1 call")
    assert "image/svg+xml" in only.data["text/html"]
    assert "$0.5000" in only.data["text/html"]


def test_a_pattern_displays_as_its_diagram():
    assert Swarm(agents("a b"))._repr_mimebundle_()["image/svg+xml"].startswith("<svg")


def test_without_graphviz_a_notebook_says_what_to_install(no_graphviz):
    flow = Flow("a", agents("a"))
    assert "flowgraph-agents[viz]" in flow._repr_mimebundle_()["text/plain"]
    assert "a&#x27;s answer" in flow.run("task", model=ScriptedModel())._repr_html_()


def test_a_result_shows_its_answer_and_failures_as_text(browser):
    def fail():
        raise ValueError(AWKWARD[0])

    answer = "\n".join(AWKWARD)
    result = Flow("try { fail } else { a }", [fail, *agents("a")]).run("task", model=ScriptedModel(answer))
    with browser.new_page() as page:
        page.set_content(result._repr_html_())
        status, *texts = page.locator("pre").all_text_contents()
        assert status.startswith("✓ completed")
        assert texts == [answer, f"✗ Step 'fail' failed: ValueError: {AWKWARD[0]}"]
        assert page.locator("img").evaluate("image => image.decode().then(() => image.naturalWidth)") > 0
