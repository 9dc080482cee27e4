"""Tools: typed functions, and agents and flows that take a request."""

import inspect
import json
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from flowgraph.agents.output import complaints
from flowgraph.common import plugins
from flowgraph.compiler.graph import Schema
from flowgraph.durable.work import Work
from flowgraph.runs.launch import Program
from flowgraph.runtime.executors import is_async, on_thread
from flowgraph.runtime.options import Options
from flowgraph.runtime.run import Run
from flowgraph.runtime.scheduler import Job, prepare_steps
from flowgraph.steps.approval import require_store
from flowgraph.steps.signature import UserFunction
from flowgraph.values.digests import digest


class ToolError(Exception):
    """Raise it in a tool to tell the model what went wrong. Of any other exception it learns only the type."""


class Tool(ABC):
    name: str
    description: str
    parameters: Schema
    pure = False
    calls_models = False
    ends_turn = False  # it runs after the reply's other calls, and the agent is not asked again

    @property
    def definition(self) -> str:
        """A stored result is used again only while this is the same."""
        return self.name

    @property
    def constants(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def described(self) -> Any:
        """What the user tells the model of it, without any wording of flowgraph's."""
        return [self.name, self.description, self.parameters]

    def names(self) -> Iterable[str]:
        """Its own, and those of the steps inside it."""
        return [self.name]

    def prepare(self, run: Run) -> None:  # noqa: B027
        """Raise if the tool cannot work in this run."""

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments as `call` takes them. Raise `ToolError` if they are wrong."""
        return arguments

    async def needs_approval(self, arguments: dict[str, Any]) -> bool:
        return False

    @abstractmethod
    async def call(self, job: Job, arguments: dict[str, Any], use: Work[Any]) -> Any:
        """`use` is this call as the run stores it."""


class ToolSource(ABC):
    """Tools that are known only once a run is under way."""

    pure = False
    calls_models = False

    @property
    @abstractmethod
    def definition(self) -> str: ...

    @abstractmethod
    def prepare(self, run: Run) -> None:
        """Raise if the tools cannot work in this run."""

    @abstractmethod
    async def tools(self, job: Job) -> list[Tool]: ...


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # they repeat the names, at a token each on every call


class FunctionTool(Tool):
    def __init__(self, function: Callable[..., Any]) -> None:
        import docstring_parser

        user = self.user = UserFunction(function)
        self.name, self.pure = user.name, user.marks.pure and not user.marks.approval
        docstring = docstring_parser.parse(inspect.getdoc(getattr(function, "func", function)) or "")
        self.description = (docstring.description or "").strip()
        described = {parameter.arg_name: parameter.description for parameter in docstring.params}
        fixed = {*user.context_names, *getattr(function, "keywords", ())}  # a `partial` keeps its arguments from models
        self._names = [
            name
            for name, parameter in user.signature.parameters.items()
            if name not in fixed and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        fields: dict[str, Any] = {}
        for number, name in enumerate(self._names):
            parameter = user.signature.parameters[name]
            default = ... if parameter.default is parameter.empty else parameter.default
            told: dict[str, Any] = {"description": described[name]} if described.get(name) else {}
            # Under an alias, since pydantic reserves names such as `schema` and `copy`. The default may be a `Field`.
            fields[f"p{number}"] = (Annotated[user.resolve(parameter.annotation), Field(alias=name, **told)], default)
        try:
            self._model: type[BaseModel] = create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)
            self.parameters = self._model.model_json_schema(schema_generator=_WithoutTitles)
        except PydanticUserError as error:
            raise ValueError(
                f"The tool '{self.name}' has a parameter that a model cannot give as JSON. Pass such objects as the "
                f"run's deps, and read them from a Context parameter. ({error.message.partition('. ')[0]})"
            ) from error
        del self.parameters["title"]

    @property
    def definition(self) -> str:
        return self.user.definition.code

    @property
    def constants(self) -> str:
        return self.user.definition.constants

    @property
    def version(self) -> str:
        return self.user.version

    def prepare(self, run: Run) -> None:
        if self.user.marks.approval:
            require_store(run)

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            checked = self._model.model_validate_json(json.dumps(arguments))
        except ValidationError as error:
            raise ToolError("Bad arguments: " + "; ".join(complaints(error))) from error
        return {name: getattr(checked, f"p{number}") for number, name in enumerate(self._names)}

    async def needs_approval(self, arguments: dict[str, Any]) -> bool:
        rule = self.user.marks.approval
        if not callable(rule):
            return bool(rule)
        wanted = inspect.signature(rule).parameters.values()
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted):
            args, kwargs = [], arguments
        elif len(wanted) == 1 and next(iter(wanted)).name not in arguments:
            args, kwargs = [arguments], {}
        else:
            args, kwargs = [], {p.name: arguments[p.name] for p in wanted if p.name in arguments}
        return bool(await (rule(*args, **kwargs) if is_async(rule) else on_thread(rule, *args, **kwargs)))

    async def call(self, job: Job, arguments: dict[str, Any], use: Work[Any]) -> Any:
        user = self.user
        return await user.call(use, *user.arrange(arguments | user.context(use)))


class FlowTool(Tool):
    """An agent or a flow as a tool. It sees only the request."""

    calls_models = True

    def __init__(self, program: Program[Any], name: str, description: str) -> None:
        self.program = program
        self.name = name
        self._own_description = description
        self.description = description or f"Put a request to {name}."
        self.parameters = {
            "type": "object",
            "properties": {"request": {"type": "string", "description": "The task, with all that is needed to do it."}},
            "required": ["request"],
        }
        self.pure = not program.body.barrier

    @cached_property
    def definition(self) -> str:
        return digest(self.program.body.definition).hex()

    @cached_property
    def constants(self) -> str:
        return digest([node.step.constants for node in self.program.body.nodes]).hex()

    def prepare(self, run: Run) -> None:
        prepare_steps((node.step for node in self.program.body.checks), run)

    @property
    def described(self) -> Any:
        return [self.name, self._own_description]

    def names(self) -> Iterable[str]:
        return [self.name, *self.program.body.names()]

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if "request" not in arguments:
            raise ToolError("Bad arguments: 'request' is required.")
        return arguments

    async def call(self, job: Job, arguments: dict[str, Any], use: Work[Any]) -> Any:
        result = await self.program.run(arguments["request"], Options())
        result.raise_for_status()
        return result.output


def as_tool(thing: Any) -> Tool:
    if isinstance(thing, Tool):
        return thing
    if hasattr(type(thing), "as_tool") and isinstance(tool := thing.as_tool(), Tool):
        return tool
    if isinstance(foreign := plugins.foreign_tool(thing), Tool):
        return foreign
    if callable(thing):
        return FunctionTool(thing)
    raise ValueError(f"A tool is a function, an agent, a flow or an MCP server, not {type(thing).__name__}.")


def by_wire_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    """The tools under names that every provider accepts. A name that is acceptable as it is stays."""
    named: dict[str, Tool] = {}
    for tool in sorted(tools := list(tools), key=lambda tool: _acceptable(tool.name) != tool.name):
        name = _acceptable(tool.name)
        if name in named:
            name = f"{name[:57]}_{digest(tool.name).hex()[:6]}"
        if name in named or any(other.name == tool.name for other in named.values()):
            raise ValueError(
                f"Two tools are named '{tool.name}'. Rename one: tool(name=...), or MCPServer(prefix=...)."
            )
        named[name] = tool
    return dict(sorted(named.items(), key=lambda entry: tools.index(entry[1])))


def _acceptable(name: str) -> str:
    ascii_name = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    cleaned = re.sub(r"[^A-Za-z0-9_-]+", "_", ascii_name)
    return (cleaned if re.match(r"[A-Za-z_]", cleaned) else f"tool_{cleaned}".rstrip("_"))[:64]
