"""`--dry-run`: the real scheduler, with made-up replies in place of models and functions.

A made-up value is shaped to what the flow reads of it, and the flow is gone through again for each arm of a route or
a try that still hides an agent. Approvals are granted, in a store that is thrown away.
"""

from __future__ import annotations

import json
import tempfile
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from flowgraph.blocks.example_replies import example_reply
from flowgraph.blocks.handoff import HandoffTool
from flowgraph.cli import terminal
from flowgraph.cli.exits import DONE, FAILED
from flowgraph.cli.rows import Row, Rows
from flowgraph.compiler.examples import example_of
from flowgraph.compiler.graph import Body, Node, Reference
from flowgraph.compiler.schemas import Shape
from flowgraph.flow import Flow
from flowgraph.models import Model, ModelError, OnToken, Reply, Request
from flowgraph.render.text import counted, one_line
from flowgraph.runs.result import RunError, SetupError
from flowgraph.runtime.events import with_path
from flowgraph.runtime.executors import Pretender, Resources
from flowgraph.runtime.scheduler import Job, current_job
from flowgraph.runtime.usage import Usage
from flowgraph.values.text import to_json, to_text

_MOST_TROUBLES = 10

Adjustment = Callable[[Any, Shape], Any]  # changes a made-up value so that the flow can go on with it


@dataclass(frozen=True)
class Prompt:
    line: int
    step: str
    path: tuple[int, ...]
    system: str
    user: str
    tools: list[str]
    schema: dict[str, Any] | None


class _Rehearsal(Model, Pretender):
    """Both the model and the executor of a dry run."""

    name = "dry-run"

    def __init__(self, body: Body, line: int) -> None:
        self.prompts: list[Prompt] = []
        self.reached: set[Node] = set()
        self._line = line
        self._nodes = dict.fromkeys(_nodes(body))
        self._failing: set[Node] = set()
        self._tries: Counter[Body] = Counter()
        self._earlier: set[Node] = set()
        self._adjustments: dict[str, list[tuple[Sequence[str], Adjustment]]] = {}

    @property
    def unreached(self) -> list[Node]:
        return [node for node in self._nodes if node.step.kind == "agent" and node not in self.reached]

    def begin_pass(self) -> bool:
        """Choose the arms to take, and say whether one of them may show something new."""
        self._earlier, self._adjustments, self._failing = set(self.reached), defaultdict(list), set()
        hidden, worthwhile = set(self.unreached), False
        for node in self._nodes:
            adjust: Adjustment = _unchanged
            if node.step.kind in ("route", "try"):
                steerable = all(reference.kind != "task" for reference in node.references.values())
                promising = [arm for arm in node.step.arms if steerable and hidden.intersection(_nodes(arm))]
                arm = min(promising or node.step.arms[:1], key=self._tries.__getitem__)
                self._tries[arm] += 1
                worthwhile |= bool(promising) and self._tries[arm] <= 1 + sum(len(n.step.arms) for n in _nodes(arm))
                if node.step.kind == "route":
                    adjust = partial(_matching, arm, node.step.arms)
                elif arm is not node.step.arms[0]:
                    self._failing.update(_nodes(node.step.arms[0]))
            elif node.step.fans_out:
                adjust = partial(self._listed, node)
            references: list[Reference] = [*node.references.values()]
            if condition := getattr(node.step, "condition", None):
                references, adjust = [condition], lambda *_: True
            for reference in references:
                if reference.kind != "task":
                    self._adjustments[reference.name].append((reference.fields, adjust))
        return worthwhile

    def _listed(self, each: Node, value: Any, shape: Shape) -> Any:
        source = each.step.source
        if source and source.node and source.node.step.fans_out and not source.fields:
            return value  # it is one item of the list that a fan-out makes
        if isinstance(value, int):
            return value
        items = value if isinstance(value, list) else [f"{value}, item {number}" for number in (1, 2)]
        return [self._shaped(each.step.arms[0].item_name or "", item, shape.item()) for item in items]

    def _shaped(self, name: str, value: Any, shape: Shape) -> Any:
        adjustments = self._adjustments.pop(name, [])  # nested fan-outs may both call their item `item`
        for fields, adjust in adjustments:
            value = _adjusted(value, shape, fields, adjust, name)
        self._adjustments[name] = adjustments
        return value

    def _written_node(self, job: Job) -> Node:
        """A plan's steps are new in each pass, so they count as the plan."""
        while job.node not in self._nodes and job.frame.owner:
            job = job.frame.owner
        if job.node in self._failing:
            raise ModelError("made to fail, to show what follows a failure")
        return job.node

    async def call(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], resources: Resources
    ) -> Any:
        node = _job().node
        self._written_node(_job())
        value: Any = f"{node.name}'s output"
        if schema := node.step.schema:
            with suppress(ValueError):
                value = example_of(schema, value)
        return self._shaped(node.name, value, Shape.of(schema))

    async def complete(self, request: Request, on_token: OnToken | None) -> Reply:
        job = _job()
        node = self._written_node(job)
        if node not in self._earlier and all(message["role"] != "assistant" for message in request.messages):
            system = "".join(m["content"] for m in request.messages if m["role"] == "system")
            tools = [tool.name for tool in request.tools]
            self.prompts.append(
                Prompt(self._line, request.step, request.path, system, request.prompt, tools, request.schema)
            )
        self.reached.add(node)
        if call := _handoff(request, job):
            return Reply({"role": "assistant", "content": None, "tool_calls": [call]}, Usage(calls=1), "tool_calls")
        text = example_reply(request)
        if request.schema is not None:
            text = to_json(self._shaped(request.step, json.loads(text), Shape.of(request.schema)))
        else:
            text = to_text(self._shaped(request.step, text, Shape()))
        return Reply({"role": "assistant", "content": text}, Usage(calls=1))


def _job() -> Job:
    job = current_job.get()
    assert job, "models and executors are called inside a step"
    return job


def _nodes(body: Body) -> Iterator[Node]:
    for node in body.nodes:
        yield node
        for inner in node.step.bodies:
            yield from _nodes(inner)


def _unchanged(value: Any, shape: Shape) -> Any:
    return value


def _adjusted(value: Any, shape: Shape, fields: Sequence[str], adjust: Adjustment, name: str) -> Any:
    if not fields:
        return adjust(value, shape)
    field = fields[0]
    if isinstance(value, list) or (shape.fields is not None and field not in shape.fields):
        return value
    holder = value if isinstance(value, dict) else {}
    inner = holder.get(field, f"{name}.{field}")
    return holder | {field: _adjusted(inner, shape.field(field), fields[1:], adjust, f"{name}.{field}")}


def _matching(arm: Body, arms: Sequence[Body], value: Any, shape: Shape) -> Any:
    """A value that leads a route into `arm`, and that the schema allows."""
    key = arm.keys[0].text
    if key == "else" and not arm.keys[0].quoted:
        taken = {word.text.casefold() for other in arms for word in other.keys}
        return next((choice for choice in shape.choices or () if to_text(choice).casefold() not in taken), value)
    if not shape.allows("string") and key.isdecimal():
        return int(key)
    return next((choice for choice in shape.choices or () if to_text(choice).casefold() == key.casefold()), key)


def _handoff(request: Request, job: Job) -> dict[str, Any] | None:
    """In a swarm, the call that passes the turn to a member who has had none."""
    for tool in request.tools:
        if tool.name == HandoffTool.name and (swarm := job.frame.owner):
            spoken = {frame.jobs[0].node.name for frame in swarm.frames}
            for member in tool.parameters["properties"]["agent_name"]["enum"]:
                if member not in spoken:
                    arguments = to_json({"agent_name": member, "message": f"{request.agent}'s message"})
                    return {"id": "call", "type": "function", "function": {"name": tool.name, "arguments": arguments}}
    return None


def _go_through(flow: Flow, task: Any, rehearsal: _Rehearsal, options: dict[str, Any]) -> str | None:
    """One pass, and why it ended early if it did."""
    with tempfile.TemporaryDirectory() as folder:
        options = options | {"model": rehearsal, "executor": rehearsal, "store": Path(folder, "runs.db")}
        try:
            result = flow.run(task, **options)
            while result.pending:
                answers = {request.id: True for request in result.pending}
                result = flow.resume(result.run_id, answers=answers, **options)
        except SetupError:
            raise
        except RunError as error:
            return error.result.error
    return None


def show_prompts(flow: Flow, rows: Rows | Sequence[Row], options: dict[str, Any], as_json: bool) -> int:
    # One step at a time and as written, so that the prompts come in the order of the text.
    options = {name: options[name] for name in ("images", "targets") if name in options}
    options |= {"concurrency": 1, "optimize": False}
    count = 0
    last_entry = ""  # of the JSON list, held back until it is known whether a comma follows it
    troubles: dict[str, None] = {}
    unreached = {node for node in _nodes(flow.body) if node.step.kind == "agent"}
    for row in rows:
        rehearsal = _Rehearsal(flow.body, row.line)
        rehearsal.begin_pass()
        while not (trouble := row.fault or _go_through(flow, row.task, rehearsal, options)):
            if not rehearsal.begin_pass():
                break
        if trouble and len(troubles) < _MOST_TROUBLES:
            troubles[f"line {row.line}: " * (len(rows) > 1) + trouble] = None
        unreached -= rehearsal.reached
        for prompt in rehearsal.prompts:  # printed row by row, so that a large file needs no more memory
            if as_json:
                terminal.answer(f"{last_entry}," if count else "[")
                last_entry = textwrap.indent(terminal.as_json_text(asdict(prompt)), "  ")
            else:
                terminal.answer("\n" * bool(count) + _described(prompt, with_line=len(rows) > 1))
            count += 1
    if as_json:
        terminal.answer(f"{last_entry}\n]" if count else "[]")
    terminal.say(f"\nDry run: {counted(count, 'prompt')}, with made-up replies. Nothing was called or stored.")
    if unreached:
        terminal.say(f"Not reached: {', '.join(sorted({node.name for node in unreached}))}.")
    for trouble in troubles:
        terminal.say(f"Ended early: {trouble}")
    return FAILED if troubles else DONE


def _described(prompt: Prompt, with_line: bool) -> str:
    title = f"line {prompt.line}: " * with_line + one_line(with_path(prompt.step, prompt.path))
    parts = {"system": prompt.system, "user": prompt.user, "tools": ", ".join(prompt.tools)}
    parts["output schema"] = "" if prompt.schema is None else to_json(prompt.schema)
    return "\n".join(
        [f"── {title} ──", *(f"{part}\n{terminal.indented(text)}" for part, text in parts.items() if text)]
    )
