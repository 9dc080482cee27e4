"""An agent's settings, which is all that its step needs to know of it."""

from abc import abstractmethod
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, InstanceOf

from flowgraph.models import Model, RateLimit


class AgentSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    name: str = Field(pattern=r"\S")
    system_prompt: str = ""
    description: str = ""
    model: str | InstanceOf[Model] | None = None
    tools: tuple[Any, ...] = ()
    output: Any = None
    prompt: str | None = None
    context: Literal["input"] | tuple[str, ...] | None = None
    retries: int = Field(default=2, ge=0)
    max_turns: int = Field(default=25, ge=1)
    max_loops: int = Field(default=1, ge=1)
    rate_limit: InstanceOf[RateLimit] | None = None
    base_url: str | None = None
    api_key: str | None = Field(default=None, exclude=True)
    temperature: float | None = Field(default=None, ge=0)
    max_tokens: int | None = Field(default=None, ge=1)
    options: dict[str, Any] = Field(default_factory=dict)

    @abstractmethod
    def replace(self, **changes: Any) -> Self: ...

    @abstractmethod
    def as_step(self) -> Any: ...
