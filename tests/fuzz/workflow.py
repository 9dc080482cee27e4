"""Fuzzes the workflow loader with atheris. Only `InputError` may come out.

python tests/fuzz/workflow.py -max_total_time=600
"""

import os
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["flowgraph"]):
    from flowgraph import Flow
    from flowgraph.workflow.inputs import InputError
    from flowgraph.workflow.loader import Loader
    from flowgraph.workflow.settings import json_schema

SEEDS = [
    "flow: a -> b, c -> n\nagents:\n  a: {tools: ['m:f', b]}\n  b:\n  c: {context: [task, a]}\nsteps: {n: 'm:n'}",
    """flow: |
  a -> each(a.x, on_error=skip) { b } -> route(a.k) { u => ok; else => sub }
  loop(until=a.f, max=2) { a }
agents:
  a: &a
    output: {type: object, properties: {x: {type: array, items: {$ref: '#'}}, k: {enum: [u, 1]}, f: {type: boolean}}}
  b:
    <<: [*a]
    prompt: "See\\t{item.k}
      and {task}"
steps:
  ok: {use: approval, on_reject: continue}
  sub: sub.yaml
""",
    """name: n
flow: >-
  swarm(a, b) -> plan(a, b)
  -> try { a } else { s }
api_key_env: KEY
rate_limit: {rpm: 5}
agents:
  a: {base_url: 'http://127.0.0.1:1/v1', api_key: k, temperature: 0.5, options: {seed: 1}, output: 'm:V'}
  b:
    tools:
      - {use: 'm:f', approval: 'm:g', name: t, pure: true}
      - mcp: {command: [p, q], env: {A: '${B}'}, approval: [x]}
      - sub.yaml
steps: {s: {use: 'm:s', retries: 1}}
run: {max_cost: 1, targets: [s]}
""",
]
MARKS = ["&a ", "*a", "<<: ", "!!str ", "---\\x0a", ": |\\x0a  ", "null", "true", "[]", "{}", "? ", "$defs", "anyOf"]


def load(data):
    Path("w.yaml").write_bytes(data)
    try:
        flow = Loader(Flow, imports=False, runs=False).load(Path("w.yaml")).flow
    except InputError:
        return
    flow.explain()


if __name__ == "__main__":
    findings = f"-artifact_prefix={Path.cwd()}/"
    os.chdir(tempfile.mkdtemp(prefix="flowgraph-fuzz-"))
    Path("sub.yaml").write_text("flow: z\nagents: {z: }")
    Path("corpus").mkdir()
    for number, seed in enumerate(SEEDS):
        Path("corpus", str(number)).write_text(seed)
    settings = {name for part in json_schema()["$defs"].values() for name in part["properties"]}
    Path("words").write_text("".join(f'"{word}"\n' for word in [*MARKS, *(f"{name}: " for name in settings)]))
    atheris.Setup([sys.argv[0], findings, "-dict=words", "-timeout=20", *sys.argv[1:], "corpus"], load)
    atheris.Fuzz()
