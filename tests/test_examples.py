import runpy
from pathlib import Path

from flowgraph.testing import ScriptedModel, call_tool, handoff
from helpers import schema

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(name, script, capsys, *args, **options):
    model = ScriptedModel(script)
    runpy.run_path(str(EXAMPLES / name))["main"](*args, model=model, **options)
    return capsys.readouterr().out, model


def test_content_pipeline(capsys):
    printed, model = run("content_pipeline.py", {"Newsletter": "the email", "Editor": "final copy"}, capsys)
    assert printed.endswith("final copy\n")
    assert "the email" in model.prompts("Editor")[0]


def test_bug_hunt(capsys):
    def find(request):
        found = [{"line": 3, "claim": "true claim"}, {"line": 4, "claim": "false claim"}]
        return {"bugs": found if request.prompt.splitlines()[0].endswith("nested.py") else []}

    script = {"find": find, "verify": lambda request: {"reason": "", "real": "true claim" in request.prompt}}
    printed, model = run("bug_hunt.py", script, capsys)
    assert "nested.py:3: true claim\n1 of 2 findings confirmed" in printed
    assert len(model.prompts("find")) == len(list(EXAMPLES.rglob("*.py")))
    assert [("bakery" in prompt, "Tidewatch" in prompt) for prompt in model.prompts("verify")] == [(True, False)] * 2


def test_contract_check(capsys):
    split = {"id": "split", "agent": "clerk", "prompt": "{task}", "output_schema": schema(clauses=list)}
    judge = {"id": "judge", "agent": "counsel", "prompt": "{item}", "for_each": "split.clauses"}
    plan = {"phases": [{"title": "Read", "steps": [split]}, {"title": "Judge", "steps": [judge]}]}
    printed, model = run(
        "contract_check.py", {"lead": [plan, "Do not sign."], "clerk": {"clauses": ["1", "2"]}}, capsys
    )
    assert printed.startswith("Read: split\nJudge: judge\n3 workers") and printed.endswith("Do not sign.\n")
    assert model.prompts("counsel") == ["1", "2"]


def test_incident_swarm(capsys):
    script = {
        "triage": [handoff("logs", "look"), "Roll back."],
        "logs": [call_tool("read_logs", service="checkout"), handoff("triage", "found it")],
    }
    printed, model = run("incident_swarm.py", script, capsys)
    assert printed == "triage -> logs: look\nlogs -> triage: found it\n\ncompleted: Roll back.\n"
    assert "build 418" in model.prompts("triage")[1]


def test_nested(capsys):
    plan = {"phases": [{"title": "Look", "steps": [{"id": "cost", "agent": "analyst", "prompt": "Cost of {task}"}]}]}
    script = {"adviser": [call_tool("study", request="Sundays"), handoff("sceptic")], "lead": [plan, "It pays."]}
    printed, model = run("nested.py", script, capsys, concurrency=1)
    assert printed.startswith("memo's answer\n\n8 calls")
    assert model.prompts("analyst") == ["Cost of Sundays"]
    assert "It pays." in model.prompts("sceptic")[0]
