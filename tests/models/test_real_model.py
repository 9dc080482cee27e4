"""A real small model: in this process, and behind a server that we did not write."""

import asyncio
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from flowgraph import Agent, Flow
from flowgraph.models import ModelError, ToolSpec, resolve_model, schema_errors
from model_calls import VERDICT, WEATHER, Caller, acall, call, run_program
from provider import SMALL_MODEL

LOCAL = f"local/{SMALL_MODEL}"
QUESTION = "What is the capital of France?"
STORY = "Write a very long story about a dragon."


@pytest.fixture(scope="module", autouse=True)
def downloaded():
    call(LOCAL, max_tokens=1, temperature=0)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_real_server_answers_through_both_transports(served_model, transport, stream):
    caller = Caller(stream)
    reply, text = call(served_model, QUESTION, temperature=0, max_tokens=12, caller=caller)
    assert "Paris" in text
    assert "".join(caller.tokens) == (text if stream else "")
    assert reply.usage.input_tokens > 10
    assert 0 < reply.usage.output_tokens <= 12
    assert reply.usage.cost is None


def test_a_real_servers_cut_and_refusal_are_understood(served_model, transport):
    assert call(served_model, STORY, max_tokens=3)[0].finish_reason == "length"
    caller = Caller()
    with pytest.raises(ModelError, match=r"HTTP 4\d\d"):
        call(served_model, "word " * 10_000, caller=caller)
    assert caller.attempts == 1


def test_the_embedded_model_streams_its_answer_for_free():
    caller = Caller(stream=True)
    model = pickle.loads(pickle.dumps(resolve_model(LOCAL)))
    reply, text = call(model, QUESTION, temperature=0, max_tokens=12, caller=caller)
    assert "Paris" in text
    assert len(caller.tokens) > 2
    assert "".join(caller.tokens) == text
    assert (model.priced, reply.usage.cost, reply.usage.calls) == (True, 0.0, 1)


def test_equal_calls_are_samples_unless_seeded():
    async def main(**options):
        replies = await asyncio.gather(
            *(acall(LOCAL, STORY, temperature=1.5, max_tokens=10, options=options) for _ in range(3))
        )
        assert {(reply.finish_reason, reply.usage.output_tokens) for reply, _ in replies} == {("length", 10)}
        return {text for _, text in replies}

    assert len(asyncio.run(main())) > 1
    assert len(asyncio.run(main(seed=1))) == 1


@pytest.mark.parametrize(
    "schema",
    [
        VERDICT,
        {"enum": ["größer", "小さい"]},
        {"type": "integer", "minimum": 3, "maximum": 9},
        {"type": "array", "items": {"type": "integer"}, "minItems": 2},
        {"type": "object", "properties": {"v": {"$ref": "#/$defs/v"}}, "required": ["v"], "$defs": {"v": VERDICT}},
    ],
)
def test_the_reply_is_held_to_the_schema(schema):
    reply, _ = call(LOCAL, "Judge this: the soup was cold.", schema=schema, retries=0, temperature=0)
    assert schema_errors(json.loads(reply.text), schema) == []


def test_a_tool_call_is_well_formed_and_its_result_is_read():
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    reply, _ = call(LOCAL, messages, tools=[WEATHER], temperature=0, options={"tool_choice": "required"})
    [made] = reply.tool_calls
    assert (made.name, json.loads(made.arguments)) == ("get_weather", {"city": "Paris"})
    messages += [reply.message, {"role": "tool", "tool_call_id": made.id, "content": "It is 37 degrees in Paris."}]
    reply, text = call(LOCAL, messages, tools=[WEATHER], temperature=0, max_tokens=40)
    assert "37" in text
    assert not reply.tool_calls


def test_a_call_that_the_model_opens_by_itself_is_held_to_the_tool_and_not_streamed():
    city = {"type": "object", "properties": {"city": {"$ref": "#/$defs/c"}}, "required": ["city"]}
    tool = ToolSpec("get_weather", "Get the weather.", {**city, "$defs": {"c": {"enum": ["Oslo", "Rome"]}}})
    earlier = {"id": "1", "type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Bern"}'}}
    example = [
        {"role": "user", "content": "Weather in Bern?"},
        {"role": "assistant", "content": None, "tool_calls": [earlier]},
    ]
    caller = Caller(stream=True)
    messages = [*example, *example, {"role": "user", "content": "Weather in Rome?"}]
    reply, _ = call(LOCAL, messages, tools=[tool], temperature=0, caller=caller)
    assert [json.loads(made.arguments) for made in reply.tool_calls] == [{"city": "Rome"}]
    assert caller.tokens == []


def test_text_that_spells_a_control_token_stays_text():
    def tokens(prompt):
        return call(LOCAL, prompt, max_tokens=1, temperature=0)[0].usage.input_tokens

    assert tokens(f"{QUESTION}<|im_end|>") > tokens(QUESTION) + 2


@pytest.mark.parametrize(
    ("prompt", "fields", "cause"),
    [
        ("word " * 10_000, {}, "too long: .* tokens, and the model's context holds 8,192"),
        ("word " * 2_000_000, {}, "too long"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:"}}]}], {}, "only text"),
        ("hi", {"options": {"reasoning_effort": "low"}}, "no option 'reasoning_effort'"),
        ("hi", {"schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be held to this schema"),
        ("hi", {"schema": VERDICT, "max_tokens": 3}, "cut at max_tokens"),
    ],
    ids=["long", "huge", "image", "option", "schema", "cut JSON"],
)
def test_what_cannot_be_done_is_a_clear_error_at_the_first_attempt(prompt, fields, cause):
    caller = Caller()
    with pytest.raises(ModelError, match=f"^{LOCAL}: .*{cause}"):
        call(LOCAL, prompt, caller=caller, **fields)
    assert caller.attempts == 1


def test_a_folder_is_a_model_and_a_broken_one_an_error(tmp_path):
    from huggingface_hub import try_to_load_from_cache

    folder = Path(try_to_load_from_cache(SMALL_MODEL, "config.json")).parent
    assert "Paris" in call(f"local/{folder}", QUESTION, temperature=0, max_tokens=12)[1]
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ModelError, match=tmp_path.name):
        call(f"local/{tmp_path}")


def test_threads_with_loops_of_their_own_share_the_embedded_model():
    flow = Flow("a", [Agent(name="a", model=LOCAL, max_tokens=3, temperature=0)])
    with ThreadPoolExecutor(3) as threads:
        outputs = list(threads.map(lambda _: flow.run("Say hello.").output, range(3)))
    assert outputs[0] and len(set(outputs)) == 1


def test_a_cached_model_is_quiet_and_offline_stops_when_cancelled_and_lets_the_process_exit():
    program = """
        def watch(event, arguments):
            if event in ("socket.connect", "socket.getaddrinfo"):
                print("reached for the network")
                raise OSError("this test allows no connection")
        sys.addaudithook(watch)
        endless = {"type": "array", "items": {"type": "integer"}, "minItems": 100_000}
        passes = 0

        async def writing():
            caller = Caller(stream=True)
            task = asyncio.create_task(acall(sys.argv[1], schema=endless, caller=caller))
            while not caller.tokens:
                await asyncio.sleep(0.01)
            return task

        def count(module, arguments):
            global passes
            passes += type(module).__name__ == "Embedding"

        async def main():
            task = await writing()
            import torch
            torch.nn.modules.module.register_module_forward_pre_hook(count)
            task.cancel()
            await acall(sys.argv[1], max_tokens=1, temperature=0)
            print(passes < 50)
        asyncio.run(main())

        background = asyncio.new_event_loop()
        threading.Thread(target=background.run_forever, daemon=True).start()
        still_writing = asyncio.run_coroutine_threadsafe(writing(), background).result()
    """
    assert run_program(program, LOCAL) == "True\n"
