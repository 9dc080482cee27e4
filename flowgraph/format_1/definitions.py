"""What 0.1 took for the definition of a step or a tool, and how it described a tool to a model."""

import inspect
from functools import lru_cache, partial
from types import CodeType
from typing import Annotated, Any

import docstring_parser
from pydantic import ConfigDict, Field, create_model
from pydantic.json_schema import GenerateJsonSchema

from flowgraph.agents.agent_step import AgentStep
from flowgraph.agents.tools import FlowTool, FunctionTool, Tool, ToolSource
from flowgraph.blocks.plan import PlanBlock
from flowgraph.compiler.graph import Body, Step
from flowgraph.format_1.values import digest
from flowgraph.integrations.frameworks.base import ForeignStep
from flowgraph.steps.function import FunctionStep
from flowgraph.steps.signature import UserFunction

_SETTINGS = ("system_prompt", "prompt", "context", "temperature", "max_tokens", "options")
HANDOFF = "handoff_to_agent"


def step_definition(step: Step) -> Any:
    if isinstance(step, FunctionStep):
        return function_definition(step.user)
    if isinstance(step, ForeignStep):
        return digest(step.adapter.name, step.adapter.settings).hex()
    if isinstance(step, PlanBlock):
        return [step.head, *map(step_definition, (step.lead, *step.team.workers.values()))]
    if not isinstance(step, AgentStep):
        return [step.kind, step.head, *map(_body_definition, step.bodies)]
    agent = step.agent
    dumped = agent.model_dump(include=set(_SETTINGS))
    tools = [*map(tool_definition, step.tools.values())]
    tools += [source.definition for source in agent.tools if isinstance(source, ToolSource)]
    model = getattr(agent.model, "name", agent.model)
    return digest({name: dumped[name] for name in _SETTINGS}, model, agent.max_loops, step.schema, tools).hex()


def _body_definition(body: Body) -> Any:
    return [(node.name, [parent.index for parent in node.parents], step_definition(node.step)) for node in body.nodes]


def tool_definition(tool: Tool) -> str:
    if isinstance(tool, FunctionTool):
        return function_definition(tool.user)
    return digest(tool.name, _body_definition(tool.program.body)).hex() if isinstance(tool, FlowTool) else tool.name


def function_definition(user: UserFunction) -> str:
    code, function = getattr(user.defined, "__code__", None), inspect.unwrap(user.function)
    given = (*function.args, *function.keywords.values()) if isinstance(function, partial) else ()
    bound = [value for value in given if isinstance(value, str | int | float | list | dict | tuple)]
    return digest(user.name, _source(code, code.co_filename) if code else "", bound, user.marks.version).hex()


@lru_cache(maxsize=4096)
def _source(code: CodeType, file: str) -> str:
    """`file` is for the cache alone, since code from two files can be equal and yet have other comments."""
    try:
        return inspect.getsource(code)
    except OSError:  # typed at a prompt, or made by `exec`
        constants = [_source(part, file) if isinstance(part, CodeType) else part for part in code.co_consts]
        return digest(code.co_code.hex(), code.co_names, constants).hex()


def described(tool: FunctionTool | FlowTool) -> tuple[str, dict[str, Any]]:
    """Its description and the schema of its parameters."""
    if isinstance(tool, FunctionTool):
        return _described_function(tool.user)
    name, description = tool.described
    request = {"type": "string", "description": "The task, with all that is needed to do it."}
    parameters = {"type": "object", "properties": {"request": request}, "required": ["request"]}
    return description or f"Put a request to {name}.", parameters


def described_handoff(others: dict[str, str]) -> tuple[str, dict[str, Any]]:
    listed = "".join(f"\n- {name}" + (f": {about}" if about else "") for name, about in others.items())
    properties = {
        "agent_name": {"type": "string", "enum": list(others)},
        "message": {"type": "string", "description": "What they should do."},
        "context": {"type": "object", "description": "Facts to share."},
    }
    description = f"Pass the task to a teammate, which ends your turn. To finish the task, answer instead.{listed}"
    return description, {"type": "object", "properties": properties, "required": ["agent_name", "message"]}


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _described_function(user: UserFunction) -> tuple[str, dict[str, Any]]:
    function = user.function
    docstring = docstring_parser.parse(inspect.getdoc(getattr(function, "func", function)) or "")
    about = {parameter.arg_name: parameter.description for parameter in docstring.params}
    fixed = {*user.context_names, *getattr(function, "keywords", ())}
    fields: dict[str, Any] = {}
    for name, parameter in user.signature.parameters.items():
        if name not in fixed and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            told: dict[str, Any] = {"description": about[name]} if about.get(name) else {}
            annotation: Any = Annotated[user.resolve(parameter.annotation), Field(alias=name, **told)]
            fields[f"p{len(fields)}"] = (annotation, ... if parameter.default is parameter.empty else parameter.default)
    model = create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)
    parameters = model.model_json_schema(schema_generator=_WithoutTitles)
    del parameters["title"]
    return (docstring.description or "").strip(), parameters
