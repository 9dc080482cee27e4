"""Spans as the OpenTelemetry SDK exports them."""

import asyncio
import json
import subprocess
import sys

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from flowgraph import Agent, Flow, RunError
from flowgraph.testing import ScriptedModel, call_tool
from provider import Answer, Fail, Provider

tracer = trace.get_tracer("the user's")


@pytest.fixture(scope="session")
def exporter():
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    return exporter


@pytest.fixture
def spans(exporter):
    exporter.clear()
    return exporter.get_finished_spans


def tree(spans, parent=None):
    """The spans as indented names. Each must lie within its parent's time."""
    lines = []
    for span in sorted(spans, key=lambda span: span.start_time):
        if (span.parent and span.parent.span_id) == (parent and parent.context.span_id):
            assert not parent or parent.start_time <= span.start_time <= span.end_time <= parent.end_time
            lines += [span.name, *(f"  {line}" for line in tree(spans, span))]
    return lines


def named(spans, name):
    return [span for span in spans if span.name == name]


def lookup(word: str):
    with tracer.start_as_current_span("query"):
        return f"private meaning of {word}"


def test_spans_nest_as_the_run_did_under_the_callers_span(spans):
    def reply(request):
        return "done" if len(request.messages) > 1 else call_tool("lookup", word="a") + call_tool("expert", request="b")

    expert = Agent(name="expert", model=ScriptedModel("so"))
    reader = Agent(name="reader", model=ScriptedModel(reply), tools=[lookup, expert])
    flow = Flow("each(task) { reader } -> inner", [reader, Flow("lookup", [lookup], name="inner")])
    with tracer.start_as_current_span("request"):
        flow.run(["x", "y"], otel=True)
    item = """
      invoke_agent reader
        chat scripted
        execute_tool lookup
          query
        execute_tool expert
          invoke_workflow
            invoke_agent expert
              chat scripted
        chat scripted"""
    expected = f"request\n  invoke_workflow\n    each{item}{item}\n    flow inner\n      function lookup\n        query"
    assert "\n".join(tree(spans())) == expected
    assert sorted(s.attributes["flowgraph.step.path"] for s in named(spans(), "invoke_agent reader")) == [(0,), (1,)]


def test_each_task_of_a_map_has_its_own_run_span(spans):
    Flow("lookup", [lookup]).map(["a", "b"], otel=True, concurrency=1)
    assert tree(spans()) == ["invoke_workflow", "  function lookup", "    query"] * 2


def test_off_unless_asked(spans):
    Agent(name="a", model=ScriptedModel()).run("hi")
    assert not spans()
    code = "import sys, flowgraph; flowgraph.Flow('str', [str]).run(1); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"opentelemetry", "mcp", "ray"} & set(loaded)
    with pytest.raises(ValueError, match="otel must be"):
        Agent(name="a", model=ScriptedModel()).run("hi", otel="yes")


def talk(otel):
    def fail(answer):
        raise ValueError(answer)

    script = Fail(500, "private fault", retry_after=0), Answer(calls=[("lookup", {"word": "private"})]), "private end"
    with Provider(*script) as server:
        agent = Agent(
            name="a", system_prompt="private rule", model=server.model, api_key="sk-key", tools=[lookup], max_tokens=9
        )
        with pytest.raises(RunError):
            Flow("a -> fail", [agent, fail]).run("private task", otel=otel)


def test_attributes_follow_the_conventions_and_hold_no_content(spans):
    talk(otel=True)
    failed, _, last = named(spans(), "chat stand-in")
    assert (failed.status.is_ok, failed.attributes["error.type"]) == (False, "ModelError")
    assert last.kind is trace.SpanKind.CLIENT
    assert dict(last.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "custom",
        "gen_ai.request.model": "stand-in",
        "gen_ai.request.max_tokens": 9,
        "gen_ai.output.type": "text",
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 5,
        "gen_ai.usage.cache_read.input_tokens": 0,
    }
    assert [span.name for span in spans() if span.attributes.get("error.type") == "ValueError"] == [
        "function fail",
        "invoke_workflow",
    ]
    assert not any("private" in span.to_json() for span in spans())


def test_content_when_asked(spans):
    talk(otel="content")
    last = named(spans(), "chat stand-in")[-1].attributes
    sent = json.loads(last["gen_ai.input.messages"])
    assert [part["type"] for m in sent for part in m["parts"]] == ["text", "text", "tool_call", "tool_call_response"]
    assert sent[1] == {"role": "user", "parts": [{"type": "text", "content": "private task"}]}
    assert json.loads(last["gen_ai.output.messages"])[0]["parts"][0]["content"] == "private end"
    [tool] = named(spans(), "execute_tool lookup")
    assert tool.attributes["gen_ai.tool.call.result"] == "private meaning of private"
    assert named(spans(), "function fail")[0].status.description == "ValueError: private end"
    assert not any("sk-key" in span.to_json() for span in spans())
    used = {key for span in spans() for key in span.attributes if key.startswith("gen_ai.")}
    assert used <= {value for value in vars(gen_ai_attributes).values() if isinstance(value, str)}


def test_a_cancelled_run_ends_every_span(spans):
    async def main():
        model = ScriptedModel(latency=600)
        running = asyncio.create_task(Flow("each(1) { a }", [Agent(name="a", model=model)]).arun("x", otel=True))
        while not model.requests:
            await asyncio.sleep(0.01)
        running.cancel()
        await asyncio.wait([running])

    asyncio.run(main())
    assert tree(spans()) == ["invoke_workflow", "  each", "    invoke_agent a", "      chat scripted"]
    assert {span.attributes["flowgraph.status"] for span in spans()} == {"cancelled"}


def test_a_replayed_step_has_a_span_but_no_call(spans):
    agent = Agent(name="a", model=ScriptedModel())
    agent.run("x", store=True, run_id="r")
    agent.run("x", store=True, run_id="r", otel=True)
    assert tree(spans()) == ["invoke_workflow", "  invoke_agent a"]
    assert spans()[0].attributes["flowgraph.step.replayed"]
