"""The texts that 0.1 made of a run's data: prompts, a swarm's findings and what a memory was given."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from flowgraph.agents.prompted import Prompted
from flowgraph.blocks.handoff import Findings
from flowgraph.format_1.team import team_note
from flowgraph.format_1.values import to_json, to_text
from flowgraph.format_1.view import Section, ancestry, visible
from flowgraph.runtime.reading import One, read, value_of
from flowgraph.runtime.scheduler import Frame, Job
from flowgraph.syntax.names import canonical, is_plain

_BRACES = re.compile(r"\{\{([^{}\n]+)\}\}|\{([^{}\n]+)\}")


def render(sections: Sequence[Section]) -> str:
    if len(sections) == 1 and sections[0].kind in ("task", "input") and (text := to_text(sections[0].value)).strip():
        return text
    tagged = []
    for kind, name, value, number in sections:
        named = "" if name == kind else f" {'name' if kind == 'item' else 'of'}={to_json(name)}"
        numbered = "" if number is None else f' round="{number}"'
        tagged.append(f"<{kind}{named}{numbered}>\n{to_text(value)}\n</{kind}>")
    return "\n\n".join(tagged)


def prompt_of(step: Prompted, job: Job) -> str:
    notes = list(_notes(step, job))
    read_names: list[str] = []

    def value(text: str) -> Any:
        read_names.append(text.partition(".")[0])
        return _read(step, job, text)

    def fill(match: re.Match[str]) -> str:
        inside = match[1] or match[2]
        if not (is_plain(inside) and any(map(str.isalpha, inside))):
            return match[0]
        return f"{{{inside}}}" if match[1] else to_text(value(canonical(inside)))

    filled, sections = None, []
    if step.template is not None:
        filled = _BRACES.sub(fill, step.template)
    elif step.context == "input":
        read_names += [] if job.node.parents else ["task"]
        sections = [Section("input", "input", step.task.value if step.task and not job.node.parents else job.input)]
    elif step.context is not None:
        texts = dict.fromkeys(step.context)
        sections = [Section(text if text in ("task", "item") else "output", text, value(text)) for text in texts]
    else:
        read_names.append("task")
        sections = _all_before(step, job)
    if step.task and "task" not in read_names:
        notes.insert(0, Section("task", "task", step.task.value))
    if filled is not None:
        return f"{filled}\n\n{render(notes)}" if notes else filled
    cut = len(sections) - (bool(sections) and sections[-1].kind == "item")
    return render([*sections[:cut], *notes, *sections[cut:]])


def _all_before(step: Prompted, job: Job) -> list[Section]:
    sections = visible(job)
    if step.task:
        sections = [Section("task", "task", step.task.value), *(s for s in sections if s.kind != "task")]
    if history := job.run.options.history:
        said = "\n\n".join(f"{message['role']}: {to_text(message['content'])}" for message in history)
        sections.insert(0, Section("conversation", "conversation", said))
    return sections


def _read(step: Prompted, job: Job, text: str) -> Any:
    if (reference := job.node.references.get(text)) is None:  # today it is taken for code, as in `const {item} =`
        return {section.name: section.value for section in ancestry(job)}.get(text)
    if step.task and reference.kind == "task":
        return value_of(One(step.task.value), {}, replace(reference, declared=False))
    return read(reference, job.frame)


def _notes(step: Prompted, job: Job) -> Iterator[Section]:
    for kind, name, value, _ in step.notes(job) if step.notes else ():
        if kind == "team":
            yield Section(kind, name, team_note(job, value.data))
        elif kind == "memory":
            yield Section(kind, name, value)
    if (swarm := job.frame.outer and job.frame.owner) and swarm.node.step.takes_turns:
        yield from findings_in(swarm.frames[: job.frame.path[-1]])


def findings_in(turns: Sequence[Frame]) -> list[Section]:
    found = []
    for job in (job for turn in turns for job in (turn.jobs if turn.jobs[0].find(Findings) else turn.walk())):
        if findings := job.find(Findings):
            found.append(Section("turn", job.node.name, _worded(findings)))
        elif job.status == "completed" and job.node.step.takes_slot:
            found.append(Section("turn", job.node.name, job.value))
    return [section for section in found if to_text(section.value)]


def _worded(findings: Findings) -> str:
    calls, said, handoff = findings.data
    lines = [f"{name}({to_text(arguments)}) gave: {told(data)}" for name, arguments, data in calls] + said
    if handoff:
        target, message, context = handoff
        lines.append(f"Handed off to {target}: {message}")
        lines += [f"Context: {to_json(context)}"] if context else []
    return "\n".join(lines)


def told(data: str | list[str]) -> str:
    """What a model was told of a tool call. `data` is its result, or holds the reason for which it was refused."""
    return data if isinstance(data, str) else f"Error: A person refused this call. {data[0]}".strip()


def transcript_of(frame: Frame) -> str:
    """What a memory was given to remember."""
    return "\n\n".join(f"{role}: {to_text(content)}" for role, content in (("User", frame.task), *_rows(frame)))


def _rows(frame: Frame) -> Iterator[tuple[str, Any]]:
    for job in frame.jobs:
        if job.node.step.exports or job.node.step.takes_turns:
            for inner in job.frames:
                yield from _rows(inner)
        elif job.status == "completed" and job.node.step.shown:
            findings = job.find(Findings)
            content = _worded(findings) if findings and job.value == "" else job.value
            yield "User (agent)" if job.node.name == "User" else job.node.name, content
