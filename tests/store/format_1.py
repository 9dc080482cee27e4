"""The flow whose runs are in format_1.db, and the script that wrote that file.

    PYTHONPATH=tests python -m store.format_1

Once format 1 is released, never write the file again: it stands for the stores that users have. Its keys cover the
source of the functions here, and the wording of flowgraph's own prompts.
"""

import datetime as dt
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from flowgraph import Agent, Approval, Context, Flow, tool
from flowgraph.testing import ScriptedModel, call_tool, handoff

FILE = Path(__file__).with_suffix(".db")
TASK = {"notes": "Stock is low. " * 50, "parts": ["bolt", "nut", "bolt", "gear"]}
PLAN = {"phases": [{"title": "Check", "steps": [{"id": "check", "agent": "expert", "prompt": "Check {task}"}]}]}


@dataclass
class Quote:
    part: str
    due: dt.date


def build(work):
    """Each function, tool and model call adds its name to `work`."""

    def quote(part) -> Quote:
        work.append("quote")
        if part == "gear":
            raise LookupError("no gears")
        return Quote(part, dt.date(2026, 3, 1))

    def stock(part: str) -> int:
        """How many there are."""
        work.append("stock")
        return 3

    @tool(approval=True)
    def reserve(part: str) -> str:
        """Put some aside."""
        work.append("reserve")
        return "reserved"

    def order(*, quote, context: Context):
        work.append("order")
        return {"due": [found and found.due.isoformat() for found in quote], "key": context.key}

    def reply(request):
        work.append(request.agent)
        if request.agent == "buyer" and len(request.messages) == 1:
            return call_tool("stock", part="bolt") + call_tool("reserve", part="bolt")
        if request.agent == "triage":
            return handoff("expert", "Yours.")
        return PLAN if request.schema else f"{request.agent} is done"

    model = ScriptedModel(reply)
    team = [Agent(name=name, model=model) for name in ("triage", "expert", "lead")]
    buyer = Agent(name="buyer", model=model, tools=[stock, reserve])
    text = """
        each(task.parts, on_error=skip) { quote } -> buyer -> swarm(triage, expert) -> plan(lead, expert)
        -> loop(max=2) { review } -> sign -> order
    """
    review = Flow("expert", team, name="review")
    return Flow(text, [quote, buyer, *team, review, Approval("sign"), order]), Flow("expert", team)


def write():
    flow, small = build([])
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "runs.db")
        flow.run(TASK, store=store, run_id="paused")
        flow.resume("paused", store, {"reserve": True})
        small.map(["one", "two"], store=store, run_id="batch", cache=True)
        shutil.copy(store, FILE)


if __name__ == "__main__":
    write()
