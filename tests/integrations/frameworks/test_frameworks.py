"""Real agents of four frameworks, each talking to a provider on loopback. scripts/test-frameworks runs these."""

import asyncio
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import langchain_core.tools
import pydantic_ai
import pytest
import strands
import swarms
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState, StateGraph
from pydantic import BaseModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from strands.models.openai import OpenAIModel
from strands.session import FileSessionManager

from flowgraph import Agent, Flow, LimitError, PerCall, RunError, SetupError
from flowgraph.testing import ScriptedModel, call_tool, handoff
from provider import HANG, Answer, Fail, Provider, Raw


def swarms_agent(server, prompt="Be brief.", **more):
    endpoint = {"llm_base_url": server.url, "llm_api_key": "none", "print_on": False, "retry_attempts": 1}
    prompted = {"system_prompt": prompt} if prompt else {}
    return swarms.Agent(agent_name="other", model_name="openai/stand-in", **prompted, **endpoint, **more)


def strands_agent(server, prompt="Be brief.", **more):
    model = OpenAIModel(client_args={"base_url": server.url, "api_key": "none"}, model_id="stand-in")
    return strands.Agent(name="other", model=model, system_prompt=prompt, callback_handler=None, **more)


def chat(server):
    return ChatOpenAI(model="stand-in", base_url=server.url, api_key="none")


def langchain_chain(server, prompt="Be brief."):
    template = ChatPromptTemplate([("system", prompt), ("user", "{text}")])
    return (template | chat(server) | StrOutputParser()).with_config(run_name="other")


def langgraph_graph(server, prompt="Be brief."):
    def answer(state):
        return {"messages": [chat(server).invoke([("system", prompt), *state["messages"]])]}

    graph = StateGraph(MessagesState).add_node(answer).set_entry_point("answer")
    return graph.compile(checkpointer=InMemorySaver(), name="other")


def pydantic_agent(server, prompt="Be brief.", **more):
    model = OpenAIChatModel("stand-in", provider=OpenAIProvider(base_url=server.url, api_key="none"))
    return pydantic_ai.Agent(model, name="other", instructions=prompt, **more)


def strands_per_call(server, prompt="Be brief."):
    return PerCall(lambda: strands_agent(server, prompt))


EVERY = [swarms_agent, strands_agent, strands_per_call, langchain_chain, langgraph_graph, pydantic_agent]


@pytest.fixture(params=EVERY)
def make(request):
    return request.param


def marks(seen):
    """Every word such as `mark3` that a request holds, wherever the framework put it."""
    return sorted(set(re.findall(r"mark\d+", json.dumps(seen.body))))


@pytest.fixture
def server():
    with Provider(lambda seen: "saw " + " ".join(marks(seen))) as server:
        yield server


def test_a_step_sees_what_an_agent_would_and_is_counted(make, server):
    ours = Agent(name="ours", model=ScriptedModel())
    steps = [Agent(name="first", model=ScriptedModel("mark2")), make(server), ours]
    events = list(Flow("first -> other, ours", steps).stream("mark1"))
    result = events[-1].result
    assert result.outputs["other"] == "saw mark1 mark2"
    assert type(result.outputs["other"]) is str
    assert ours.model.prompts()[0] in server.requests[0].prompt
    assert "".join(e.text for e in events if (e.type, e.step) == ("token", "other")) == "saw mark1 mark2"
    assert (result.usage.calls, result.usage.cost) == (3, None)


def test_tokens_are_counted(make, server):
    usage = Flow("each(2) { other }", [make(server)]).run("hi").usage
    assert (usage.calls, usage.input_tokens, usage.output_tokens) == (2, 20, 10)


def test_no_conversation_passes_between_items_runs_or_flows(make, server):
    other = make(server)
    results = Flow("each(task) { other }", [other]).map([[f"mark{n}", f"mark{n + 1}"] for n in (0, 2, 4)])
    assert [text for result in results for text in result.output] == [f"saw mark{n}" for n in range(6)]
    assert Flow("other", [other]).run("mark9").output == "saw mark9"


@pytest.mark.parametrize("make", [make for make in EVERY if make is not strands_agent])
def test_items_run_at_once(make):
    together = threading.Barrier(3, timeout=30)
    with Provider(lambda seen: (together.wait(), " ".join(marks(seen)))[1]) as server:
        items = ["mark1", "mark2", "mark3"]
        assert Flow("each(task) { other }", [make(server)]).run(items).output == items


@pytest.mark.parametrize("make", [swarms_agent, strands_agent])
def test_the_users_agent_is_left_as_it_was(make, server):
    other = make(server)
    Flow("other", [other]).run("mark1")
    other("mark2")
    assert marks(server.requests[-1]) == ["mark2"]


def test_as_a_tool(make, server):
    model = ScriptedModel([call_tool("other", request="mark1") + call_tool("other", request="mark2"), "done"])
    result = Flow("boss", [Agent(name="boss", model=model, tools=[make(server)])]).run("mark0", concurrency=1)
    assert [message["content"] for message in model.requests[1].messages[-2:]] == ["saw mark1", "saw mark2"]
    assert result.usage.calls == 4


def test_as_a_swarm_member(make, server):
    first = Agent(name="first", model=ScriptedModel(handoff("other", "mark2")))
    history = [{"role": "user", "content": "mark0"}]
    result = Flow("swarm(first, other)", [first, make(server)]).run("mark1", history=history)
    assert result.output == "saw mark0 mark1 mark2"
    assert server.requests[0].prompt.count("mark0") == 1


def test_as_a_plan_worker(make, server):
    plan = {"phases": [{"title": "one", "steps": [{"id": "look", "agent": "other", "prompt": "mark7"}]}]}
    lead = Agent(name="lead", model=ScriptedModel([plan, "summed up"]))
    assert Flow("plan(lead, other)", [lead, make(server)]).run("go").output == "summed up"
    assert "saw mark7" in lead.model.prompts()[-1]


def test_stored_until_its_input_or_prompt_changes(make, server):
    def run(before, *prompt):
        first = Agent(name="first", system_prompt=before, model=ScriptedModel(before))
        return Flow("first -> other", [first, make(server, *prompt)]).run("go", store=True, run_id="r").output

    assert run("mark1") == run("mark1") == "saw mark1"
    assert len(server.requests) == 1
    assert run("mark2") == "saw mark2"
    if make is not langgraph_graph:  # its prompt is inside a function
        assert run("mark2", "mark3") == "saw mark2 mark3"


def test_limits(make, server):
    flow = Flow("each(5) { other }", [make(server)])
    with pytest.raises(RunError, match="max_calls=2") as stopped:
        flow.run("go", max_calls=2, concurrency=1)
    assert len(server.requests) == stopped.value.result.usage.calls == 2
    with pytest.raises(SetupError, match="max_cost cannot be kept"):
        flow.run("go", max_cost=5)


@pytest.mark.parametrize(
    "make",
    [
        lambda server: swarms_agent(server, max_loops=3),
        lambda server: chat(server) | StrOutputParser() | chat(server),
        lambda server: strands_agent(server, tools=[strands.tool(name="again")(lambda: "more")]),
        lambda server: pydantic_agent(server, tools=[pydantic_ai.Tool(lambda: "more", name="again")]),
    ],
)
def test_max_calls_stops_an_agent_between_its_own_calls(make):
    with (
        Provider(lambda seen: Answer(calls=[("again", {})]) if seen.body.get("tools") else "text") as server,
        pytest.raises(RunError) as stopped,
    ):
        Flow("other", {"other": make(server)}).run("go", max_calls=1)
    assert isinstance(stopped.value.cause, LimitError)
    assert len(server.requests) == 1


def test_a_failure_is_no_answer_and_leaves_nothing_behind(make):
    with Provider(lambda seen: Fail(400) if "mark1" in marks(seen) else " ".join(marks(seen))) as server:
        result = Flow("each(task, on_error=skip) { other }", [make(server)]).run(["mark1", "mark2"])
    assert result.output == [None, "mark2"]
    assert [failure.item for failure in result.failures] == ["mark1"]


def test_a_cancelled_call_leaves_nothing_behind(make):
    with Provider(lambda seen: HANG if "mark1" in marks(seen) else " ".join(marks(seen))) as server:
        flow = Flow("each(task) { other }", [make(server)])
        with pytest.raises(RunError, match="timeout"):
            flow.run(["mark1", "mark1"], timeout=1)
        assert flow.run(["mark2"]).output == ["mark2"]


class Verdict(BaseModel):
    good: bool


@pytest.mark.parametrize(
    "make",
    [
        lambda server: strands_agent(server, structured_output_model=Verdict),
        lambda server: pydantic_agent(server, output_type=Verdict),
        lambda server: chat(server).with_structured_output(Verdict, method="function_calling"),
        lambda server: chat(server).with_structured_output(Verdict),
    ],
)
def test_structured_output_can_be_routed_on_and_stored(make):
    def reply(seen):
        tools = seen.body.get("tools")
        return Answer(calls=[(tools[0]["function"]["name"], {"good": True})]) if tools else '{"good": true}'

    with Provider(reply) as server:
        flow = Flow("other -> route(other.good) { true => pass }", {"other": make(server)})
        assert [flow.run("go", store=True, run_id="r").output for _ in range(2)] == [Verdict(good=True)] * 2
    assert len(server.requests) == 1


def test_a_swarms_agent_uses_its_tools_and_every_call_is_counted():
    used = []

    def weather(city: str) -> str:
        """Today's weather.

        Args:
            city: Where.
        """
        used.append(city)
        return "mark8"

    def reply(seen):
        return "it is mark8" if "mark8" in marks(seen) else Answer(calls=[("weather", {"city": "Oslo"})])

    with Provider(reply) as server:
        result = Flow("each(2) { other }", [swarms_agent(server, tools=[weather], tool_call_summary=True)]).run("go")
    assert (result.output, used) == (["it is mark8"] * 2, ["Oslo"] * 2)
    assert result.usage.calls == len(server.requests)


def test_pydantic_ai_gets_the_runs_deps(server):
    other = pydantic_agent(server, lambda context: context.deps)
    assert Flow("other", [other]).run("go", deps="mark5").output == "saw mark5"


def test_a_swarms_agent_with_its_default_prompt_is_stored(server):
    for _ in range(2):
        Flow("other", [swarms_agent(server, None)]).run("go", store=True, run_id="r")
    assert len(server.requests) == 1


def test_a_stored_conversation_is_refused(server, tmp_path):
    other = strands_agent(server, session_manager=FileSessionManager("s", str(tmp_path)))
    with pytest.raises(ValueError, match="session_manager"):
        Flow("other", [other])


@pytest.mark.parametrize("decorate", [strands.tool, langchain_core.tools.tool])
def test_a_decorated_tool(decorate):
    @decorate
    async def weather(city: str) -> str:
        """Today's weather."""
        if city == "Atlantis":
            raise ValueError("password hunter2")
        return f"sun in {city}"

    calls = call_tool("weather", city="Oslo") + call_tool("weather", city="Atlantis") + call_tool("weather")
    model = ScriptedModel([calls, "done"])
    Agent(name="a", model=model, tools=[weather]).run("go")
    [offered] = model.requests[0].tools
    assert (offered.description, offered.parameters["required"]) == ("Today's weather.", ["city"])
    good, failed, bad = (message["content"] for message in model.requests[1].messages[-3:])
    assert (good, failed) == ("sun in Oslo", "Error: The tool raised ValueError.")
    assert "Bad arguments" in bad and "city" in bad
    assert (
        Flow("city -> weather", {"city": lambda name: name.title(), "weather": weather}).run("rome", store=True).output
        == "sun in Rome"
    )


def test_a_dry_run_calls_no_provider(make, server):
    dry = {"executor": SimpleNamespace(call=print, dry=True), "model": ScriptedModel("pretend")}
    assert Flow("other", [make(server)]).run("go", **dry).output == "pretend"
    assert not server.requests


@pytest.mark.parametrize("make", [swarms_agent, strands_agent])
def test_an_agent_with_a_conversation_in_runs_on_several_loops(make, server):
    flow, tasks = Flow("other", [make(server)]), [f"mark{n}" for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda task: asyncio.run(flow.arun(task)).output, tasks))
    assert outputs == [f"saw {task}" for task in tasks]


def test_pydantic_ai_reports_a_cost_that_it_knows():
    message = {"role": "assistant", "content": "hi"}
    reply = {"id": "1", "object": "chat.completion", "created": 1_750_000_000, "model": "gpt-4o"}
    reply |= {"choices": [{"index": 0, "finish_reason": "stop", "message": message}]}
    with Provider(Raw(reply | {"usage": {"prompt_tokens": 1000, "completion_tokens": 0, "total_tokens": 1000}})) as s:
        assert Flow("other", [pydantic_agent(s)]).run("go").usage.cost == pytest.approx(0.0025)
