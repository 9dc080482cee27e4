import re
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

from flowgraph import Agent, limits
from provider import Answer, Provider

EVERYTHING = """
    name: desk
    description: Answers tickets.
    flow: triage -> ok -> count
    model: gpt-5.4
    api_key_env: DESK_KEY
    rate_limit: {rpm: 100}
    agents:
      helper:
      triage:
        system_prompt: Sort it.
        context: [task]
        output: {type: object, properties: {kind: {enum: [bug, question]}}}
        tools:
          - helper
          - {use: "code:search", approval: true, name: find}
          - mcp: {command: [python, server.py], env: {KEY: "${DESK_KEY}"}, approval: [delete]}
    steps:
      ok: {use: approval, on_reject: continue}
      count: code:count
    run: {max_cost: 0.5, targets: [count]}
"""


def places(outcome):
    return re.findall(r"^(\S+:\d+:\d+): ", outcome.err, re.MULTILINE)


def pointed_at(outcome):
    """The text that follows each caret."""
    lines = outcome.err.splitlines()
    return [lines[n - 1][line.index("^") :] for n, line in enumerate(lines) if line.strip() == "^"]


def test_mistakes_in_flow_prompts_and_settings_come_together(cli, write):
    text = """
        name: é研究😀
        flow: |  # a comment
          lister -> writr
            -> each(lister.filez) { final: writer }
        agents:
          lister: {output: {type: object, properties: {files: {type: array}}}}
          writer:
            prompt: "Look\\tat \\"this\\"
               and {itme} now"
          spare: {temprature: 1, retries: many}
    """
    checked = cli("check", write("w.yaml", text))
    assert checked.status == 2
    assert places(checked) == ["w.yaml:3:13", "w.yaml:4:13", "w.yaml:9:13", "w.yaml:10:11", "w.yaml:10:35"]
    assert [text[:5] for text in pointed_at(checked)] == ["writr", "liste", "itme}", "tempr", "many}"]
    assert re.findall(r"Did you mean '(\w+)'", checked.err) == ["writer", "files", "item", "temperature"]


@pytest.mark.parametrize(
    "flow",
    [
        "a -> typo -> a",
        "'a -> ''a'' -> typo'",
        '"a \\u2192 \\"a\\"\\n  -> typo -> \\"a\\""',
        ">-\n  a ->\n  typo\n",
        "&name |\n\n  a   # no\n  -> typo\n",
        "a ->\n  a -> typo",
    ],
)
def test_a_place_in_the_flow_is_found_in_every_style_of_text(cli, write, flow):
    checked = cli("check", write("w.yaml", f"agents: {{a: }}\nflow: {flow}\n".encode()))
    assert [text[:4] for text in pointed_at(checked)] == ["typo"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is a mapping"),
        ("- a\n", "is a mapping"),
        ("agents: {a: }\n", "'flow' is missing"),
        ("Flow: a\nagents: {a: }\n", "Did you mean 'flow'"),
        ("flow: a\nagent: {a: }\n", "Did you mean 'agents'"),
        ("flow: a\nagents:\n  a: {System_Prompt: x}\n", "Did you mean 'system_prompt'"),
        ("flow: a\nagents:\n  a: {}\n  a: {}\n", "given twice. The first is on line 3"),
        ("flow: a\nagents: {a: }\nsteps: {a: approval}\n", "Two steps are named 'a'"),
        ("flow: a\nagents:\n\ta: {}\n", "not with tabs"),
        ("flow: a\nagents:\n\xa0\xa0a: {}\n", "no-break spaces"),
        ("name:\xa0x\nflow: a\n", "no-break space follows"),
        ("flow: draft: a\nagents: {a: }\n", "goes in quotes"),
        ("flow: a\nagents:\n  a:\n    prompt: {task}\n", "goes in quotes"),
        ("flow: a\nagents: {a: {prompt: Be brief, then stop.}}\n", "holds a comma"),
        ("flow: a\nagents:\n  a:\n    prompt: Fix issue #3 now\n", "as a comment"),
        ("flow: a -> b\n  a -> b\nagents: {a: , b: }\n", "write 'flow: |'"),
        ("flow: a\nagents: {a: }\n---\nflow: b\n", "one YAML document"),
        ("flow: !!python/object/apply:os.getcwd []\n", "no YAML tags"),
        ("flow: &a [*a]\n", "anchor"),
        ("flow: a\x1b\n", "U+001B"),
        ("flow: a\nagents: {a: {retries: true}}\n", "whole number"),
        ("flow: a\nagents: {a: {retries: -1}}\n", "greater than or equal to 0"),
        ("flow: a\nagents: {a: {output: {type: objekt}}}\n", "schema is not valid"),
        ("flow: a\nagents: {a: {prompt: x, context: input}}\n", "cannot have a context"),
        ("flow: a\nagents: {a: {rate_limit: {}}}\n", "rpm, tpm or both"),
        ("flow: a\nagents: {a: {api_key: $KEY}}\n", "api_key_env"),
        ("flow: a\nagents: {a: {tools: [b]}, b: {tools: [a]}}\n", "a -> b -> a"),
        ("flow: a\nagents: {a: {tools: [{mcp: {comand: x}}]}}\n", "Did you mean 'command'"),
        ("flow: a\nagents: {a: }\nrun: {targets: [aa]}\n", "'aa' is not in the flow"),
        ("flow: a\nsteps: {a: {use: approval, retries: 1}}\n", "does not apply to an approval"),
        ("flow: a\nsteps: {a: code.count}\n", "not module:name"),
        ("flow: a\nsteps: {a: w.yaml}\n", "uses itself"),
        ("flow: a\nsteps: {a: gone.yaml}\n", "There is no file gone.yaml"),
    ],
)
def test_a_bad_file_gets_one_message_that_names_the_cause(cli, write, text, cause):
    checked = cli("check", write("w.yaml", text.encode()))
    assert (checked.status, checked.out) == (2, "")
    assert cause in checked.err
    assert len(places(checked)) <= 1, checked.err


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: f"---\n\n{text}\n\n---\n".encode(),
    ],
)
def test_names_and_texts_that_yaml_would_take_for_other_things(cli, write, server, saved):
    text = (
        "flow: no -> 1\nagents:\n  no: &base\n    system_prompt: 3.10\n    temperature: 1e-1\n"
        "  1:\n    <<: *base\n    system_prompt: |\n      café\n      off\n    options: {seed: 7, stop: [no]}\n"
        "    output: {type: object, properties: {on: {enum: [yes, no, 2024-01-01]}}, additionalProperties: false}\n"
    )
    server.script = ["first", '{"on": "no"}']
    assert cli("run", write("w.yaml", saved(text)), "T").json == {"on": "no"}
    first, second = (request.body for request in server.requests)
    assert first["messages"][0]["content"] == "3.10"
    assert second["messages"][0]["content"].startswith("café\noff\n")
    assert (second["temperature"], second["seed"], second["stop"]) == (0.1, 7, ["no"])


def test_a_file_in_another_encoding_is_refused_by_line(cli, write):
    assert "w.yaml:2: This is not UTF-8" in cli("check", write("w.yaml", "flow: a\n# é".encode("cp1252"))).err


def test_the_limits_on_size_nesting_and_aliases(cli, write):
    bomb = "a0: &a0 [xxxxxxxx]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 40))
    chain = "a0: &a0 []\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 2000))
    for text, limit in [
        ("#" * (limits.text_bytes + 1), "TEXT_BYTES"),
        (bomb, "TEXT_BYTES"),
        ("flow: " + "[" * 1_000_000, "NESTING"),
        (chain, "NESTING"),
    ]:
        checked = cli("check", write("w.yaml", text.encode()))
        assert checked.status == 2
        assert f"FLOWGRAPH_MAX_{limit}" in checked.err


def test_many_mistakes_are_cut_off_at_fifty(cli, write):
    checked = cli("check", write("w.yaml", f"flow: a\nagents: {{a: {{tools: [{'x, ' * 500}]}}}}"))
    assert len(places(checked)) == checked.err.count("w.yaml:") == 50


def test_nested_files_are_limited_and_each_read_once(cli, write, monkeypatch):
    for level in range(12):
        write(f"{level}.yaml", f"flow: a\nsteps: {{a: {level + 1}.yaml, b: {level + 1}.yaml, c: {level + 1}.yaml}}")
    write("12.yaml", "flow: a\nagents: {a: }")
    assert cli("check", "0.yaml").status == 0
    monkeypatch.setattr(limits, "nesting", 10)
    assert cli("check", "0.yaml").err.count("nested too deeply") == 1


def test_check_explain_and_draw_import_nothing_and_find_no_false_fault(cli, write):
    write("mine.py", "open('imported', 'w').close()")
    text = """
        flow: |
          lister -> each(lister.files) { judge } -> route(lister.kind) { a => swarm(judge, team)
                                                                  b => plan(team, judge) }
          -> quiet -> loop(until=gate.ok, max=2) { gate }
        agents:
          judge: {output: "mine:Verdict", tools: ["mine:search"], api_key_env: NOT_SET}
          quiet: {context: input}
        steps: {lister: "mine:lister", team: "mine:team", gate: "mine:gate"}
    """
    write("w.yaml", text)
    for command in ("check", "explain", "draw"):
        outcome = cli(command, "w.yaml")
        assert (outcome.status, "warning" in outcome.err, Path("imported").exists()) == (0, False, False), outcome.err
    checked = cli("check", "w.yaml", "--import")
    assert (checked.status, Path("imported").exists()) == (2, True)
    assert "'mine' has no 'Verdict'" in checked.err


def test_check_starts_without_the_heavy_libraries(write, spawn, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    out, err = spawn("check", write("w.yaml", "flow: a\nmodel: gpt-5.4\nagents: {a: }")).communicate()
    imported = {line.rpartition("|")[2].strip() for line in err.splitlines()}
    assert out.startswith("OK") and "yaml" in imported
    assert not imported & {"litellm", "openai", "torch", "rich", "jsonschema", "mcp"}


def test_warnings_are_placed_and_do_not_fail(cli, write):
    checked = cli("check", write("w.yaml", "flow: a -> b -> c\nagents: {a: , b: {prompt: x}}\nsteps: {c: 'gone:c'}\n"))
    assert checked.status == 0
    assert "w.yaml:3:12: warning: The module of 'gone:c'" in checked.err
    checked = cli("check", write("w.yaml", "flow: a -> b\nagents: {a: , b: {prompt: x}}\n"))
    assert "w.yaml:1:7: warning: Nothing reads the output of 'a'" in checked.err


def test_a_flows_text_in_place_of_a_file(cli):
    assert cli("check", "a -> each(a.files) { b } -> swarm(c, d) -> plan(e, f)").status == 0
    assert "2. b, c" in cli("explain", "a -> b, c").out
    assert "A step is missing after '->'" in cli("check", "a ->").err
    assert "Cannot read gone.yaml" in cli("check", "gone.yaml").err
    assert cli("draw", "a -> b", "-o", "f.svg").status == 0
    assert "<svg" in Path("f.svg").read_text()
    assert cli("draw", "a -> b", "-o", "f.doc").status == 2


def test_code_beside_the_file_as_steps_tools_and_outputs(cli, write, server):
    code = """
        from pydantic import BaseModel
        print("loading")
        class Verdict(BaseModel):
            score: int
        def double(number: int) -> int:
            return 2 * number
        tries = []
        def report(*, judge):
            print("noise")
            tries.append(1)
            assert len(tries) == 2
            return f"{type(judge).__name__} {judge.score}"
    """
    write("deep/mine.py", code)
    text = """
        flow: judge -> report
        agents:
          judge: {output: "mine:Verdict", tools: [{use: "mine:double", name: twice}]}
        steps:
          report: {use: "mine:report", retries: 1}
    """
    server.script = [Answer(calls=[("twice", {"number": 21})]), lambda seen: f'{{"score": {seen.prompt}}}']
    assert cli("run", write("deep/w.yaml", text), "T").out == "Verdict 42\n"


def test_a_module_that_fails_or_clashes_is_bad_input(cli, write):
    write("mine.py", "x = 1\nraise KeyError('oh')")
    write("json.py", "def loads(x): return x")
    failed = cli("run", write("w.yaml", "flow: a -> b\nsteps: {a: 'mine:a', b: 'json:loads'}"), "T")
    assert failed.status == 2
    assert "mine.py:2: KeyError: 'oh'" in failed.err
    assert "another module called 'json'" in failed.err


def test_nested_files_with_modules_of_one_name_each_get_their_own(cli, write):
    for folder in (".", "sub"):
        write(f"{folder}/mark.py", f"MARK = '{folder}'")
        write(f"{folder}/mine.py", "from mark import MARK\ndef add(x): return f'{x} {MARK}'")
    write("sub/w.yaml", "flow: add\nsteps: {add: 'mine:add'}")
    write("w.yaml", "flow: a -> sub -> b\nsteps: {a: 'mine:add', sub: sub/w.yaml, b: 'mine:add'}")
    assert cli("run", "w.yaml", "T").out == "T . sub .\n"


def test_agents_and_files_as_tools_take_the_files_model(cli, write):
    write("sub.yaml", "description: Looks up.\nflow: inner\nagents: {inner: {system_prompt: INNER}}")
    calls = [("helper", {"request": "one"}), ("sub", {"request": "two"})]
    with Provider(Answer(calls=calls), lambda seen: seen.prompt.upper()) as own:
        write("w.yaml", f"flow: boss\nmodel: {own.model}\nagents: {{boss: {{tools: [helper, sub.yaml]}}, helper: }}")
        assert cli("run", "w.yaml", "T").status == 0
    assert own.requests[0].body["tools"][1]["function"]["description"] == "Looks up."
    assert [message["content"] for message in own.requests[-1].body["messages"][-2:]] == ["ONE", "TWO"]


def test_swarm_and_plan_blocks(cli, write, server):
    plan = '{"phases": [{"title": "t", "steps": [{"id": "s", "agent": "b", "prompt": "do it"}]}]}'
    handoff = Answer(calls=[("handoff_to_agent", {"agent_name": "b", "message": "yours"})])
    server.script = [handoff, "from b", plan, "worked", "final"]
    write("w.yaml", "flow: swarm(a, b) -> plan(lead, b)\nagents: {a: , b: {description: Does it.}, lead: }")
    ran = cli("run", "w.yaml", "T", "--json").json
    assert (ran["outputs"]["swarm"], ran["output"], server.requests[3].prompt) == ("from b", "final", "do it")


def test_an_mcp_server_beside_the_file(cli, write, server, monkeypatch):
    code = """
        import os
        from mcp.server.mcpserver import MCPServer
        app = MCPServer("s")
        @app.tool()
        def greeting() -> str:
            return os.environ["WORD"].upper()
        app.run()
    """
    write("deep/s.py", code)
    entry = f"{{mcp: {{command: ['{sys.executable}', s.py], env: {{WORD: '${{OUTER}}'}}}}}}"
    write("deep/w.yaml", f"flow: a\nagents: {{a: {{tools: [{entry}]}}}}")
    assert "OUTER is not set" in cli("run", "deep/w.yaml", "T").err
    monkeypatch.setenv("OUTER", "hello")
    server.script = [Answer(calls=[("greeting", {})]), lambda seen: seen.prompt]
    assert cli("run", "deep/w.yaml", "T").out == "HELLO\n"


def test_a_key_goes_to_its_own_server_and_is_neither_stored_nor_shown(cli, write, monkeypatch):
    monkeypatch.setenv("MY_KEY", "shared-secret-1")
    with Provider() as ours, Provider() as other:
        text = f"""
            flow: a -> b -> c -> d -> e
            model: m
            base_url: {ours.url}
            api_key_env: MY_KEY
            agents:
              a:
              b: {{model: larger}}
              c: {{api_key: own-secret-2}}
              d: {{base_url: "{other.url}"}}
              e: {{model: "{other.model}"}}
        """
        ran = cli("run", write("w.yaml", text), "T", "--json")
    assert ran.status == 0
    keys = [request.headers["authorization"] for request in ours.requests]
    assert keys == ["Bearer shared-secret-1", "Bearer shared-secret-1", "Bearer own-secret-2"]
    assert ["secret" in str(request.headers) for request in other.requests] == [False, False]
    assert "secret" not in ran.out + ran.err + cli("show", "last", "--json", "--full").out
    assert not any(b"secret" in path.read_bytes() for path in Path("home").glob("runs.db*") if path.is_file())


def test_a_key_for_another_provider_does_not_go_to_the_files_server(cli, write, monkeypatch):
    write("sub.yaml", "flow: b\nmodel: gpt-5.4-mini\napi_key: for-provider\nagents: {b: }")
    with Provider() as ours, Provider() as provider:
        monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
        text = f"""
            flow: a -> sub
            model: m
            base_url: {ours.url}
            agents: {{a: {{model: gpt-5.4-mini, api_key: for-provider}}}}
            steps: {{sub: sub.yaml}}
        """
        assert cli("run", write("w.yaml", text), "T").status == 0
    assert (len(ours.requests), len(provider.requests)) == (0, 2)


@pytest.mark.parametrize(
    "agent",
    [
        "{api_key: hush123, retries: many}",
        "{api_kye: hush123}",
        "{api_key: 'hush123}",
        "{api_key_env: sk-hush123}",
        "{api_key_env: AIza-hush123}",
        "{base_url: 'http://me:hush123@127.0.0.1:1/v1', retries: many}",
        "{options: {extra_headers: {Authorization: Bearer hush123}}, retries: many}",
    ],
)
def test_an_error_does_not_show_a_key_on_its_line(cli, write, agent):
    checked = cli("check", write("w.yaml", f"flow: a\nagents:\n  a: {agent}"))
    assert checked.status == 2
    assert "hush" not in checked.err


def test_the_schema_for_editors_agrees_with_the_check(cli, write):
    schema = cli("schema").json
    jsonschema.Draft202012Validator.check_schema(schema)
    assert cli("check", write("w.yaml", EVERYTHING)).status == 0
    jsonschema.validate(yaml.safe_load(EVERYTHING), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(EVERYTHING.replace("context", "contxt")), schema)
    assert set(schema["$defs"]["AgentSettings"]["properties"]) == {*Agent.model_fields, "api_key_env"} - {"name"}


@pytest.mark.parametrize("page", ["workflow-files.md", "mcp.md"])
def test_the_files_in_the_manual_are_sound(cli, write, page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text("utf-8")
    examples = re.findall(r"^```yaml\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert examples
    for example in examples:
        checked = cli("check", write("w.yaml", example))
        assert checked.status == 0, checked.err
