"""A run as rows of role and content, in the patterns' output types."""

import json
import uuid
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from flowgraph.blocks.handoff import Findings
from flowgraph.runtime.scheduler import Frame, Job
from flowgraph.values.text import plain, to_text

OUTPUT_TYPES = ("all", "final", "list", "dict", "json", "yaml")


class Row(NamedTuple):
    role: str
    content: Any
    seconds_ago: float = 0.0


def check_output_type(output_type: str) -> str:
    if output_type not in OUTPUT_TYPES:
        raise ValueError(f"output_type must be one of {', '.join(OUTPUT_TYPES)}, not {output_type!r}.")
    return output_type


def calls_in(frame: Frame) -> Iterator[Job]:
    """The steps that gave an output, in written order."""
    for job in frame.jobs:
        if job.node.step.exports or job.node.step.kind == "swarm":
            for inner in job.frames:
                yield from calls_in(inner)
        elif job.status == "completed" and job.node.step.shown:
            yield job


def row_of(job: Job, now: float = 0.0) -> Row:
    """A swarm's turn that only hands off has no text, and is shown by what it did."""
    content = str(findings) if (findings := job.find(Findings)) and job.value == "" else job.value
    return Row(_role_of(job), content, now - (job.ended or now))


def _role_of(job: Job) -> str:
    return "User (agent)" if job.node.name == "User" else job.node.name  # `User` is the task's role


def as_text(rows: Iterable[Row]) -> str:
    return "\n\n".join(f"{row.role}: {to_text(row.content)}" for row in rows)


def formatted(rows: list[Row], output_type: str, *, timed: bool = False, numbered: bool = False) -> Any:
    """Any output type but `final`."""
    if output_type == "all":
        return as_text(rows)
    now = datetime.now(UTC)
    messages = [
        {"role": row.role, "content": row.content}
        | ({"timestamp": (now - timedelta(seconds=row.seconds_ago)).isoformat()} if timed else {})
        | ({"message_id": str(uuid.uuid4())} if numbered else {})
        for row in rows
    ]
    if output_type == "json":
        return json.dumps(plain(messages), indent=2, ensure_ascii=False)
    if output_type == "yaml":
        import yaml

        return yaml.safe_dump(plain(messages), allow_unicode=True, sort_keys=False)
    return messages
