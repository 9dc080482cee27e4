"""The last guard against a repeated effect, for what a survey cannot foresee.

An edit or a `redo` can give an effect another place: its step is renamed, its item has a new value, or a model words
the call anew. It would then look like new work. So before any effect starts, it is compared with the finished effects
that may have been left behind in that way.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from flowgraph.durable.places import places_around
from flowgraph.durable.records import Stamp
from flowgraph.durable.work import Work
from flowgraph.store.rows import Record


class Exposure(NamedTuple):
    """A finished effect that the call might meet again at another place."""

    record: Record
    under: str = ""  # where that could happen
    only_if_moved: bool = False  # nothing is known to have changed, so only other blocks around it would be a sign
    has_vanished: bool = False  # no step has its name or its code any more


class Exposures:
    def __init__(self, exposures: Iterable[Exposure], met: set[str]) -> None:
        """`met` grows with the places of the records that the call uses, which are then no longer in question."""
        self._met = met
        self._changed: set[str] = set()  # the places under which the call has replaced a record
        self._filed: dict[tuple[str, str, str], dict[str, Exposure]] = {}
        self._vanished: dict[str, list[Record]] = {}  # by what they were given
        for exposure in exposures:
            record = exposure.record
            if exposure.has_vanished:
                self._vanished.setdefault(record.given, []).append(record)
            for sign in (record.step, record.definition):
                for given in ("", record.given):
                    self._filed.setdefault((exposure.under, sign, given), {})[record.place] = exposure

    def __bool__(self) -> bool:
        return bool(self._filed)

    def note_replaced(self, place: str) -> None:
        """What follows that work may now get other items, which no survey saw coming."""
        self._changed.update(places_around(place))

    def alike(self, work: Work[Any], stamp: Stamp) -> Record | None:
        """One with the same name or the same code as the work."""
        return next(self._matches(work, stamp, ""), None)

    def equal(self, work: Work[Any], stamp: Stamp) -> Record | None:
        """One that is alike, and also has the same version and was given the same values."""
        return next((r for r in self._matches(work, stamp, stamp.given) if r.version == stamp.version), None)

    def vanished_with_input(self, stamp: Stamp) -> Record | None:
        """One whose step may have become the work's, by a new name and new code at once."""
        return next((record for record in self._vanished.get(stamp.given, ()) if record.place not in self._met), None)

    def _matches(self, work: Work[Any], stamp: Stamp, given: str) -> Iterator[Record]:
        for under in (*places_around(work.place), ""):
            for sign in (work.name, stamp.definition):
                filed = self._filed.get((under, sign, given), {})
                while filed and (first := next(iter(filed))) in self._met:
                    del filed[first]  # so that a wide fan-out does not read past them again for each item
                for record, _, only_if_moved, _ in filed.values():
                    is_undisturbed = only_if_moved and record.nesting == stamp.nesting and under not in self._changed
                    if record.place not in self._met and not is_undisturbed:
                        yield record
