import pytest
from playwright.sync_api import expect

from drawings import AWKWARD, quoted, ran
from flowgraph import Agent, Flow
from flowgraph.testing import ScriptedModel, call_tool, http_status
from helpers import agents

expect.set_options(timeout=30_000)


def look_up(city: str) -> str:
    """Find the weather."""
    return f"Rain in {city}"


@pytest.fixture(scope="module")
def model():
    script = {"scout": [http_status(503), call_tool("look_up", city="Oslo"), "Bring a coat"], "flaky": http_status(400)}
    return ScriptedModel(script, latency={"scout": 1, "slow": 9, "flaky": 1, "spare": 1, "editor": 1}, cost=0.01)


@pytest.fixture(scope="module")
def result(model):
    steps = [Agent(name="scout", system_prompt="Be brief.", tools=[look_up]), *agents("slow flaky spare")]
    steps.append(Agent(name="editor", prompt="Polish {scout} today"))
    flow = Flow("scout -> slow, try { flaky } else { spare } -> editor", steps)
    return ran(flow, "Plan a trip", model=model, optimize=False)


@pytest.fixture
def page(open_page, result, tmp_path):
    return open_page(result.view(tmp_path / "run.html"))


def box(page, name):
    return page.locator("#graph").get_by_role("button", name=name, exact=True)


def sections(page):
    return list(zip(*(page.locator(f"#detail {tag}").all_text_contents() for tag in ("h3", "pre")), strict=True))


def listed(page):
    return page.locator("#rows bdi:first-of-type").all_text_contents()


def view_box(page):
    return [float(number) for number in page.locator("#graph svg").get_attribute("viewBox").split()]


def test_it_opens_on_the_task_and_the_output(page):
    assert sections(page)[:2] == [("Task", "Plan a trip"), ("Output", "editor's answer")]
    expect(page.locator("header")).to_contain_text("completed")
    assert listed(page) == ["scout", "slow", "try", "flaky", "spare", "editor"]


def test_a_click_shows_the_prompt_retry_tool_call_reply_and_cost(page):
    box(page, "scout").click()
    shown = sections(page)
    assert "503" in shown.pop(2)[1]
    assert shown == [
        ("System prompt", "Be brief."),
        ("Prompt", "Plan a trip"),
        ("Tool call: look_up", '{"city": "Oslo"}'),
        ("Tool result: look_up", "Rain in Oslo"),
        ("Reply", "Bring a coat"),
    ]
    expect(page.locator("#detail dl")).to_contain_text("$0.0200")


def test_the_prompt_is_the_one_that_was_sent_and_a_failure_shows_its_error(page, model):
    page.get_by_role("option", name="flaky").click()
    assert dict(sections(page))["Prompt"] == model.prompts("flaky")[0]
    assert "400" in dict(sections(page))["Error"]
    page.locator("#detail").get_by_role("button", name="scout").click()
    expect(page.locator("#detail h2")).to_have_text("scout")


def test_the_timeline_is_to_scale_and_marks_the_critical_path(page):
    slow, spare = (page.get_by_role("option", name=name).locator(".bar").bounding_box() for name in ("slow", "spare"))
    assert slow["width"] == pytest.approx(9 * spare["width"], rel=0.02)
    assert spare["x"] == pytest.approx(slow["x"] + spare["width"], abs=1)
    page.get_by_role("button", name="Critical path").click()
    assert listed(page) == ["scout", "slow", "editor"]


@pytest.mark.parametrize(
    ("query", "found"),
    [("OSLO", ["scout"]), ("polish bring a coat today", ["editor"]), ("http 400", ["flaky"]), ("(.*", [])],
)
def test_search_reads_prompts_replies_tools_and_errors(page, query, found):
    page.get_by_label("Search").fill(query)
    assert listed(page) == found


def test_it_works_by_keyboard_alone(page):
    title = page.locator("#detail h2")
    for key, name in [("ArrowDown", "scout"), ("j", "slow"), ("End", "editor"), ("k", "spare"), ("Home", "scout")]:
        page.keyboard.press(key)
        expect(title).to_have_text(name)
    page.keyboard.press("f")
    assert listed(page) == ["flaky"]
    page.keyboard.press("Escape")
    page.keyboard.type("/oslo\n")
    expect(page.locator("#detail mark").first).to_have_text("Oslo")
    page.keyboard.press("Escape")
    expect(title).to_have_text("The run")
    for _ in range(20):
        page.keyboard.press("Shift+Tab")
        if page.evaluate("document.activeElement.ariaLabel") == "slow":
            break
    page.keyboard.press("Enter")
    expect(title).to_have_text("slow")


def test_the_graph_pans_and_zooms_and_a_drag_is_no_click(page):
    box(page, "scout").hover()
    fitted, place = view_box(page), box(page, "scout").bounding_box()
    page.mouse.down()
    page.mouse.move(place["x"] + place["width"] / 2 + 80, place["y"] + place["height"] / 2, steps=4)
    page.mouse.up()
    assert box(page, "scout").bounding_box()["x"] == pytest.approx(place["x"] + 80, abs=2)
    expect(page.locator("#detail h2")).to_have_text("The run")
    page.keyboard.press("+")
    assert view_box(page)[2] < fitted[2]
    page.keyboard.press("0")
    assert view_box(page) == fitted
    with page.expect_event("console"):
        page.evaluate("addEventListener('wheel', () => console.log('wheel'))")
        page.mouse.wheel(0, 300)
    assert view_box(page)[2] > fitted[2]


def test_it_follows_a_dark_system_and_can_be_switched(open_page, result, tmp_path):
    page = open_page(result.view(tmp_path / "run.html"), color_scheme="dark")
    backdrop = page.locator("#graph .graph > polygon")
    expect(backdrop).to_have_css("fill", "rgb(15, 19, 26)")
    page.get_by_label("light and dark").click()
    expect(backdrop).to_have_css("fill", "rgb(255, 255, 255)")


def test_10000_steps_keep_the_page_small_and_every_one_within_reach(open_page, tmp_path):
    async def check(item):
        return f"checked {item}" if item != 8765 else 1 / 0

    page = open_page(Flow("each(10000, on_error=skip) { check }", [check]).run().view(tmp_path / "run.html"))
    expect(page.get_by_role("status")).to_have_text("10,001 of 10,001 steps")
    page.keyboard.press("End")
    expect(page.get_by_role("option", name="check[9999]")).to_be_in_viewport()
    assert page.locator("*").count() < 1500
    page.get_by_label("Search").fill("checked 4321")
    assert listed(page) == ["check[4321]"]
    box(page, "✗ 1 failed").click()
    assert sections(page) == [("Error", "ZeroDivisionError: division by zero"), ("Item", "8765")]


def test_names_and_replies_stay_text(open_page, tmp_path):
    reply = "".join(AWKWARD) + "<!-- <script>"
    flow = Flow(", ".join(map(quoted, AWKWARD)), [Agent(name=name) for name in AWKWARD])
    page = open_page(flow.run(reply, model=ScriptedModel(reply), run_id=AWKWARD[0]).view(tmp_path / "run.html"))
    assert listed(page) == AWKWARD
    box(page, AWKWARD[0]).click()
    assert sections(page) == [("Prompt", reply), ("Reply", reply)]
    assert page.locator("img, b").count() == 0
    assert page.title().startswith(AWKWARD[0])


def test_values_that_json_cannot_hold_are_shown(open_page, tmp_path):
    itself = []
    itself.append(itself)
    values = [float("nan"), 2**70, {(1, 2): 3}, itself, "\ud800\x1b", {7}]
    flow = Flow("each(6) { give }", {"give": lambda number: values[number]})
    page = open_page(flow.run().view(tmp_path / "run.html"))
    page.keyboard.press("j")
    for text in ["NaN", str(2**70), "{(1, 2): 3}", "[[...]]", r"\ud800\x1b", "[\n  7\n]"]:
        page.keyboard.press("j")
        assert sections(page)[-1] == ("Output", text)


def test_a_huge_reply_opens_cut_and_can_be_shown_whole(open_page, tmp_path):
    reply = "a line of text\n" * 10_000
    page = open_page(Flow("a", agents("a")).run("task", model=ScriptedModel(reply)).view(tmp_path / "run.html"))
    box(page, "a").click()
    assert len(dict(sections(page))["Reply"]) < len(reply)
    page.get_by_role("button", name="Show all").click()
    assert dict(sections(page))["Reply"] == reply


def test_the_page_grows_with_the_outputs_and_not_with_the_prompts_that_repeat_them():
    model = ScriptedModel(lambda request: f"{len(request.prompt)} " + "x" * 10_000)
    page = Flow(" -> ".join(["a"] * 50), agents("a")).run("task", model=model).to_html()
    assert 50 * 10_000 < len(page) < 2 * 50 * 10_000


def test_without_graphviz_the_timeline_still_works(no_graphviz, open_page, result, tmp_path):
    page = open_page(result.view(tmp_path / "run.html"))
    expect(page.locator("#graph")).to_contain_text("flowgraph-agents[viz]")
    page.get_by_role("option", name="editor").click()
    assert sections(page)[0] == ("Prompt", "Polish Bring a coat today")
