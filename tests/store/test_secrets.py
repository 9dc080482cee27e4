import base64
import zlib

import pytest

from flowgraph import Agent, Approval, Context, Flow, RunError, StoreError, ToolError, step
from flowgraph.testing import ScriptedModel, call_tool, virtual_time
from helpers import agents
from provider import Fail, Provider
from store.support import calling, sql

SECRET = "hunter2hunter2"


def everything_in(store):
    traces = [zlib.decompress(trace) for (trace,) in sql(store, "SELECT data FROM events")]
    assert traces
    return b"".join([*traces, *(file.read_bytes() for file in store.parent.rglob("*") if file.is_file())]).decode(
        "latin1"
    )


def failing_everywhere(fail, **settings):
    """`fail` as a tool, as a retried step whose failure is caught, and inside a function that ends the run."""
    agent = Agent(name="a", model=ScriptedModel(calling(call_tool("fail"))), tools=[fail], **settings)
    steps = {"a": agent, "fail": step(fail, retries=1), "outer": lambda: Flow("fail", [fail]).run()}
    return Flow("a -> try { fail } else { pass } -> outer", steps)


def test_no_part_of_deps_is_stored_in_whatever_form_an_exception_holds_it(store, stored):
    def fail(context: Context):
        raise ValueError(f"{context.deps} {base64.b64encode(context.deps['dsn'].encode())}")

    with virtual_time(), pytest.raises(RunError, match=SECRET):  # the caller is told all
        failing_everywhere(fail).run("task", deps={"dsn": SECRET, "user": 987654321012}, **stored)
    written = everything_in(store)
    assert "ValueError" in written
    assert [
        part for part in (SECRET, "987654321012", base64.b64encode(SECRET.encode()).decode()) if part in written
    ] == []


def test_deps_that_only_an_inner_run_has_or_that_a_step_returns_are_not_stored(store):
    class Handle:
        def __repr__(self):
            return SECRET

    def fail(context: Context):
        raise ValueError(context.deps)

    def give(context: Context):
        return context.deps

    for function in (fail, give):
        with pytest.raises(RunError):
            Flow("outer", {"outer": lambda f=function: Flow("f", {"f": f}).run(deps=Handle())}).run(store=store)
    assert SECRET not in everything_in(store)


@pytest.mark.parametrize("known_from", ["environment", "api_key", "options", "address", "query", "prefix"])
@pytest.mark.parametrize("kind", [ValueError, ToolError])
def test_a_key_in_an_exception_is_starred_out(kind, known_from, store, stored, monkeypatch):
    texts = {
        "address": f"postgres://me:{SECRET}@db",
        "query": f"https://h/?access_token={SECRET}",
        "prefix": f"sk-{SECRET}",
    }
    settings = {"api_key": SECRET, "options": {"extra_headers": {"Authorization": f"Bearer {SECRET}"}}}
    if known_from == "environment":
        monkeypatch.setenv("SEARCH_API_KEY", SECRET)

    def fail():
        raise kind(f"no luck with {texts.get(known_from, SECRET)}")

    given = {name: value for name, value in settings.items() if name == known_from}
    with virtual_time(), pytest.raises(RunError):
        failing_everywhere(fail, **given).run("task", **stored)
    written = everything_in(store)
    assert "no luck with" in written and SECRET not in written


def test_a_key_that_a_provider_echoes_is_not_stored(store, stored):
    with Provider("fine", Fail(401, f"bad key {SECRET}")) as server:
        team = agents("a b", model="m", base_url=server.url, api_key=SECRET)
        Flow("a -> try { b } else { pass }", team).run("task", cache=True, **stored)
    assert SECRET in server.requests[0].headers["authorization"]
    assert SECRET not in everything_in(store)


def test_options_that_hold_a_credential_are_not_stored_and_must_be_given_again(store, stored):
    with Provider("fine") as server:
        model = server.model.replace("://", f"://me:{SECRET}@")
        options = {"model": model, "images": [f"{server.origin}/a.png?X={SECRET}"]}
        flow = Flow(f"a -> ok  # on {model}", [Agent(name="a"), Approval("ok")])
        flow.run("task", origin={"arguments": [model]}, **options, **stored)
        with pytest.raises(StoreError, match="model and images"):
            flow.resume("x", store, {"ok": True})
        assert flow.resume("x", store, {"ok": True}, **options).output == "fine"
    assert len(server.requests) == 1
    assert SECRET not in everything_in(store)


def test_a_resume_that_forgets_deps_stores_no_failure_for_it(store, stored):
    def greet(context: Context) -> int:
        return len(context.deps)

    flow = Flow("ok -> try { greet } else { pass }", [Approval("ok"), greet])
    flow.run(deps="abc", **stored)
    with pytest.raises(RunError, match="had deps"):
        flow.resume("x", store, {"ok": True})
    assert flow.resume("x", store, deps="abc").output == 3


@pytest.mark.parametrize("where", ["agent", "environment"])
def test_a_key_in_the_users_own_exception_reaches_no_event_or_error(where, monkeypatch):
    def fail():
        raise ValueError(f"refused: {SECRET}")

    if where == "environment":
        monkeypatch.setenv("SHOP_API_KEY", SECRET)
    model = ScriptedModel([call_tool("fail"), "done"])
    agent = Agent(name="a", model=model, tools=[fail], api_key=SECRET if where == "agent" else None)
    errors = []
    with virtual_time(), pytest.raises(RunError, match=r"refused: \*\*\*") as raised:
        errors.extend(event.error for event in Flow("a -> fail", [agent, step(fail, retries=1)]).stream("T"))
    assert [error for error in errors if error] == ["ValueError: refused: ***"] * 3
    assert SECRET not in str(raised.value.result.to_dict())


def test_deps_stay_out_when_a_key_in_the_same_error_is_met_later(stored):
    key = "a-key-met-later"

    def fail(context: Context):
        raise ValueError(f"{context.deps} with {key}")

    def outer():
        try:
            Flow("fail", [fail]).run(deps=SECRET)
        finally:
            Agent(name="a", model=ScriptedModel(), api_key=key).run("t")

    with pytest.raises(RunError):
        Flow("outer", [outer]).run(**stored)
    assert SECRET not in everything_in(stored["store"])
