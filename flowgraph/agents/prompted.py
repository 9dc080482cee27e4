"""What a step that takes a prompt is shown: its own agents and other frameworks' alike."""

import copy
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

from flowgraph.agents.prompt import Prompt
from flowgraph.agents.template import Template, fields_named, system_text, task_and_items
from flowgraph.agents.view import visible
from flowgraph.compiler.graph import Node
from flowgraph.compiler.scope import HOW_TO_WRITE_FIELDS, Scope
from flowgraph.durable.work import keeper_of
from flowgraph.runtime.reading import One, read, value_of
from flowgraph.runtime.scheduler import Job, Runnable
from flowgraph.steps.ancestry import Section
from flowgraph.syntax.errors import Mention
from flowgraph.syntax.fields import canonical_reference


class Prompted(Runnable):
    kind = "agent"
    system_prompt = ""
    task: One | None = None  # seen in place of the run's task
    notes: Callable[[Job], Sequence[Section]] | None = None  # more to see, whatever its context

    def __init__(self, prompt: str | None = None, context: Literal["input"] | Sequence[str] | None = None) -> None:
        self.template = prompt  # as the user wrote it
        self.context = context if context is None or context == "input" else [*map(canonical_reference, context)]

    def varied(self, **changes: Any) -> Self:
        varied = copy.copy(self)
        vars(varied).update(changes)
        return varied

    @property
    def weight(self) -> float:
        return 1.0

    def bind(self, scope: Scope) -> None:
        name = scope.node.name
        self.check_system_prompt(scope, name, {*task_and_items(scope.node)})
        if self.template is not None:
            scope.node.template = Template(self.template, scope.has_name)
            for text, is_readable in scope.node.template.placeholders:
                if is_readable:
                    scope.resolve_in("prompt", text)
                else:
                    message = f"The prompt of '{name}' uses '{text}', but {HOW_TO_WRITE_FIELDS}. {_as_text(text)}"
                    scope.error(message, mention=Mention(name, "prompt", text))
        elif self.context == "input":
            scope.read_input()
        elif self.context is not None:
            for text in self.context:
                scope.resolve_in("context", text)
        else:
            scope.read_all()

    def check_system_prompt(self, scope: Scope, name: str, names: Collection[str]) -> None:
        """`names` are those of the task and the items where the step will run."""
        for text in fields_named(self.system_prompt, names):
            scope.error(
                f"The system_prompt of '{name}' uses '{text}', but a system prompt is not filled in. "
                f"Put that sentence in prompt=, which is. {_as_text(text)}",
                mention=Mention(name, "system_prompt", text),
            )

    def system(self, job: Job) -> str:
        """The system prompt as it is sent."""
        if "{{" not in self.system_prompt:
            return self.system_prompt
        names = {"item", *task_and_items(job.node)}
        while job.frame.owner:  # a plan's lead is asked in a flow of its own, inside the fan-outs around the plan
            job = job.frame.owner
            names.update(task_and_items(job.node))
        return system_text(self.system_prompt, frozenset(names))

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
        template: Template = job.node.template
        return Prompt(notes, template, {text: self._read(job, text) for text, _ in template.placeholders})

    def text_to_hand_on(self, job: Job) -> str:
        """The prompt as the task of a flow. A run of format 1 goes on with the text that its records were made for."""
        keeper = keeper_of(job.run)
        return (keeper and keeper.old_text(job, self)) or self.prompt(job).text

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
        if history := job.run.options.history:
            sections.insert(0, Section("conversation", "conversation", history))
        return sections

    def _read(self, job: Job, text: str) -> Any:
        reference = job.node.references[text]
        if self.task and reference.kind == "task":
            return value_of(self.task, {}, replace(reference, declared=False))
        return read(reference, job.frame)


def _as_text(reference: str) -> str:
    return f"To send the braces as text, double them: {{{{{reference}}}}}."
