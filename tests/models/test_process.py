"""What a whole program loads, connects to and leaves behind."""

import os

import pytest

from model_calls import run_program
from provider import Fail, Provider, Raw


def test_importing_loads_no_heavy_library_and_the_fast_path_loads_no_litellm():
    program = """
        def loaded():
            print(sorted({"openai", "litellm", "aiohttp", "torch", "jsonschema"} & sys.modules.keys()))
        loaded()
        assert call(sys.argv[1])[0].usage.cost > 0
        loaded()
    """
    with Provider() as server:
        assert run_program(program, f"gpt-4o-mini@{server.url}") == "[]\n['aiohttp', 'openai']\n"


def test_nothing_but_the_endpoint_is_reached_no_env_file_is_read_and_nothing_is_printed(tmp_path):
    (tmp_path / ".env").write_text("FROM_ENV_FILE=1\n")
    program = """
        from flowgraph.models import ModelError
        reached = set()
        def watch(event, arguments):
            if event == "socket.connect":
                place = arguments[1][:2]
            elif event == "socket.getaddrinfo":
                place = arguments[:2]
            else:
                return
            reached.add(place)
            if place[0] != "127.0.0.1":
                raise OSError("this test allows only loopback")
        sys.addaudithook(watch)
        url = sys.argv[1]
        for fast in "10":
            os.environ["FLOWGRAPH_FAST_PATH"] = fast
            for name in ("gpt-4o-mini", "llama-3", "anthropic/claude-sonnet-4-5", "gemini/gemini-2.5-flash"):
                for stream in (False, True):
                    try:
                        call(resolve_model(name, base_url=url), caller=Caller(stream), retries=0, schema=VERDICT)
                    except ModelError:
                        pass
        print(reached, "litellm" in sys.modules, os.environ.get("FROM_ENV_FILE"))
    """

    def answer(seen):
        return '{"approved": true, "reason": ""}' if seen.path.endswith("/chat/completions") else Fail(400)

    with Provider(answer) as server:
        assert run_program(program, server.url, cwd=tmp_path) == f"{{('127.0.0.1', {server.port})}} True None\n"
    assert len(server.requests) == 16


def test_every_kind_of_event_loop_ends_quietly(transport):
    program = """
        background = asyncio.new_event_loop()
        threading.Thread(target=background.run_forever, daemon=True).start()
        print(asyncio.run_coroutine_threadsafe(acall(sys.argv[1], "background"), background).result()[1])
        print(call(sys.argv[1], "run")[1])
        import warnings
        warnings.simplefilter("ignore", ResourceWarning)  # asyncio itself warns of loops that are ended these ways
        for how in ("closed", "left open", "closed"):
            loop = asyncio.new_event_loop()
            print(loop.run_until_complete(acall(sys.argv[1], how))[1])
            if how == "closed":
                loop.close()
    """
    with Provider(lambda seen: seen.prompt) as server:
        assert run_program(program, server.model) == "background\nrun\nclosed\nleft open\nclosed\n"


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts open files through /proc")
def test_many_event_loops_leave_no_sockets_or_threads(transport):
    program = """
        def held():
            return len(os.listdir("/proc/self/fd")) + threading.active_count()
        for _ in range(5):
            call(sys.argv[1])
        before = held()
        for _ in range(40):
            call(sys.argv[1])
        print(held() - before)
    """
    with Provider() as server:
        assert int(run_program(program, server.model)) < 10


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_makes_its_own_connections_and_leaves_its_parents_alone(transport):
    program = """
        import gc, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        background = asyncio.new_event_loop()
        threading.Thread(target=background.run_forever, daemon=True).start()
        def in_parent():
            return asyncio.run_coroutine_threadsafe(acall(sys.argv[1], "parent", retries=0), background).result(60)
        in_parent()
        if os.fork() == 0:
            warnings.simplefilter("ignore", ResourceWarning)
            gc.collect()
            call(sys.argv[1], "child", retries=0)
            sys.exit()
        assert os.wait()[1] == 0
        in_parent()
    """
    with Provider() as server:
        run_program(program, server.model)
    before, child, after = server.requests
    assert (child.prompt, after.prompt) == ("child", "parent")
    assert child.port != before.port


def test_litellm_loads_off_the_loop_and_lets_the_process_exit_right_after_a_reply():
    program = """
        def watch(event, arguments):
            if event == "import" and arguments[0] == "litellm":
                importers.append(threading.current_thread())
        importers = []
        sys.addaudithook(watch)
        text = call(resolve_model("anthropic/claude-sonnet-4-5", base_url=sys.argv[1]))[1]
        print(importers[0] is threading.main_thread(), text)
    """
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"model": "m", "content": [{"type": "text", "text": "ok"}], "stop_reason": "end_turn", "usage": usage}
    with Provider(Raw(message)) as server:
        assert run_program(program, server.origin) == "False ok\n"
