"""What a lead replies with. A plan is data: it names agents and gives them prompts, and can name nothing else."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class _Data(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class InlineAgent(_Data):
    name: str
    system_prompt: str


class PlanStep(_Data):
    id: str
    agent: str
    prompt: str
    for_each: str | None = None
    output_schema: dict[str, Any] | None = None


class Phase(_Data):
    title: str
    steps: list[PlanStep] = Field(min_length=1)


class Plan(_Data):
    name: str = ""
    description: str = ""
    inline_agents: list[InlineAgent] = []
    phases: list[Phase] = Field(min_length=1)
    return_steps: list[str] = []

    @property
    def steps(self) -> list[PlanStep]:
        return [step for phase in self.phases for step in phase.steps]
