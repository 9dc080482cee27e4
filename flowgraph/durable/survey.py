"""A trial pass over a stored run that spends nothing, to see what has been edited before anything is done.

The flow runs as usual, but every record is replayed, edited or not, so that the run unfolds as it did before. Work with
no record gives `UNKNOWN`. `edits.py` then reads what was met.
"""

from dataclasses import dataclass
from typing import Any, Self, TypeVar

from flowgraph.durable.records import BEGUN, UNSTORABLE, ReadsRecords, Records, Stamp, failure_at, is_caught, is_effect
from flowgraph.durable.work import NotStored, Work
from flowgraph.runtime.outcome import FailedInside, Interrupt
from flowgraph.runtime.scheduler import Job
from flowgraph.store.rows import Record, Standing
from flowgraph.values.errors import Unreadable

T = TypeVar("T")


class _Unknown(dict[str, Any]):
    """Every field of it is unknown too, so that the steps that read one are still reached."""

    def get(self, *_: Any) -> Self:
        return self


UNKNOWN = _Unknown()


@dataclass(slots=True)
class Visit:
    """One piece of work that the survey met."""

    work: Work[Any]
    stamp: Stamp
    record: Record | None
    edited: bool = False  # its record is out of date
    new: bool = False  # it has no record, and would have to be done
    is_effect: bool = False  # it has finished, and had an effect
    unreadable: str = ""  # why its record cannot be read

    @property
    def is_stale(self) -> bool:
        return self.edited or bool(self.unreadable)


class Survey(ReadsRecords):
    def __init__(self, records: Records, retry_failed: bool) -> None:
        self.records = records
        self.visits: dict[Job, list[Visit]] = {}
        self.retried: set[Job] = set()  # their caught failures are to be tried again
        self._retry_failed = retry_failed

    def enter(self, work: Work[Any]) -> None:
        job = work.job
        if job in self.visits:
            return
        self.visits[job] = []
        stamp = Stamp.of(work, self.records.digests)
        if (failure := self.records.failure_of(work, stamp)) and is_caught(job.frame):
            edited = stamp.differs_from(failure, as_effect=False)
            self.visits[job].append(Visit(work, stamp, failure, edited))
            if self._retry_failed:
                self.retried.add(job)
            raise FailedInside(failure_at(job, self.records.json_of(failure)))

    async def once(self, work: Work[T]) -> T:
        self.enter(work)
        stamp = Stamp.of(work, self.records.digests)
        found = self.records.find(work, stamp)
        record = None if found is None or found.standing == Standing.LAPSED else found
        visit = Visit(work, stamp, record)
        self.visits[work.job].append(visit)
        try:
            if record is None:
                if begun := self.records.by_place.get(work.place + BEGUN):
                    visit.edited = stamp.differs_from(begun, as_effect=False)
                # A question that was never put is new, though the survey can go on as if the answer were yes.
                visit.new = work.kind == "answer" and found is None
                return await work.assume()
            visit.is_effect = is_effect(record, work)
            visit.edited = stamp.differs_from(record, as_effect=visit.is_effect)
            return None if record.kind == UNSTORABLE else work.decode(self.records.texts.unpack(record.value))  # type: ignore[return-value]
        except NotStored:
            visit.new = True
        except Unreadable as error:
            visit.unreadable = str(error)
        work.job.value = UNKNOWN
        raise Interrupt("completed")
