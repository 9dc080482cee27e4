"""Redraws viz/gallery. The runs are answered by a scripted model in virtual time, so their figures are made up.

python scripts/draw_gallery.py [FOLDER] [--format png] [--theme dark]
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from flowgraph import Agent, Approval, Flow, PhasedFanOutWorkflow, Result, Swarm
from flowgraph.models import Request
from flowgraph.render.diagram import Drawable
from flowgraph.testing import ScriptedModel, call_tool, handoff, http_status, virtual_time


class Ticket(BaseModel):
    kind: Literal["bug", "question", "other"]


class Files(BaseModel):
    files: list[str]


class Bugs(BaseModel):
    bugs: list[str]


class Verdict(BaseModel):
    approved: bool


def search_logs(query: str) -> str:
    """Search the service's logs."""
    return "502 from the payments gateway since 09:14"


def publish(text: Any) -> str:
    return "published"


def agents(*names: str, **settings: Any) -> list[Agent]:
    return [Agent(name=name, system_prompt=f"You are the team's {name}.", **settings) for name in names]


def support_flow() -> Flow:
    text = """
        classify -> route(classify.kind) {
            bug => locate -> each(locate.files) { patch }
            question => try { search } else { recall }
            else => pass
        } -> loop(until=critic.approved, max=3) { writer -> critic } -> sign_off -> publish
    """
    typed = [Agent(name="classify", output=Ticket), Agent(name="locate", output=Files)]
    typed.append(Agent(name="critic", output=Verdict))
    return Flow(text, [*typed, *agents("patch", "search", "recall", "writer"), Approval("sign_off"), publish])


def support_run() -> Result:
    script = {
        "classify": {"kind": "bug"},
        "locate": {"files": [f"src/part_{number}.py" for number in range(12)]},
        "critic": [{"approved": False}, {"approved": True}],
    }
    model = ScriptedModel(script, latency=lambda request: 0.9 + 0.21 * sum(request.path), cost=0.0021)
    with tempfile.TemporaryDirectory() as folder:
        return support_flow().run("Checkout fails with a 502.", model=model, store=Path(folder, "runs.db"))


def audit_flow() -> Flow:
    text = "lister -> each(lister.files, on_error=skip) { find } -> each(find.bugs) { verify -> fix } -> report"
    typed = [Agent(name="lister", output=Files), Agent(name="find", output=Bugs)]
    return Flow(text, [*typed, *agents("verify", "fix", "report")])


def wide_run() -> Result:
    def find(request: Request) -> Any:
        if request.path[0] % 450 == 17:
            return http_status(400)
        return {"bugs": ["unchecked index"] * (request.path[0] % 100 == 3)}

    script = {"lister": {"files": [f"src/m{number}.py" for number in range(3000)]}, "find": find}
    model = ScriptedModel(script, latency=lambda request: 0.8 + sum(request.path) * 7 % 23 / 10, cost=0.0004)
    return audit_flow().run("Audit the repository.", model=model, concurrency=200)


def incident_swarm() -> Swarm:
    script = {
        "triage": [handoff("logs", "Find the first error."), "The gateway's certificate expired."],
        "logs": [call_tool("search_logs", query="502"), handoff("metrics", "Check the gateway from 09:14.")],
        "metrics": handoff("triage", "TLS handshakes fail."),
    }
    model = ScriptedModel(script, latency={"triage": 1.1, "logs": 1.6, "metrics": 2.3}, cost=0.003)
    team = agents("triage", "metrics", "database", model=model) + agents("logs", model=model, tools=[search_logs])
    return Swarm(team, max_handoffs=10)


def planned() -> PhasedFanOutWorkflow:
    def step(id: str, agent: str, prompt: str, **more: Any) -> dict[str, Any]:
        return {"id": id, "agent": agent, "prompt": prompt, **more}

    listing = step("sources", "reader", "List sources on {task}", output_schema=Files.model_json_schema())
    reading = step("notes", "reader", "Summarize {item}", for_each="sources.files")
    checks = [step("facts", "checker", "Check {notes}"), step("gaps", "checker", "What do {notes} miss?")]
    phases = [("Gather", [listing]), ("Read", [reading]), ("Check", checks)]
    plan = {"phases": [{"title": title, "steps": steps} for title, steps in phases]}
    model = ScriptedModel({"lead": [plan, "Done."], "reader": [{"files": list("abcdef")}, "Notes."]})
    workflow = PhasedFanOutWorkflow(model, agents=agents("reader", "checker"))
    workflow.run("heat pumps")
    return workflow


def pictures() -> Iterator[tuple[str, Drawable | None, dict[str, Any]]]:
    team = agents("researcher", "writer", "reviewer", "editor")
    diamond = Flow("researcher -> writer, reviewer -> editor", team)
    model = ScriptedModel(latency={"researcher": 2.4, "writer": 3.1, "reviewer": 1.7, "editor": 1.2}, cost=0.004)
    readers = [*agents("outline", "draft", "editor"), *agents("title", context=["outline"])]
    yield "readme", diamond, {}
    yield "blocks", support_flow(), {}
    yield "waits", Flow("outline -> draft -> title -> editor", readers), {"waits": True}
    yield "pipeline", audit_flow(), {"waits": True}
    yield "swarm", incident_swarm(), {}
    yield "plan", planned().last_plan, {}
    yield "run", diamond.run("Explain heat pumps.", model=model), {}
    yield "run-blocks", support_run(), {}
    yield "run-swarm", incident_swarm().run("Checkout is down."), {}
    yield "run-wide", wide_run(), {}


def main() -> None:
    parser = argparse.ArgumentParser(description="Redraw the gallery.")
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).parents[1] / "viz" / "gallery")
    parser.add_argument("--format", default="svg")
    parser.add_argument("--theme", default="auto")
    chosen = parser.parse_args()
    chosen.folder.mkdir(parents=True, exist_ok=True)
    with virtual_time():
        for name, drawable, options in pictures():
            assert drawable
            print(drawable.draw(chosen.folder / f"{name}.{chosen.format}", theme=chosen.theme, **options))


if __name__ == "__main__":
    main()
