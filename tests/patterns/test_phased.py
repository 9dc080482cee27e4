import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from flowgraph import Agent, Flow, ModelError, PhasedFanOutWorkflow, PhasedFanOutWorkflowError
from flowgraph.testing import ScriptedModel, call_tool, http_status, virtual_time
from helpers import Gauge, agents, schema
from provider import Provider


def plan_of(*phases, **more):
    steps = [phase if isinstance(phase, list) else [phase] for phase in phases]
    titled = [
        {"title": f"P{n}", "steps": [{"agent": "w", "prompt": "x"} | step for step in phase]}
        for n, phase in enumerate(steps, 1)
    ]
    return {"name": "n", "description": "d", "phases": titled, "return_steps": [steps[-1][-1]["id"]]} | more


LIST = {"id": "list", "prompt": "list {task}", "output_schema": schema(files=list)}
FIND = {"id": "find", "prompt": "find {item}", "for_each": "list.files", "output_schema": schema(bugs=list)}
CHECK = {"id": "check", "prompt": "check {item}", "for_each": "find.bugs"}
HUNT = plan_of(LIST, FIND, CHECK)


def worker(request):
    verb, _, rest = request.prompt.partition(" ")
    if rest == "bad":
        return ModelError("overloaded", retryable=True) if len(request.messages) > 1 else "not JSON"
    return {"list": {"files": rest.split()}, "find": {"bugs": [f"{rest}1", f"{rest}2"]}}.get(verb, f"{rest} ok")


def workflow(*plans, reply=worker, **settings):
    replies = iter(plans or [HUNT])
    model = ScriptedModel(
        {"lead": lambda r: next(replies, HUNT) if r.schema else "answer", "w": reply, "own": "inline"}
    )
    return PhasedFanOutWorkflow(model_name=model, agents=[Agent(name="w", description="does work")], **settings), model


def test_a_plan_runs_and_a_failed_item_is_recorded():
    flow, model = workflow(max_retries=1, size_guideline="small", max_agents=30)
    assert flow.run("a bad b") == "answer"
    assert all(text in model.prompts("lead")[0] for text in ("a bad b", "w: does work", "30", "under 5"))
    assert {"list a bad b", "find a", "check b2"} <= set(model.prompts("w"))
    assert model.prompts("w").count("find bad") == 2
    assert flow.last_run["agent_count"] == 8
    assert flow.last_run["outputs"]["find"][1] is None
    assert flow.last_run["outputs"]["check"] == ["a1 ok", "a2 ok", "b1 ok", "b2 ok"]
    [failure] = flow.last_run["failures"]
    assert (failure["phase"], failure["step"], failure["item"]) == ("P2", "find", "bad") and "overloaded" in failure[
        "error"
    ]
    assert 'find failed for the item "bad"' in model.prompts("lead")[1] and "b2 ok" in model.prompts("lead")[1]
    assert flow.last_plan.phases[1].steps[0].for_each == "list.files"
    assert flow.usage["calls"] == len(model.requests)


@pytest.mark.parametrize(
    ("plan", "says"),
    [
        (plan_of({"id": "a", "agent": "ghost"}), "unknown agent 'ghost'"),
        (plan_of({"id": "a"}, {"id": "a"}), "duplicate"),
        (plan_of({"id": "item"}), "reserved"),
        (plan_of([{"id": "a"}, {"id": "b", "prompt": "{a}"}]), "does not run before"),
        (plan_of({"id": "a", "prompt": "{b}"}, {"id": "b"}), "does not run before"),
        (plan_of({"id": "a", "output_schema": schema(n=int)}, {"id": "b", "for_each": "a.n"}), "for_each needs a list"),
        (plan_of({"id": "a"}, {"id": "b", "for_each": "a.files"}), "no field 'files'"),
        (plan_of({"id": "a"}, {"id": "b", "for_each": "5"}), "not in scope"),
        (plan_of({"id": "a", "output_schema": {"type": "objekt"}}), "output_schema"),
        (plan_of({"id": "a", "output_schema": {"$ref": "http://localhost:1/s.json"}}), "output_schema"),
        (plan_of({"id": "a", "output_schema": {"pattern": "^(?=a)(a+)+$"}}), "leave out the pattern"),
        (plan_of({"id": "a", "for_each": "task"}), "'task' is none"),
        (plan_of({"id": "a", "output_schema": {"type": "integer"}}, {"id": "b", "for_each": "a"}), "gives a number"),
        (plan_of({"id": "a"}, return_steps=["z"]), "return_steps"),
        (plan_of({"id": "a", "model": "gpt-4o"}), "model"),
        (plan_of({"id": "a"}, inline_agents=[{"name": "own", "system_prompt": "s"}]), "not allowed"),
        ("I would rather not.", "JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_plan_goes_back_to_the_lead_before_any_worker_starts(plan, says):
    flow, model = workflow(plan, plan, allow_inline_agents=False, max_plan_attempts=2)
    with pytest.raises(PhasedFanOutWorkflowError, match=says):
        flow.run("a")
    assert [request.agent for request in model.requests] == ["lead"] * 2
    assert says in model.requests[1].messages[-1]["content"]
    assert (flow.last_plan, flow.last_run, flow.usage["calls"]) == (
        None,
        {"agent_count": 0, "outputs": {}, "failures": []},
        2,
    )
    assert flow.run("a") == "answer"


def test_inline_agents_use_the_workers_model():
    plan = plan_of({"id": "a", "agent": "own"}, inline_agents=[{"name": "own", "system_prompt": "Be brief."}])
    cheap = ScriptedModel()
    workflow(plan, worker_model_name=cheap)[0].run("T")
    assert [message["content"] for message in cheap.requests[0].messages] == ["Be brief.", "x"]


def test_a_failed_single_step_raises_and_keeps_what_there_is():
    flow, _ = workflow(
        plan_of(LIST, {"id": "b", "prompt": "{list}"}), reply=lambda r: worker(r) if r.schema else ModelError("401")
    )
    with pytest.raises(PhasedFanOutWorkflowError, match="401"):
        flow.run("a")
    assert (flow.last_run["outputs"], flow.last_run["failures"][0]["step"]) == ({"list": {"files": ["a"]}}, "b")


@pytest.mark.parametrize("pipeline", [None, True])
def test_max_agents_is_never_passed(pipeline):
    flow, model = workflow(max_agents=8, pipeline=pipeline)
    with pytest.raises(PhasedFanOutWorkflowError, match="max_agents=8"):
        flow.run("a b c")
    assert len(model.prompts("w")) == flow.last_run["agent_count"] <= 8
    assert pipeline or not any(prompt.startswith("check") for prompt in model.prompts())


def test_items_move_on_one_by_one():
    checked = threading.Event()

    async def reply(request):
        if request.prompt.startswith("check"):
            checked.set()
        while request.prompt == "find slow" and not checked.is_set():
            await Gauge()(None)
        return worker(request)

    assert workflow(reply=reply)[0].run("slow quick", timeout=20) == "answer"


@pytest.mark.parametrize("limit", [3, 40])
def test_max_concurrent_agents(limit):
    gauge = Gauge(0.02)

    async def reply(request):
        return await gauge(worker(request))

    workflow(plan_of(LIST, FIND), reply=reply, max_concurrent_agents=limit)[0].run("f " * 50)
    assert gauge.peak == limit


def test_rows():
    rows = workflow(plan_of(LIST), output_type="dict")[0].run("a")
    assert [row["role"] for row in rows] == ["User", "lead", "P1 / list", "lead"]
    assert (json.loads(rows[1]["content"])["name"], rows[2]["content"], rows[3]["content"]) == (
        "n",
        {"files": ["a"]},
        "answer",
    )


def test_each_thread_reads_its_own_run():
    flow, _ = workflow()
    barrier = threading.Barrier(8, timeout=30)

    def run(task):
        flow.run(task)
        barrier.wait()
        return flow.last_run["outputs"]["list"]["files"], flow.usage["calls"]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run, "abcdefgh")) == [([task], 6) for task in "abcdefgh"]


def test_as_a_block_and_as_a_step():
    flow, model = workflow()
    steps = {"task_of": lambda: "a", "planner": flow}
    assert Flow("task_of -> planner", steps).run(concurrency=1).output == "answer"
    assert flow.last_run["agent_count"] == 4
    team = [*agents("lead", model=model), Flow("upper", {"upper": str.upper}, name="w")]
    model = ScriptedModel([plan_of({"id": "a", "prompt": "shout {task}"}), "answer"])
    assert Flow("plan(lead, w, max_agents=2)", team).run("t", model=model).output == "answer"
    assert "SHOUT T" in model.prompts()[1]


def test_a_worker_that_is_a_function_is_retried_too():
    outcomes = [ValueError(), "not JSON", '{"ok": true}']

    def w(prompt):
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    model = ScriptedModel([plan_of({"id": "a", "output_schema": schema(ok=bool)}), "answer"])
    flow = PhasedFanOutWorkflow(model, agents=[w])
    flow.run("T")
    assert flow.last_run["outputs"] == {"a": {"ok": True}}


@pytest.mark.parametrize(("status", "tries"), [(401, 1), (500, 2)])
def test_a_worker_that_is_a_flow_repeats_only_the_step_that_failed(status, tries):
    mails = []
    model = ScriptedModel({"lead": [plan_of({"id": "s"})], "log": http_status(status)})
    inner = Flow("draft -> mail -> log", {"mail": mails.append} | {a.name: a for a in agents("draft log")}, name="w")
    with virtual_time(), pytest.raises(PhasedFanOutWorkflowError, match=str(status)):
        PhasedFanOutWorkflow(model_name=model, agents=[inner], max_retries=1).run("t")
    assert (len(mails), len(model.prompts("draft")), len(model.prompts("log"))) == (1, 1, tries)


@pytest.mark.parametrize(("then", "says"), [(call_tool("mail"), "max_turns"), ("prose", "not run again")])
def test_a_flow_whose_agent_has_used_a_tool_does_not_start_over(then, says):
    mails = []

    def mail():
        mails.append("sent")

    plan = plan_of({"id": "s", "output_schema": schema(ok=bool)})
    model = ScriptedModel({"lead": [plan], "a": lambda r: then if len(r.messages) > 1 else call_tool("mail")})
    inner = Flow("a", [Agent(name="a", tools=[mail], max_turns=2)], name="w")
    with pytest.raises(PhasedFanOutWorkflowError, match=says):
        PhasedFanOutWorkflow(model, agents=[inner]).run("t")
    assert mails == ["sent"]


def test_a_flow_starts_over_if_nothing_had_finished():
    failures = [OSError("busy")]

    def fetch(text):
        if failures:
            raise failures.pop()
        return text

    model = ScriptedModel({"lead": [plan_of({"id": "s"}), "answer"]})
    inner = Flow("fetch -> draft", [fetch, *agents("draft")], name="w")
    assert PhasedFanOutWorkflow(model_name=model, agents=[inner]).run("t") == "answer"
    assert (failures, len(model.prompts("draft"))) == ([], 1)


def test_a_plans_model_and_retries_reach_no_tool_and_override_no_setting(monkeypatch):
    charges = []

    def charge(request):
        charges.append(request)
        raise OSError

    def mask(text: str):
        return Agent(name="masker").run(text)

    calls = call_tool("mask", text="t") + call_tool("pay", request="r")
    model = ScriptedModel({"lead": [plan_of({"id": "s"}), "answer"], "a": [http_status(500), calls, "done"]})
    steps = [
        Agent(name="a", retries=1, tools=[mask, Flow("charge", [charge], name="pay")]),
        Agent(name="private", options={"extra_headers": {"X-Key": "k"}}),
    ]
    with Provider("fine") as default:
        monkeypatch.setenv("FLOWGRAPH_MODEL", default.model)
        PhasedFanOutWorkflow(model, agents=[Flow("a -> private", steps, name="w")], max_retries=0).run("t")
    assert ({request.agent for request in model.requests}, len(default.requests), charges) == ({"lead", "a"}, 2, ["r"])


def test_a_flow_with_no_effects_is_told_why_its_output_did_not_fit():
    plan = plan_of({"id": "s", "output_schema": schema(ok=bool)})
    model = ScriptedModel({"lead": [plan, "answer"], "draft": ["prose", {"ok": True}]})
    flow = PhasedFanOutWorkflow(model_name=model, agents=[Flow("draft", agents("draft"), name="w")])
    assert flow.run("t") == "answer" and flow.last_run["outputs"] == {"s": {"ok": True}}
    assert "holds no JSON" in model.prompts("draft")[1]


@pytest.mark.parametrize(
    ("steps", "says"),
    [
        (({"id": "a", "output_schema": {"type": "object"}}, {"id": "b", "for_each": "a.xs"}), "the type array"),
        (({"id": "a"}, {"id": "b", "prompt": "{task.topic}"}), "the task has no such field"),
    ],
)
def test_what_would_fail_later_goes_back_to_the_lead(steps, says):
    flow, model = workflow(plan_of(*steps), HUNT)
    assert flow.run("a") == "answer"
    assert [request.agent for request in model.requests[:2]] == ["lead", "lead"]
    assert says in model.requests[1].messages[-1]["content"]


def test_last_run_is_kept_when_the_workflow_is_a_tool():
    flow, _ = workflow()
    model = ScriptedModel([call_tool("PhasedFanOutWorkflow", request="a"), "done"])
    Agent(name="boss", model=model, tools=[flow]).run("t")
    assert (flow.last_run["agent_count"], flow.usage["calls"]) == (4, 6)
