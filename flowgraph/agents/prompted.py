"""What a step that takes a prompt is shown: its own agents and other frameworks' alike."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

from flowgraph.agents.prompt import Prompt
from flowgraph.agents.template import Template
from flowgraph.agents.view import visible
from flowgraph.compiler.graph import Node, Step
from flowgraph.compiler.scope import Scope
from flowgraph.runtime.job import Job
from flowgraph.runtime.reading import One, read, value_of
from flowgraph.steps.ancestry import Section
from flowgraph.syntax.names import canonical


class Prompted(Step):
    kind = "agent"
    task: One | None = None  # seen in place of the run's task
    notes: Callable[[Job], Sequence[Section]] | None = None  # more to see, whatever its context

    def __init__(self, prompt: str | None = None, context: Literal["input"] | Sequence[str] | None = None) -> None:
        self.template = None if prompt is None else Template(prompt)
        self.context = context if context is None or context == "input" else [canonical(text) for text in context]

    def varied(self, **changes: Any) -> Self:
        varied = copy.copy(self)
        vars(varied).update(changes)
        return varied

    @property
    def template_text(self) -> str | None:
        """The template as the user wrote it."""
        return self.template.text if self.template else None

    @property
    def weight(self) -> float:
        return 1.0

    def bind(self, scope: Scope) -> None:
        if self.template is not None:
            for text in self.template.references:
                scope.resolve_in("prompt", text)
        elif self.context == "input":
            scope.read_input()
        elif self.context is not None:
            for text in self.context:
                scope.resolve_in("context", text)
        else:
            scope.read_all()

    def sees(self, node: Node) -> str | None:
        if self.template is not None:
            return "its prompt" + (f", with {', '.join(node.references)}" if node.references else " alone")
        if self.context is None:
            return None
        return "its input alone" if self.context == "input" else ", ".join(self.context) or "nothing"

    def prompt(self, job: Job) -> Prompt:
        notes = [*self.notes(job)] if self.notes else []
        if self.task and not self._reads_task(job.node):
            notes.insert(0, Section("task", "task", self.task.value))
        if self.template is None:
            sections = self.sections(job)
            # A fan-out's item stays last, so that the prompts of its items share a prefix for providers to cache.
            cut = len(sections) - (bool(sections) and sections[-1].kind == "item")
            return Prompt([*sections[:cut], *notes, *sections[cut:]])
        return Prompt(notes, self.template, {text: self._read(job, text) for text in self.template.references})

    def _reads_task(self, node: Node) -> bool:
        if self.context == "input":
            return not node.parents
        return node.reads_all or any(reference.kind == "task" for reference in node.references.values())

    def sections(self, job: Job) -> list[Section]:
        if self.context == "input":
            return [Section("input", "input", self.task.value if self.task and not job.node.parents else job.input)]
        if self.context is not None:
            kinds = {text: text if text in ("task", "item") else "output" for text in self.context}
            return [Section(kind, text, self._read(job, text)) for text, kind in kinds.items()]
        sections = visible(job)
        if self.task:
            sections = [Section("task", "task", self.task.value), *(s for s in sections if s.kind != "task")]
        if history := job.run.history:
            sections.insert(0, Section("conversation", "conversation", history))
        return sections

    def _read(self, job: Job, text: str) -> Any:
        reference = job.node.references[text]
        if self.task and reference.kind == "task":
            return value_of(self.task, {}, replace(reference, declared=False))
        return read(reference, job.frame)
