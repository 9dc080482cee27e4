"""A prompt as typed parts: the user's data, kept apart from the wording that flowgraph puts around it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

from flowgraph.agents.template import Template
from flowgraph.common.errors import StepError
from flowgraph.durable.work import refuse_unless_replayed
from flowgraph.models.base import PromptLayout, PromptSection
from flowgraph.runtime.scheduler import Job
from flowgraph.steps.ancestry import Section
from flowgraph.values.file import File
from flowgraph.values.shown import Part, shown
from flowgraph.values.text import to_json


@dataclass(frozen=True, slots=True)
class Worded:
    """A section's value that flowgraph puts into words of its own. Only `data` is the user's."""

    data: Any
    words: Callable[[], str]


class Prompt:
    """A filled template, if there is one, and then sections between tags. Nothing is rendered until it is asked for."""

    def __init__(
        self, sections: Sequence[Section], template: Template | None = None, values: Mapping[str, Any] | None = None
    ) -> None:
        """`values` has a value for each reference in `template`."""
        self.sections = sections
        self._template = template
        self._values = values or {}

    @property
    def given(self) -> list[tuple[str, Any]]:
        """The user's template and the data that the prompt shows, by name, with none of flowgraph's wording."""
        given = [("prompt", self._template.text), *self._values.items()] if self._template else []
        for _, name, value, number in self.sections:
            data = value.data if isinstance(value, Worded) else value
            given.append((name if number is None else f"{name}#{number}", data))
        return given

    @cached_property
    def parts(self) -> list[Part]:
        """The rendered pieces. What other prompts may show too is a piece by itself, so that it is kept once."""
        parts: list[Part] = []
        if self._template:
            for piece in self._template.pieces:
                parts += (
                    [piece]
                    if isinstance(piece, str)
                    else shown(self._values[piece.reference], f"{{{piece.reference}}}")
                )
            parts += ["\n\n"] * bool(self.sections)
        return [*parts, *self._tagged()]

    def layout(self, content: Any) -> PromptLayout | None:
        """What `content` was written from, if it is tagged sections and nothing else."""
        if self._template or not self.sections or self._is_bare:
            return None
        pairs = zip(self.sections, self._insides, strict=True)
        return PromptLayout(content, [PromptSection(section.kind, section.name, inside) for section, inside in pairs])

    @property
    def text(self) -> str:
        """The prompt for a step that takes only text."""
        texts = [part for part in self.parts if isinstance(part, str)]
        if len(texts) < len(self.parts):
            file = next(part for part in self.parts if isinstance(part, File))
            raise StepError(
                f"This step takes only text, and its prompt holds {file!r}. "
                "Give the file to a flowgraph Agent, or turn it into text in an earlier step."
            )
        return "".join(texts)

    def content(self, images: Sequence[File] = ()) -> str | list[dict[str, Any]]:
        """The user message's content in OpenAI's chat format, with `images` last."""
        content: list[dict[str, Any]] = []
        # Providers refuse a message with no text, and a part that is only white space.
        for is_text, run in groupby(self.parts, lambda part: isinstance(part, str)):
            if not is_text:
                content += [file.part for file in run if isinstance(file, File)]
            elif (text := "".join(map(str, run))).strip():
                content.append({"type": "text", "text": text})
        content = content or [{"type": "text", "text": "(empty)"}]
        if len(content) == 1 and "text" in content[0] and not images:
            return str(content[0]["text"])
        return [*content, *(image.part for image in images)]

    @cached_property
    def _insides(self) -> list[list[Part]]:
        return [
            list(_messages(value)) if kind == "conversation" else _inside(kind, name, value)
            for kind, name, value, _ in self.sections
        ]

    @property
    def _is_bare(self) -> bool:
        """A lone task or input goes as it is, without tags."""
        is_lone = len(self.sections) == 1 and self.sections[0].kind in ("task", "input")
        return is_lone and any(isinstance(part, File) or part.strip() for part in self._insides[0])

    def _tagged(self) -> list[Part]:
        """Each section between tags that name it."""
        if self._is_bare:
            return self._insides[0]
        parts: list[Part] = []
        for (kind, name, _, number), inside in zip(self.sections, self._insides, strict=True):
            named = "" if name == kind else f" {'name' if kind == 'item' else 'of'}={to_json(name)}"
            opening = f"<{kind}{named}" + ("" if number is None else f' round="{number}"') + ">\n"
            parts += ["\n\n" + opening if parts else opening, *inside, f"\n</{kind}>"]
        return parts


def _messages(history: Sequence[Mapping[str, Any]]) -> Iterator[Part]:
    for index, message in enumerate(history):
        yield ("\n\n" if index else "") + f"{message['role']}: "
        yield from shown(message["content"], "The history")


def _inside(kind: str, name: str, value: Any) -> list[Part]:
    if isinstance(value, Worded):
        return [value.words()]
    return shown(value, f"The output of '{name}'" if kind in ("output", "turn") else f"The {kind}")


def showable(job: Job, prompt: Prompt) -> Prompt:
    """Raises `StepError` if a value in the prompt has no faithful form, unless the job may yet be replayed."""
    try:
        _ = prompt.parts
    except StepError as error:
        refuse_unless_replayed(job, error)
        return Prompt([])
    return prompt


class _SharedTexts(dict[str, str]):
    """One copy of each piece that a run's prompts repeat."""


def note_prompt(job: Job, prompt: Prompt, model: str = "", system: str = "") -> None:
    shared = job.run.shared(_SharedTexts)
    job.note("prompt", model=model, system=system, user=[shared.setdefault(t, t) for t in map(str, prompt.parts)])
