"""Builds a `Flow` from a workflow file, and places each mistake in that file."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from flowgraph import limits
from flowgraph.agents.agent import Agent
from flowgraph.compiler.graph import Body
from flowgraph.models import RateLimit, check_schema
from flowgraph.steps.approval import Approval
from flowgraph.steps.marks import step, tool
from flowgraph.steps.table import as_step
from flowgraph.syntax import FlowError, nearest, parse
from flowgraph.syntax.errors import Mention
from flowgraph.syntax.names import canonical
from flowgraph.workflow import user_code
from flowgraph.workflow.document import Document, Mistakes, Route
from flowgraph.workflow.inputs import InputError
from flowgraph.workflow.settings import (
    AgentSettings,
    MCPSettings,
    ModelSettings,
    StepSettings,
    ToolSettings,
    read_settings,
)
from flowgraph.workflow.user_code import UnreadStep, UnreadTool

FILE_ENDINGS = (".yaml", ".yml", ".json")
_FUNCTION_OPTIONS = {"pure", "cpus", "gpus", "driver"}


class Compiled(Protocol):
    """What the loader reads of a `Flow`. The class is passed in, since it imports this package for `Flow.load`."""

    body: Body

    @property
    def warnings(self) -> list[FlowError]: ...


F = TypeVar("F", bound=Compiled)


@dataclass(frozen=True)
class Workflow(Generic[F]):
    flow: F
    run_options: dict[str, Any] = field(default_factory=dict)
    warnings: list[FlowError] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)  # the code that was not imported


def load_into_program(path: str | os.PathLike[str], make_flow: Callable[..., F]) -> Workflow[F]:
    """For `Flow.load`, whose caller expects Python's own errors, and has imports of its own to keep working."""
    try:
        with user_code.keeping_own_imports():
            return Loader(make_flow).load(Path(path).expanduser())
    except Mistakes as mistakes:
        error = mistakes.errors[0]
        error.errors = mistakes.errors
    except InputError as refusal:
        if isinstance(refusal.__cause__, OSError):
            raise refusal.__cause__ from None
        error = FlowError(str(refusal))
    raise error


@dataclass
class Loader(Generic[F]):
    """Loads a file and those that it names, each once."""

    make_flow: Callable[..., F]
    imports: bool = True
    runs: bool = True  # if not, no variable need be set and no MCP server is used
    needs_model_keys: bool = True
    warnings: list[FlowError] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    _open: list[str] = field(default_factory=list)
    _loaded: dict[Any, Workflow[F] | InputError] = field(default_factory=dict)

    def load(self, path: Path, inherited: dict[str, Any] | None = None) -> Workflow[F]:
        real = os.path.realpath(path)
        if real in self._open:
            raise InputError(f"{path} uses itself, by way of {self._open[-1]}.")
        if len(self._open) >= limits.nesting:
            raise InputError(limits.past("nesting", f"Workflow files are nested too deeply at {path}"))
        key = (real, *(inherited or {}).items())
        if key not in self._loaded:
            self._open.append(real)
            try:
                self._loaded[key] = _Builder(self, Document.read(path), path, inherited).build()
            except InputError as error:
                self._loaded[key] = error
            finally:
                self._open.pop()
        if isinstance(loaded := self._loaded[key], InputError):
            raise loaded
        return loaded


class _Builder(Generic[F]):
    def __init__(self, loader: Loader[F], document: Document, path: Path, inherited: dict[str, Any] | None) -> None:
        self._loader, self._document, self._path = loader, document, path
        self._folder = Path(os.path.realpath(path)).parent
        self._settings, self._dropped = read_settings(document)
        self._inherited = inherited
        self._defaults = self._model_settings(self._settings, ())
        self._routes: dict[str, Route] = {}
        self._made: dict[str, Any] = {}
        self._making: list[str] = []

    def build(self) -> Workflow[F]:
        settings, document = self._settings, self._document
        written = [(section, name) for section in ("agents", "steps") for name in getattr(settings, section)]
        for route in (*written, *(route for route in self._dropped if len(route) > 1)):
            if self._routes.setdefault(canonical(str(route[1])), route) != route:
                document.complain(f"Two steps are named '{route[1]}'.", document.key_span(*route)[0])
        steps = {name: self._named(name) for name in self._routes}
        try:
            if any(len(route) == 1 and _may_hold_steps(str(route[0])) for route in self._dropped):
                parse(settings.flow)  # with a whole section unread, every name would be reported
                document.check()
            naming = {"name": settings.name or self._path.stem, "description": settings.description}
            flow = self._loader.make_flow(settings.flow, steps, **naming)
        except FlowError as error:
            for mistake in error.errors:
                self._place(mistake)
        run_options = settings.run.model_dump(exclude_none=True) if settings.run else {}
        document.check()
        for number, target in enumerate(run_options.get("targets", ())):
            if canonical(target) not in flow.body.exports:
                near = nearest(target, flow.body.exports)
                document.complain(f"'{target}' is not in the flow.", document.offset("run", "targets", number), near)
        document.check()
        if run_options and self._inherited is not None:
            self._warn("This file runs under the options of the one that uses it.", document.key_span("run")[0])
        for warning in flow.warnings[:50]:
            self._warn(warning.message, self._offset_in_flow(warning))
        return Workflow(flow, run_options, self._loader.warnings, self._loader.unread)

    def _warn(self, message: str, offset: int) -> None:
        self._loader.warnings.append(self._document.locate(message, offset))

    @contextmanager
    def _at(self, *route: str | int, shown: bool = True) -> Iterator[None]:
        """Report what goes wrong at that place, and go on."""
        try:
            yield
        except Mistakes:  # there are too many to go on
            raise
        except (ValueError, TypeError) as error:
            offset = self._document.offset(*route)
            self._document.complain(str(error), offset, upto=None if shown else offset)

    def _offset_in_flow(self, error: FlowError) -> int:
        before = re.split(r"(\r\n|\r|\n)", self._settings.flow, maxsplit=error.line)[: 2 * (error.line - 1)]
        return self._document.offset_within(["flow"], sum(map(len, before)) + error.column - 1)

    def _place(self, error: FlowError) -> None:
        message, offset = error.message, None
        if error.mention:
            offset = self._offset_of(error.mention)
        elif self._document.is_folded("flow"):
            message += " YAML has joined this flow's lines; to keep them apart, write 'flow: |'."
        self._document.complain(message, offset or self._offset_in_flow(error), error.suggestion)

    def _offset_of(self, mention: Mention) -> int | None:
        node, setting, reference = mention
        offsets, in_braces = {}, rf"(?<!\{{)\{{\s*({re.escape(reference)})\s*\}}"
        for name, agent in self._settings.agents.items():
            route = ("agents", name, setting)
            if setting != "context" and (found := re.search(in_braces, getattr(agent, setting) or "")):
                offsets[name] = self._document.offset_within(route, found.start(1))
            elif setting == "context" and isinstance(agent.context, list) and reference in agent.context:
                offsets[name] = self._document.offset(*route, agent.context.index(reference))
        # Under a label, the node's name is not the agent's.
        return next(iter(offsets.values())) if len(offsets) == 1 else offsets.get(node)

    def _named(self, name: str) -> Any:
        """The agent or step of that name. One that cannot be made is reported, and has a stand-in."""
        if name in self._making:
            raise InputError(f"These agents are each other's tools: {' -> '.join([*self._making, name])}.")
        if len(self._making) >= limits.nesting:
            raise InputError(limits.past("nesting", "Agents are nested too deeply as tools"))
        if name not in self._made:
            route, made = self._routes[name], None
            self._making.append(name)
            if route not in self._dropped:
                with self._at(*route):
                    entry = getattr(self._settings, str(route[0]))[route[1]]
                    made = self._agent(name, entry, route) if route[0] == "agents" else self._step(name, entry, route)
            self._making.pop()
            self._made[name] = UnreadStep() if made is None else made
        return self._made[name]

    def _model_settings(self, given: ModelSettings, route: Route) -> dict[str, Any]:
        chosen: dict[str, Any] = {"model": given.model, "base_url": given.base_url}
        with self._at(*route, "rate_limit"):
            chosen["rate_limit"] = given.rate_limit and RateLimit(given.rate_limit.rpm, given.rate_limit.tpm)
        with self._at(*route, "api_key"):
            chosen["api_key"] = given.api_key and given.api_key.get_secret_value()
            if given.api_key and given.api_key_env:
                raise InputError("Give api_key or api_key_env, not both.")
            if (chosen["api_key"] or "").startswith("$"):
                raise InputError("Variables are not expanded here. To name one, write 'api_key_env: NAME'.")
        if given.api_key_env:
            with self._at(*route, "api_key_env", shown=False):
                chosen["api_key"] = secret_in(
                    given.api_key_env, required=self._loader.runs and self._loader.needs_model_keys
                )
        return {name: value for name, value in chosen.items() if value}

    def _agent(self, name: str, given: AgentSettings, route: Route) -> Agent:
        tools = []
        for number, entry in enumerate(given.tools):
            with self._at(*route, "tools", number, "use"):
                tools.append(self._tool(entry, (*route, "tools", number)))
        output: Any = None if given.output is None else Any
        with self._at(*route, "output"):
            if isinstance(given.output, str):
                output = self._code(given.output, (*route, "output")) or Any
            elif given.output is not None:
                if faults := check_schema(given.output):
                    raise InputError(f"The output schema is not valid: {'; '.join(faults)}")
                output = given.output
        for setting in given.model_fields_set & {"system_prompt", "prompt", "description"}:
            if cut := self._document.cut_by_hash(*route, setting):
                message = "YAML drops the rest of this line as a comment. Put the text in quotes, or a space after '#'."
                self._document.complain(message, cut)
        as_given = given.model_dump(exclude={"tools", "output", *ModelSettings.model_fields}, exclude_unset=True)
        model = self._completed(self._model_settings(given, route))
        return Agent(name, tools=tools, output=output, **as_given, **model)

    def _step(self, name: str, given: StepSettings, route: Route) -> Any:
        if given.use == "approval":
            return Approval(name, **self._options(given, route, "an approval", {"on_reject", "of"}))
        if given.use.lower().endswith(FILE_ENDINGS):
            self._options(given, route, "a workflow file", set())
            return self._file(given.use, route)
        options = self._options(given, route, "a function", _FUNCTION_OPTIONS | {"retries", "version"})
        if (found := self._code(given.use, (*route, "use"), ", a workflow file or the word approval")) is None:
            return None
        if as_step(found).kind == "function":
            return step(found, **options) if options else found
        self._options(given, route, "an agent or a flow", set())
        return self._with_model(found)

    def _tool(self, given: ToolSettings, route: Route) -> Any:
        if bool(given.use) == bool(given.mcp):
            raise InputError("A tool is module:name, a name, or a mapping with either 'use' or 'mcp'.")
        if given.mcp:
            self._options(given, route, "an MCP server, whose settings go inside 'mcp'", {"mcp"})
            return self._server(given.mcp, route)
        if (name := canonical(given.use)) in self._routes:
            found = self._named(name)
        elif given.use.lower().endswith(FILE_ENDINGS):
            found = self._file(given.use, route)
        elif ":" in given.use:
            found, name = self._with_model(self._code(given.use, (*route, "use"))), given.use.partition(":")[2]
        else:
            message = f"'{given.use}' is not module:name, a workflow file, or a name that this file defines."
            self._document.complain(message, self._document.offset(*route, "use"), nearest(given.use, self._routes))
            found = None
        if found is None or isinstance(found, UnreadStep):
            return UnreadTool(given.name or name, pure=bool(given.pure))
        if hasattr(type(found), "as_tool"):
            return found.as_tool(**self._options(given, route, "an agent or a flow", {"name", "description"}))
        allowed = _FUNCTION_OPTIONS | {"name", "approval"} if callable(found) else set()
        options = self._options(given, route, "a function" if callable(found) else "this tool", allowed)
        if isinstance(given.approval, str):
            options["approval"] = self._code(given.approval, (*route, "approval"))
        return tool(found, **options) if options else found

    def _server(self, given: MCPSettings, route: Route) -> Any:
        from flowgraph.integrations.mcp.client import MCPServer

        def expanded(text: str) -> str:
            return re.sub(r"\$\{(\w+)\}", lambda name: secret_in(name[1], required=self._loader.runs) or "unset", text)

        settings = given.model_dump(exclude_none=True)
        for name in settings.keys() & {"env", "headers"}:
            settings[name] = {key: expanded(value) for key, value in settings[name].items()}
        if given.url:  # a variable may hold the whole address, and be unset where the file is only checked
            settings["url"] = expanded(given.url) if self._loader.runs or "${" not in given.url else "http://unset"
        if given.command:
            settings["cwd"] = self._folder / (given.cwd or "")
        server = MCPServer(**settings)
        return server if self._loader.runs else UnreadTool(f"mcp_server_{route[-1]}", pure=server.pure)

    def _options(
        self, given: StepSettings | ToolSettings, route: Route, what: str, allowed: set[str]
    ) -> dict[str, Any]:
        options = given.model_dump(exclude={"use"}, exclude_none=True)
        for name in options.keys() - allowed:
            self._document.complain(f"'{name}' does not apply to {what}.", self._document.key_span(*route, name)[0])
        return {name: value for name, value in options.items() if name in allowed}

    def _with_model(self, found: Any) -> Any:
        """An agent from Python that names no model takes the file's."""
        if isinstance(found, Agent) and not (found.model or found.base_url or found.api_key):
            return found.replace(**self._completed({"rate_limit": found.rate_limit} if found.rate_limit else {}))
        return found

    def _completed(self, own: dict[str, Any]) -> dict[str, Any]:
        """Only an agent of which neither it nor its file says where it runs takes the outer file's model."""
        merged = _with_defaults(own, self._defaults)
        return merged if merged.keys() - {"rate_limit"} else (self._inherited or {}) | merged

    def _code(self, reference: str, route: Route, alternatives: str = "") -> Any:
        """What `module:name` names, or `None` where no code is imported."""
        if not user_code.is_reference(reference):
            raise InputError(f"'{reference}' is not module:name, such as mytools:search{alternatives}.")
        if self._loader.imports:
            if (found := user_code.load(reference, self._folder)) is None:
                raise InputError(f"'{reference}' is None.")
            return found
        self._loader.unread.append(reference)
        if len(self._loader.warnings) < 50 and not user_code.is_findable(reference, self._folder):
            self._warn(
                f"The module of '{reference}' is not beside the file, or installed.", self._document.offset(*route)
            )
        return None

    def _file(self, name: str, route: Route) -> F | None:
        path = (self._folder if self._path.is_symlink() else self._path.parent) / name
        if not os.path.isfile(path):
            raise InputError(f"There is no file {path}.")
        try:
            return self._loader.load(path, self._completed({})).flow
        except InputError as error:
            self._document.include(error, self._document.offset(*route))
            return None


def _may_hold_steps(key: str) -> bool:
    return key != key.strip() or bool(nearest(key, ["agents", "steps"]))


def _with_defaults(own: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """A key goes only to the server that it was given for."""
    left_out = set()
    model, base_url = own.get("model", defaults.get("model")), own.get("base_url", defaults.get("base_url"))
    if model != defaults.get("model"):
        if "api_key" in own or "://" in (model or ""):
            left_out = {"api_key", "base_url"}
        elif "base_url" not in defaults:
            left_out = {"api_key"}
    if base_url != defaults.get("base_url"):
        left_out.add("api_key")
    return {name: value for name, value in defaults.items() if name not in left_out} | own


def secret_in(variable: str, *, required: bool = True) -> str | None:
    if not re.fullmatch(r"[A-Za-z_]\w*", variable, re.ASCII):  # not shown, since it may be the key itself
        raise InputError("This must be the name of an environment variable, such as MY_KEY.")
    if required and not os.environ.get(variable):
        raise InputError(f"The environment variable {variable if variable.isupper() else 'of that name'} is not set.")
    return os.environ.get(variable)
