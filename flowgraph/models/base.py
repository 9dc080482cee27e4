"""What every model is asked, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from flowgraph.runtime.usage import Usage

CHARACTERS_A_TOKEN = 4

T = TypeVar("T")
Message = dict[str, Any]
OnToken = Callable[[str], Awaitable[None]]


@dataclass(frozen=True, slots=True)
class ToolSpec:
    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # as the model wrote them, which may not be JSON


@dataclass(frozen=True, slots=True)
class PromptSection:
    kind: str  # such as task, output or item
    name: str  # the same as `kind`, unless it is of a step or a named item
    pieces: Sequence[object]  # its text, and any files


@dataclass(frozen=True, slots=True)
class PromptLayout:
    """The sections that a user message's `content` was written from, for a model that sets them out its own way."""

    content: Any
    sections: Sequence[PromptSection]


@dataclass(frozen=True, slots=True)
class Request:
    """One model call. Messages are in OpenAI's chat format; `schema` is the JSON Schema that the answer must fit."""

    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    schema: dict[str, Any] | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    agent: str = ""
    step: str = ""
    path: tuple[int, ...] = ()
    layout: PromptLayout | None = field(default=None, repr=False, compare=False)

    @property
    def prompt(self) -> str:
        """The text of the first user message."""
        content = next(message["content"] for message in self.messages if message["role"] == "user")
        return _text_of(content)

    @property
    def estimated_tokens(self) -> int:
        said = sum(len(_text_of(m.get("content"))) + len(str(m.get("tool_calls", ""))) for m in self.messages)
        return (said + len(str(self.tools)) + len(str(self.schema or ""))) // CHARACTERS_A_TOKEN


def _text_of(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content or ())


@dataclass(frozen=True, slots=True)
class Reply:
    """`message` is the assistant's message as plain JSON, signatures included, to be sent back as it came.

    A `finish_reason` of `None` means that the stream broke off, and `cut_by` may say how.
    """

    message: Message
    usage: Usage
    finish_reason: str | None = "stop"
    cut_by: str = ""

    @property
    def text(self) -> str:
        return self.message.get("content") or ""

    @property
    def tool_calls(self) -> list[ToolCall]:
        calls = self.message.get("tool_calls") or ()
        return [ToolCall(call["id"], call["function"]["name"], call["function"]["arguments"]) for call in calls]


class ModelError(Exception):
    """A model call failed, or cannot be made."""

    def __init__(
        self, message: str, *, retryable: bool = False, status: int | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.retryable = retryable
        self.status = status
        self.retry_after = retry_after


class InvalidReply(Exception):
    """The reply is whole but not what was asked for. The model is shown the text and asked again."""


class Model(ABC):
    """A transport bound to one model. It makes a single attempt; retries are the caller's."""

    name: str
    rate_scope: str | None = None  # models of one scope hold off together after a 429; `None` is this object alone
    opens_connections = False  # whether a call needs a socket, and so must wait while the process is short of files

    @abstractmethod
    async def complete(self, request: Request, on_token: OnToken | None) -> Reply:
        """Stream the reply's text to `on_token` if there is one. Raise `ModelError` on failure."""

    @property
    def server(self) -> Any:
        """What tells the server that really answers from others with a model of this name, for the cache's key."""
        return None

    @property
    def server_is_from_environment(self) -> bool:
        """Whether a variable such as OPENAI_BASE_URL chose that server."""
        return False

    @property
    def priced(self) -> bool:
        """Whether replies will carry a cost, which `max_cost` needs."""
        return False

    def estimated_cost(self, request: Request, reply: Reply) -> float | None:
        """What to hold against `max_cost` for a reply that broke off before it reported its usage."""
        return None

    def check(self) -> None:  # noqa: B027
        """Raise `ModelError` if a call is bound to fail, as for a missing key. Runs before any step does."""

    async def acheck(self) -> None:
        """`check`, without holding up the event loop where it has a library to load."""
        self.check()


class Caller(Protocol):
    """Makes each attempt for the retry loop, on behalf of the run that the call belongs to."""

    async def attempt(self, model: Model, request: Request) -> Reply:
        """Call `model.complete` once, if the run's limits allow it, and count what it used."""

    async def retrying(self, error: Exception) -> None:
        """Another attempt follows, so the tokens streamed so far are void."""

    async def wait(self, waiting: Awaitable[T], *, queued: bool = False) -> T:
        """Wait, but no longer than the run lasts. Time spent `queued` behind a rate limit is not the step's."""
