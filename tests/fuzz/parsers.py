"""Coverage-guided fuzzing: `python tests/fuzz/parsers.py flow|template|plan -max_total_time=600` (needs atheris).

Only flowgraph's own errors may come out.
"""

import contextlib
import json
import sys

import atheris

with atheris.instrument_imports(include=["flowgraph"]):
    from flowgraph import Agent, Flow, FlowError
    from flowgraph.agents.output import Output
    from flowgraph.blocks.plan_compiler import Team, compile_plan
    from flowgraph.blocks.plan_data import Plan
    from flowgraph.models import InvalidReply
    from flowgraph.syntax import format_flow, parse
    from flowgraph.testing import ScriptedModel

SCHEMA = {"type": "object", "properties": {"xs": {"type": "array"}, "ok": {"type": "boolean"}}}
STEPS = {"a": Agent(name="a", output=SCHEMA), "b": Agent(name="b"), "c": lambda value: value}
FLOW_PIECES = [
    *"abc(){},;:='\"#.\n 1", "->", " -> ", "=>", "each(", "route(", "loop(max=2", "try{", "}else{", "swarm(", "plan(",
    "){", "pass", "task", "item", "else", "a.xs", "a.ok", "until=", "max=", "as=", "flatten=true", "on_error=skip",
]  # fmt: skip
NAMES = ["a", "b", "c", "task", "item", "a.xs", "b.xs", "a.ok", "", "pass", "1", "a b", "{a}"]
SCHEMA_KEYS = ["type", "properties", "items", "anyOf", "oneOf", "$ref", "$defs", "enum", "const", "xs", "required"]
SCHEMA_WORDS = ["object", "array", "string", "null", "#", "#/$defs/xs", "#/properties/xs", "xs", True, False, None, 1]
TEAM = Team({"a": STEPS["a"].as_step(), "c": Flow("c", STEPS).as_step()}, STEPS["b"], None, 2, None)
PLAN = Output(Plan)


def text_of(data, pieces):
    """Bytes that are mostly whole words reach far more of a parser than bytes alone."""
    if data[:1] == b"\xff":
        return data[1:].decode(errors="replace")
    return "".join(pieces[byte % len(pieces)] if byte < 224 else chr(byte * 37 % 0x2100) for byte in data)


def flow(data):
    with contextlib.suppress(FlowError):
        tree = parse(text_of(data, FLOW_PIECES))
        assert parse(format_flow(tree)) == tree
        Flow(tree, STEPS).explain()


def template(data):
    prompt = text_of(data, [*"{}{}{}. \n\\", "task", "c", "item", "xs", "0", "__class__"])
    with contextlib.suppress(FlowError):
        flow = Flow("c -> each(1) { b }", STEPS | {"b": Agent(name="b", prompt=prompt)})
        [result] = flow.map([{"xs": [1]}], model=ScriptedModel())
        assert result.status == "completed" or "cannot be read" in result.error


def plan(data):
    source = atheris.FuzzedDataProvider(data)

    def some(make, most=3):
        return [make() for _ in range(source.ConsumeIntInRange(0, most))]

    def name():
        return source.PickValueInList([*NAMES, None]) or source.ConsumeUnicode(3)

    def schema(depth=0):
        kind = source.ConsumeIntInRange(0, 2) if depth < 4 else 0
        if kind == 1:
            return some(lambda: schema(depth + 1))
        if kind == 2 or not depth:
            return dict(some(lambda: (source.PickValueInList(SCHEMA_KEYS), schema(depth + 1))))
        return source.PickValueInList(SCHEMA_WORDS)

    def step():
        more = dict(some(lambda: ("for_each", name()), 1) + some(lambda: ("output_schema", schema()), 1))
        return {"id": name(), "agent": name(), "prompt": f"{{{name()}}}", **more}

    written = {
        "inline_agents": some(lambda: {"name": name(), "system_prompt": name()}, 1),
        "phases": some(lambda: {"title": "t", "steps": [step(), *some(step, 1)]}),
        "return_steps": some(name, 1),
    }
    with contextlib.suppress(InvalidReply):
        compile_plan(
            PLAN.read(source.ConsumeUnicode(4) + json.dumps(written) + source.ConsumeUnicode(4)), TEAM, "a task"
        )


if __name__ == "__main__":
    atheris.Setup([sys.argv[0], *sys.argv[2:]], {"flow": flow, "template": template, "plan": plan}[sys.argv[1]])
    atheris.Fuzz()
