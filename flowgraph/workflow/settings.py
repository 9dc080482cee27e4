"""What a workflow file may hold. This one definition checks files and gives the JSON Schema for editors."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SecretStr, ValidationError, model_validator
from pydantic_core import ErrorDetails

from flowgraph.syntax import nearest
from flowgraph.workflow.document import Document, Route, as_json

_EXPECTED = {
    "string_type": "must be text",
    "int_parsing": "must be a whole number",
    "int_type": "must be a whole number",
    "float_parsing": "must be a number",
    "float_type": "must be a number",
    "bool_parsing": "must be true or false",
    "bool_type": "must be true or false",
    "list_type": "must be a list, such as [a, b]",
    "dict_type": "must be a mapping of names to values",
    "model_type": "must be a mapping of settings",
}


def _about(description: str, default: Any = None, **bounds: Any) -> Any:
    return Field(default, description=description, **bounds)


def _one_of(*kinds: type, otherwise: str) -> BeforeValidator:
    """For a union, whose members would each complain on their own."""

    def check(value: Any) -> Any:
        if not isinstance(value := as_json(value), kinds):
            raise ValueError(f"must be {otherwise}")
        return value

    return BeforeValidator(check)


def _are_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(entry, str) for entry in value)


def _texts_or(word: str | None, otherwise: str) -> BeforeValidator:
    """A list of texts, or one text, which must be `word` if that is given."""

    def check(value: Any) -> Any:
        if not (_are_texts(value) or (isinstance(value, str) and word in (None, value))):
            raise ValueError(f"must be {otherwise}")
        return str(value) if isinstance(value, str) else value

    return BeforeValidator(check)


def _flag_or_names(value: Any) -> Any:
    if not (_are_texts(value) or isinstance(value := as_json(value), bool)):
        raise ValueError("must be true, false or a list of the server's tools")
    return value


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: Any) -> Any:
        """A setting that is left blank has its default."""
        if not isinstance(given, dict):
            return {} if given is None else given
        return {key: value for key, value in given.items() if value is not None or key not in cls.model_fields}


class RateLimitSettings(Settings):
    """A limit for any 60 seconds."""

    rpm: int | None = _about("Requests a minute.", ge=1)
    tpm: int | None = _about("Tokens a minute.", ge=1)


class ModelSettings(Settings):
    model: str | None = _about("A litellm name, NAME@http://host:port/v1, or local/NAME.")
    base_url: str | None = _about("The server's address. It never gets a provider's key from the environment.")
    api_key: SecretStr | None = _about("The key itself. Prefer api_key_env.")
    api_key_env: str | None = _about("The environment variable that holds the key.")
    rate_limit: RateLimitSettings | None = _about("At the top of the file, one limit that its agents share.")


class CodeSettings(Settings):
    use: str
    pure: bool | None = _about("The function changes nothing outside itself.")
    cpus: float | None = _about("What the function asks of Ray.", ge=0)
    gpus: float | None = _about("What the function asks of Ray.", ge=0)
    driver: bool | None = _about("Under Ray, the function stays in this process, as it must to run an agent or a flow.")


class MCPSettings(Settings):
    """An MCP server. In url, env and headers, ${NAME} is that environment variable."""

    command: Annotated[str | list[str], _texts_or(None, "text or a list of words")] | None = _about("What starts it.")
    url: str | None = _about("Where it answers over HTTP.")
    env: dict[str, str] | None = _about("Environment variables for the command.")
    cwd: str | None = _about("The command's folder. By default, this file's.")
    headers: dict[str, str] | None = _about("Sent to the url.")
    only: list[str] | None = _about("The tools to offer the model. By default, all.")
    prefix: str | None = _about("Goes before the names that the model sees.")
    approval: Annotated[bool | list[str], BeforeValidator(_flag_or_names)] | None = _about(
        "The tools whose calls wait for a person, or true for all."
    )
    pure: bool | None = _about("None of its tools changes anything.")
    timeout: float | None = _about("Seconds to connect, and for each call.", gt=0)


class ToolSettings(CodeSettings):
    """A tool. `use` is module:name, a workflow file, or the name of one of this file's agents or steps."""

    use: str = ""
    mcp: MCPSettings | None = _about("An MCP server's tools, in place of `use`.")
    name: str | None = _about("The name that the model sees.")
    description: str | None = _about("For an agent or a flow, what the model is told of it.")
    approval: Annotated[bool | str, _one_of(bool, str, otherwise="true, false or module:name")] | None = _about(
        "Whether a call waits for a person: true, or a predicate as module:name."
    )


class StepSettings(CodeSettings):
    """A step: module:name, a workflow file, or the word approval."""

    retries: int | None = _about("More tries for a function that raises.", ge=0)
    version: str | None = _about("Change it to have a stored run call the function again.")
    on_reject: Literal["stop", "continue"] | None = _about("What a refused approval does.")
    of: str | None = _about("What an approval shows and passes on, in place of its input.")


def _short_for_use(settings: type[CodeSettings]) -> BeforeValidator:
    return BeforeValidator(lambda v: {"use": v} if isinstance(v, str) else v, json_schema_input_type=str | settings)


class AgentSettings(ModelSettings):
    """A model with instructions, tools and an output schema."""

    system_prompt: str = _about("The agent's instructions.", "")
    description: str = _about("What other agents are told of it, in a swarm, in a plan or as a tool.", "")
    prompt: str | None = _about("Exactly what it is sent, with {references} filled in.")
    context: (
        Annotated[Literal["input"] | list[str], _texts_or("input", "'input' or a list, such as [task, rules]")] | None
    ) = _about("What it sees in place of all its ancestors.")
    output: Annotated[dict[str, Any] | str, _one_of(dict, str, otherwise="a JSON Schema or module:name")] | None = (
        _about("A JSON Schema, or a pydantic model as module:name.")
    )
    tools: list[Annotated[ToolSettings, _short_for_use(ToolSettings)]] = _about("What it may call.", [])
    retries: int = _about("More tries for a failed call or a reply that breaks the schema.", 2, ge=0)
    max_turns: int = _about("The most model calls in a tool loop.", 25, ge=1)
    max_loops: int = _about("How many times it answers, reworking its answer.", 1, ge=1)
    temperature: float | None = _about("Sent only if it is set.", ge=0)
    max_tokens: int | None = _about("The longest reply.", ge=1)
    options: Annotated[dict[str, Any], BeforeValidator(as_json)] = _about("Passed on to the provider.", {})


class RunSettings(Settings):
    """Run options. Those on the command line take their place."""

    concurrency: int | None = _about("Steps in flight at once.", ge=1)
    timeout: float | None = _about("Seconds for a run.", gt=0)
    step_timeout: float | None = _about("Seconds for a step.", gt=0)
    max_calls: int | None = _about("The most model calls.", ge=0)
    max_cost: float | None = _about("The most US dollars.", ge=0)
    optimize: bool | None = _about("With false, steps wait exactly as written.")
    cache: bool | None = _about("Reuse replies from earlier runs.")
    executor: Literal["threads", "ray"] | None = _about("Where functions and tools run.")
    targets: list[str] | None = _about("Run only what these steps need.")


class WorkflowSettings(ModelSettings):
    """A flow with its agents and steps. The model settings are for the agents that name none."""

    model_config = ConfigDict(title="flowgraph workflow file")

    flow: str = Field(description="The flow's text, such as: researcher -> writer, reviewer -> editor")
    name: str | None = _about("What the flow goes by as a tool. By default, the file's name.")
    description: str = _about("What an agent is told of the flow as a tool.", "")
    agents: dict[
        str, Annotated[AgentSettings, BeforeValidator(lambda v: v, json_schema_input_type=AgentSettings | None)]
    ] = _about("The agents, by name.", {})
    steps: dict[str, Annotated[StepSettings, _short_for_use(StepSettings)]] = _about("The other steps, by name.", {})
    run: RunSettings | None = _about("Run options.")


def read_settings(document: Document) -> tuple[WorkflowSettings, list[Route]]:
    """The settings less the unsound parts, which are reported and listed, so that the rest can still be checked."""
    given = document.value
    if not isinstance(given, dict):
        document.complain("A workflow file is a mapping, with a line such as 'flow: writer -> editor'.", 0)
        document.check()
    try:
        return WorkflowSettings.model_validate(given), []
    except ValidationError as error:
        faults = error.errors(include_url=False)
    given = {key: dict(value) if isinstance(value, dict) else value for key, value in given.items()}
    dropped: list[Route] = []
    misspelt = {(*f["loc"][:-1], _meant(f["loc"])) for f in faults[:100] if f["type"] == "extra_forbidden"}
    for fault in faults:
        if not (fault["type"] == "missing" and fault["loc"] in misspelt):
            _report(document, fault)
        route = fault["loc"][:2] if fault["loc"][0] in ("agents", "steps") else fault["loc"][:1]
        (given[route[0]] if len(route) > 1 else given).pop(route[-1], None)
        dropped.append(route)
    if "flow" not in given:
        document.check()
    return WorkflowSettings.model_validate(given), dropped


def _report(document: Document, fault: ErrorDetails) -> None:
    route = fault["loc"]
    name = next(part for part in reversed(route) if isinstance(part, str))
    if fault["type"] == "extra_forbidden":
        # The value is left out, since it may be a key under a misspelt name.
        start, end = document.key_span(*route)
        near = _meant(route)
        if name != name.strip():
            message, near = "This line is indented with no-break spaces. Use plain spaces.", None
        elif fault["input"] is None and not near:
            message = f"There is no setting '{name}'. Between braces, text that holds a comma goes in quotes."
        else:
            known = "" if near else f" The settings here are {', '.join(_known_beside(route))}."
            message = f"There is no setting '{name}'.{known}"
        document.complain(message, start, near, upto=end)
    elif fault["type"] == "missing":
        document.complain(f"The setting '{name}' is missing.", document.offset(*route))
    else:
        trouble = _EXPECTED.get(fault["type"]) or fault["msg"].removeprefix("Value error, ")
        trouble = trouble.replace("Input should", "must")
        if fault["type"] == "string_type" and fault["input"] is not None:
            trouble += ". Text that starts with a bracket or holds ': ' goes in quotes"
        document.complain(f"'{name}' {trouble}.", document.offset(*route))


def _meant(route: Route) -> str | None:
    return nearest(str(route[-1]), _known_beside(route))


def _known_beside(route: Route) -> list[str]:
    holder: type[Settings] = WorkflowSettings
    parts = iter(route[:-1])
    for part in parts:
        if part in ("agents", "steps", "tools"):
            next(parts)
        holder = next(_settings_in(holder.model_fields[str(part)].annotation))
    return list(holder.model_fields)


def _settings_in(annotation: Any) -> Iterator[type[Settings]]:
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        yield annotation
    for inner in get_args(annotation):
        yield from _settings_in(inner)


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **WorkflowSettings.model_json_schema()}
