"""The last guard against a repeated effect: finished effects that an edit may have moved to another place."""

from collections.abc import Iterable
from typing import Any

from flowgraph.durable.edits import Exposure
from flowgraph.durable.records import Stamp
from flowgraph.durable.work import Work
from flowgraph.store.rows import Record


class Exposures:
    """New work is taken for one of them if it has the same name or the same code. `met` are found at their own places."""

    def __init__(self, exposures: Iterable[Exposure]) -> None:
        self._alike: dict[str, dict[str, Exposure]] = {}  # by name and by definition, and then by place
        self._equal: dict[str, list[Exposure]] = {}  # by what it was given
        for exposure in exposures:
            record = exposure.record
            for sign in (record.step, record.definition):
                self._alike.setdefault(sign, {})[record.place] = exposure
            self._equal.setdefault(record.given, []).append(exposure)

    def __bool__(self) -> bool:
        return bool(self._alike)

    def may_be(self, work: Work[Any], stamp: Stamp, met: set[str]) -> bool:
        for sign in (work.name, stamp.definition):
            alike = self._alike.get(sign, {})
            while alike and (first := next(iter(alike))) in met:
                del alike[first]
            if any(_fits(exposure, work, stamp, met) for exposure in alike.values()):
                return True
        return False

    def take_equal(self, work: Work[Any], stamp: Stamp, met: set[str]) -> Record | None:
        for exposure in self._equal.get(stamp.given, ()):
            record = exposure.record
            if (record.step == work.name or record.definition == stamp.definition) and _fits(
                exposure, work, stamp, met
            ):
                met.add(record.place)
                return record
        return None


def _fits(exposure: Exposure, work: Work[Any], stamp: Stamp, met: set[str]) -> bool:
    record = exposure.record
    if record.place in met or not work.place.startswith(exposure.under + "/"):
        return False
    return not exposure.only_if_moved or record.nesting != stamp.nesting
