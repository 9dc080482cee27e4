"""What a store gives back, and the changes that can be written to one.

A field called *packed* holds JSON in which long texts are references; `texts.py` reads and writes those.
"""

from dataclasses import dataclass
from enum import IntEnum, StrEnum
from typing import NamedTuple

from flowgraph.runtime.usage import Usage


class Effect(IntEnum):
    """Whether a record's work changed something outside the run."""

    NONE = 0
    OWN = 1  # the step or tool was not marked pure
    INSIDE = 2  # an effect finished in a run that it started, so marking it pure later changes nothing


class Standing(StrEnum):
    """What an earlier call decided about a record."""

    HOLDS = ""
    ADRIFT = "adrift"  # an effect whose foundations a call could replace, so the run may never come to it again
    RETIRED = "retired"  # an effect that `redo` named, and that the run has since passed by
    RELEASED = "released"  # an effect that `redo` named, and that waits for its approvals to be given again
    LAPSED = "lapsed"  # an answer that must be given again, or what is left of a record that has moved


class Record(NamedTuple):
    """Finished work. It is found by `place`; `definition` and `given` are digests that tell whether it was edited."""

    place: str
    step: str
    kind: str
    value: str  # packed
    definition: str
    given: str
    nesting: str = ""  # the blocks around the step
    effect: int = Effect.NONE
    version: str = ""
    constants: str = ""
    serial: int = 0  # tells the calls of one tool apart in `Context.key`
    generation: int = 0  # how often it has been redone
    standing: str = Standing.HOLDS


class OldRecord(NamedTuple):
    """A record of format 1, which is found by a digest of its place, its definition and its input together."""

    key: bytes
    step: str
    kind: str
    value: str  # packed


@dataclass(frozen=True, slots=True)
class StoredRun:
    number: int
    id: str
    batch: str | None
    status: str  # a result's status, or `running`, or `waiting` for a task of a batch that has not started
    owner: str | None  # the lease of the call that holds it
    answered: bool  # it has answers that no call has acted on yet
    format: int  # of the store in which it began
    updated: float
    flow: str  # this and the next three are packed and sealed
    task: str
    settings: str
    summary: str | None
    usage: Usage  # over all its calls


@dataclass(frozen=True, slots=True)
class StoredBatch:
    """Each call of a batch is an edition. Its tasks are the runs that the editions from `settled` on have met."""

    id: str
    owner: str | None
    format: int
    updated: float
    edition: int
    settled: int  # the last edition that met all of its tasks
    size: int | None  # the tasks of the last edition, if their number is known
    settings: str  # sealed JSON


class StoredRequest(NamedTuple):
    """A request for a person's answer. `record` is what the answer is to be stored as, less its value."""

    run: int
    run_id: str
    id: str
    request: str  # packed and sealed
    record: str | None  # sealed JSON; format 1 had none
    pending: bool
    answer: str | None  # sealed JSON


class EventChunk(NamedTuple):
    number: int
    first_of_call: int  # the number of the first chunk that the same call wrote
    seq: int  # of its last event
    data: bytes


class AddRun(NamedTuple):
    """A run that is there already only takes the `position` and `edition`, if they are given."""

    id: str
    batch: str | None
    position: int | None
    edition: int | None
    status: str
    time: float
    flow: str
    task: str
    settings: str


class BeginRun(NamedTuple):
    run: int
    time: float
    flow: str
    task: str
    settings: str


class SetUsage(NamedTuple):
    run: int
    calls: int
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    reasoning_tokens: int
    cost: float | None


class EndRun(NamedTuple):
    run: int
    time: float
    status: str
    summary: str | None  # `None` keeps the one that is there


class ReleaseRun(NamedTuple):
    run: int
    owner: str


class PutRecord(NamedTuple):
    run: int
    record: Record


class DropRecord(NamedTuple):
    run: int
    place: str


class DropOldRecord(NamedTuple):
    run: int
    key: bytes


class PutRequest(NamedTuple):
    run: int
    id: str
    request: str
    record: str


class PutAnswer(NamedTuple):
    run: int
    id: str
    answer: str


class MarkAnswered(NamedTuple):
    run: int
    time: float


class WithdrawRequests(NamedTuple):
    """The run no longer waits for any request but those in `but`, a JSON list of ids."""

    run: int
    but: str


class PutText(NamedTuple):
    digest: str
    text: str
    parts: str  # a JSON list of the digests that it refers to


class UseText(NamedTuple):
    """Keeps a text, and those that it refers to, for as long as the run is kept."""

    run_id: str
    digest: str


class PutEvents(NamedTuple):
    run: int
    number: int
    first_of_call: int
    seq: int
    data: bytes


class PutBatch(NamedTuple):
    id: str
    time: float
    edition: int
    settled: int
    size: int | None
    settings: str


class TouchBatch(NamedTuple):
    id: str
    time: float


class ReleaseBatch(NamedTuple):
    id: str
    owner: str


class PutReply(NamedTuple):
    key: bytes
    value: str
    time: float


Change = (
    AddRun | BeginRun | SetUsage | EndRun | ReleaseRun | PutRecord | DropRecord | DropOldRecord | PutRequest | PutAnswer
    | MarkAnswered | WithdrawRequests | PutText | UseText | PutEvents | PutBatch | TouchBatch | ReleaseBatch | PutReply
)  # fmt: skip
