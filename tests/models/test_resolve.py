import json
import random
import re
from importlib.metadata import distribution

import pytest

from flowgraph import Agent
from flowgraph.models import ModelError, resolve_model
from flowgraph.models.catalog import listing_of
from model_calls import call, run_program
from provider import Provider


def test_the_default_follows_the_environment_and_is_never_a_paid_model(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "a-key")
    assert resolve_model(None).name.startswith("local/")
    monkeypatch.setenv("FLOWGRAPH_MODEL", "gpt-4o-mini")
    model = resolve_model(None)
    assert model.name == "gpt-4o-mini"
    assert resolve_model("gpt-4o-mini") is resolve_model(model) is model


def test_without_the_extra_the_error_says_what_to_install():
    program = """
        from flowgraph.models import ModelError
        sys.modules["llguidance"] = None
        for name in (None, "local/some/model"):
            try:
                resolve_model(name).check()
            except ModelError as error:
                print(error)
    """
    assert run_program(program).count("flowgraph-agents[local]") == 2


@pytest.mark.parametrize(
    ("name", "variable"),
    [
        ("gpt-5.4", "OPENAI_API_KEY"),
        ("openai/gpt-next", "OPENAI_API_KEY"),
        ("claude-sonnet-4-5", "ANTHROPIC_API_KEY"),
        ("gemini/gemini-2.5-flash", "GEMINI_API_KEY"),
    ],
)
def test_a_missing_key_is_found_before_any_call(monkeypatch, name, variable):
    with pytest.raises(ModelError, match=f"^{name}: no API key.*{variable}"):
        resolve_model(name).check()
    resolve_model(name, api_key="given").check()
    monkeypatch.setenv(variable, "set")
    resolve_model(name).check()


def test_a_provider_that_needs_no_key_is_not_asked_for_one():
    resolve_model("ollama_chat/llama3").check()


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("no-such-model", {}, "no provider is known"),
        ("antropic/claude-sonnet-4-5", {}, "no provider is known"),
        (" ", {}, "empty"),
        (42, {}, "not int"),
        ("http://127.0.0.1:1/v1", {}, "NAME@http"),
        ("m@http://me:hunter2@127.0.0.1:port/v1", {}, "not an address"),
        ("m", {"base_url": "127.0.0.1:1"}, "base_url is not an address"),
        (None, {"base_url": "http://127.0.0.1:1"}, "needs a model"),
        ("gpt-4o", {"api_key": "“hunter2”"}, "a character that no key has"),
        ("local/", {}, "neither a hub name nor a folder"),
        ("local/./no/such/folder", {}, "neither a hub name nor a folder"),
    ],
)
def test_a_bad_name_or_setting_is_a_clear_error(name, settings, cause):
    with pytest.raises(ModelError, match=re.escape(cause)) as raised:
        resolve_model(name, **settings).check()
    assert "hunter2" not in str(raised.value)


def test_a_key_given_for_one_address_does_not_follow_the_model_to_another():
    with Provider() as first, Provider() as second:
        call(resolve_model(second.model, base_url=first.url, api_key="for-the-first"))
    assert "for-the-first" not in repr(second.requests[0])
    assert first.requests == []


def test_a_query_in_the_address_is_sent_but_not_shown(transport):
    with Provider() as server:
        model = resolve_model(f"{server.model}/?token=hunter2")
        call(model)
    assert (model.name, server.requests[0].path) == (server.model, "/v1/chat/completions?token=hunter2")


@pytest.mark.parametrize(
    "name",
    [
        "gpt-5.4",
        "openai/gpt-4o",
        "anthropic/claude-sonnet-latest",
        "gemini/gemini-2.5-pro",
        "ft:gpt-4o-2024-08-06:me::1",
    ],
)
def test_listed_models_are_priced(name):
    assert resolve_model(name).priced


@pytest.mark.parametrize("name", ["llama@http://127.0.0.1:1/v1", "openai/gpt-next", "mode", "groq/gpt-4o"])
def test_other_models_are_not(name):
    assert not resolve_model(name).priced


@pytest.mark.parametrize(
    ("model", "shown"),
    [
        ("gpt-5.4", "gpt-5.4"),
        ("llama3:8b@https://me:secret@example.invalid/v1?key=secret", "llama3:8b"),
        ("m@HTTP://me:secret@example.invalid", "m"),
        ("m@me:secret@example.invalid", "m"),
        ("https://me:secret@example.invalid/v1", ""),
        ("vertex_ai/claude-sonnet-4-5@20250929", "vertex_ai/claude-sonnet-4-5@20250929"),
        ("@cf/meta/llama@http://example.invalid/v1", "@cf/meta/llama"),
    ],
)
def test_a_name_is_shown_without_its_address(model, shown):
    assert repr(Agent(name="a", model=model)) == f"Agent(name='a', model={shown!r})"


def test_searching_the_table_finds_what_parsing_it_does():
    file = distribution("litellm").locate_file("litellm/model_prices_and_context_window_backup.json")
    table = json.loads(file.read_bytes())
    plain = [name for name, row in table.items() if "litellm_provider" in row and "alias_of" not in row]
    for name in random.Random(1).sample([name for name in plain if "ft:" not in name], 100):
        assert listing_of(name) == table[name]
