import sys
from pathlib import Path

CODE = """
    def touch(value: str) -> str:
        open("called", "w").close()
    def untyped(value):
        open("called", "w").close()
"""


def test_it_shows_the_prompt_that_a_run_sends(cli, write, server):
    write("w.yaml", "flow: a -> b\nagents: {a: {system_prompt: Be brief.}, b: }")
    shown = cli("run", "w.yaml", "T", "--dry-run", "--json").json
    assert (server.requests, Path("home").exists()) == ([], False)
    server.script = ["a's answer"]
    cli("run", "w.yaml", "T")
    assert [prompt["user"] for prompt in shown] == [request.prompt for request in server.requests]
    assert "── a ──\nsystem\n  │ Be brief.\nuser\n  │ T\n" in cli("run", "w.yaml", "T", "--dry-run").out


def test_it_reaches_every_agent_of_every_block_and_calls_nothing(cli, write):
    write("mine.py", CODE)
    write("sub.yaml", "flow: inner\nagents: {inner: }")
    text = """
        flow: |
          lister -> each(lister.files) { find } -> sort
          -> route(sort.kind) { bug => fix -> ok; question => ask -> route(ask) { y => yes; n => no }; else => other }
          -> loop(until=gate.passed, max=3) { writer -> gate } -> swarm(a, b) -> plan(lead, a)
          -> try { risky } else { fallback } -> sub
        model: gpt-5.4
        agents:
          find: {prompt: "Read {item.path}", tools: [{use: "mine:touch", approval: true}, {mcp: {command: no-such}}]}
          sort: {output: {type: object, properties: {kind: {enum: [Bug, question, praise]}}}, api_key_env: NOT_SET}
          fix:
          ask:
          yes:
          no:
          other:
          writer:
          a:
          b:
          lead:
          fallback:
        steps: {lister: "mine:untyped", gate: "mine:untyped", risky: "mine:touch", ok: approval, sub: sub.yaml}
        run: {max_calls: 1, cache: true}
    """
    dry = cli("run", write("w.yaml", text), "T", "--dry-run", "--json")
    assert dry.status == 0, dry.err
    steps = [prompt["step"] for prompt in dry.json]
    expected = "find find sort fix ask yes no other writer a b lead step1 lead fallback inner"
    assert sorted(steps) == sorted(expected.split())
    assert not Path("called").exists() and not Path("home").exists()


def test_it_names_the_agents_that_this_task_does_not_reach(cli, write):
    write("w.yaml", "flow: route(task) { x => a; y => b }\nagents: {a: , b: }")
    assert "Not reached: a." in cli("run", "w.yaml", "y", "--dry-run").err
    dry = cli("run", "w.yaml", "--tasks", write("t.txt", "x\nz\ny"), "--dry-run", "--json")
    assert [(prompt["line"], prompt["step"]) for prompt in dry.json] == [(1, "a"), (3, "b")]
    assert (dry.status, "line 2: " in dry.err, "Not reached" in dry.err) == (1, True, False)


def test_it_starts_no_mcp_server_of_an_imported_agent(cli, write):
    starts = [sys.executable, "-c", "open('called', 'w')"]
    write("mine.py", f"from flowgraph import *\nagent = Agent('a', tools=[MCPServer({starts!r})])")
    dry = cli("run", write("w.yaml", "flow: a\nsteps: {a: 'mine:agent'}"), "T", "--dry-run", "--json")
    assert (dry.status, len(dry.json), Path("called").exists()) == (0, 1, False)


def test_it_reaches_arms_whose_keys_hold_a_comma_or_are_the_word_else(cli, write):
    text = """
        flow: |
          sort -> route(sort.kind) { "late, again" => late; "else" => odd; else => other }
        agents:
          sort: {output: {type: object, properties: {kind: {enum: ["late, again", else, fine]}}}}
          late:
          odd:
          other:
    """
    shown = cli("run", write("w.yaml", text), "T", "--dry-run", "--json").json
    assert [prompt["step"] for prompt in shown] == ["sort", "late", "odd", "other"]


def test_a_made_up_plan_uses_the_workers_whatever_their_names_and_descriptions(cli, write):
    write("w.yaml", "flow: 'plan(lead, \"a: b\", c)'\nagents: {lead: , 'a: b': , c: {description: \"Do:\\n- x: y\"}}")
    dry = cli("run", "w.yaml", "T", "--dry-run", "--json")
    assert (dry.status, [prompt["step"] for prompt in dry.json]) == (0, ["lead", "step1", "step2", "lead"])
