"""The limit on what a fan-out repeats.

After `load -> keep -> each(keep) { judge }`, every item's prompt shows all the rows that `keep` read, so the tokens
grow with the square of the rows. Leaving them out would be a guess, as they may be rules that the agent needs. So they
are shown, and a run that would pay much for that stops and says how to choose.
"""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from flowgraph import limits
from flowgraph.common.errors import LimitError
from flowgraph.compiler import lists
from flowgraph.compiler.graph import Node
from flowgraph.durable.work import refuse_unless_replayed
from flowgraph.models.base import CHARACTERS_A_TOKEN
from flowgraph.runtime.scheduler import Frame, Job
from flowgraph.steps.ancestry import Holder, Section, items_behind
from flowgraph.values.file import File
from flowgraph.values.shown import shown
from flowgraph.values.text import fields_of

_CHARACTERS_A_FILE = 1000 * CHARACTERS_A_TOKEN  # about what a picture or a page costs

_Held = Sequence[tuple[Holder, Section]]


@dataclass
class _Tally:
    tokens: int = 0
    shown: set[tuple[Node, int, str]] = field(default_factory=set)  # the first time that an agent sees a list is free


def check_repeats(job: Job, held: _Held, trimmed: Collection[Holder]) -> None:
    """Count the lists in `held` that functions read to make the job's items, and raise `LimitError` past the limit."""
    sources = [frame.owner.node.step.read_to_make for frame in items_behind(job.frame) if frame.owner]
    read = [(holder, section) for holder, section in held if any(_as_written(holder) in made for made in sources)]
    if not read:
        return
    tally = job.run.shared(_Tally)
    calls = _calls_to_count(job)
    repeated: dict[Holder, str] = {}
    for holder, section in read:
        if _holds_lists(section.value):
            repeated[holder] = "the task" if holder == "task" else f"'{section.name}'"
            key = job.node, id(holder[0] if isinstance(holder, tuple) else holder), section.name
            if (repeats := calls - (key not in tally.shown)) > 0:
                tally.tokens += repeats * _characters_in_lists(section) // CHARACTERS_A_TOKEN
            tally.shown.add(key)
    if repeated and tally.tokens > limits.repeated_tokens:
        context = json.dumps(list(_context(job, held, {*trimmed, *repeated})), ensure_ascii=False)
        error = LimitError(
            f"Every item would send '{job.node.name}' the lists in {' and '.join(dict.fromkeys(repeated.values()))}, "
            f"which a function read to make the items. To leave them out, give the agent context={context}. "
            + limits.past("repeated_tokens", f"As it is, about {tally.tokens:,} tokens would be repeated")
        )
        refuse_unless_replayed(job, error)


def _as_written(holder: Holder) -> lists.Holder:
    if isinstance(holder, tuple):
        return holder[1]
    return holder.node if isinstance(holder, Job) else holder.body if isinstance(holder, Frame) else holder


def _calls_to_count(job: Job) -> int:
    """The first item to reach a step counts for its whole list, so that the run stops before any of those calls."""
    frame = job.frame
    while frame.outer and frame.owner and not frame.body.item_name:
        if len(frame.owner.node.step.arms) > 1 and not frame.body.caught:
            return 1  # a route's arm or a fallback, which few of the items may take
        frame = frame.outer
    assert frame.item and frame.owner
    if not frame.item.rows:
        return 1  # the items arrive one by one from another fan-out
    rows, _ = frame.item.rows[-1]
    step_and_round = job.node, job.frame.path[len(frame.path) :]
    if step_and_round in rows.counted:
        return 0
    rows.counted.add(step_and_round)
    return len(rows.values)


def _lists_in(value: Any) -> Iterator[Any]:
    pending, met = [value], set()
    for value in pending:  # grows as it goes
        if id(value) in met:
            continue
        met.add(id(value))
        if (fields := value if isinstance(value, Mapping) else fields_of(value)) is not None:
            pending += fields.values()
        elif isinstance(value, Collection) and not isinstance(value, str | bytes | bytearray):  # data frames too
            yield value


def _holds_lists(value: Any) -> bool:
    return any(True for _ in _lists_in(value))


def _characters_in_lists(section: Section) -> int:
    parts = shown(list(_lists_in(section.value)), f"'{section.name}'")
    return sum(_CHARACTERS_A_FILE if isinstance(part, File) else len(part) for part in parts)


def _context(job: Job, held: _Held, with_lists: Collection[Holder]) -> Iterator[str]:
    """References to what the agent sees now, apart from those lists."""
    for holder, section in held:
        if section.round is not None or (isinstance(holder, Frame) and section.name != holder.body.item_name):
            continue  # no reference names an earlier round, or the item of an earlier fan-out
        if holder not in with_lists:
            yield section.name
            continue
        for name, value in (fields_of(section.value) or {}).items():
            if isinstance(name, str) and not _holds_lists(value):
                yield f"{section.name}.{name}" if name.isidentifier() else f"{section.name}[{_quoted(name)}]"
    frame = job.frame
    while not frame.body.item_name:
        assert frame.outer
        frame = frame.outer
    yield frame.body.item_name


def _quoted(key: str) -> str:
    return "'" + key.replace("\\", "\\\\").replace("'", "\\'") + "'"
