"""The edited work that stood in one call, and what it would take to apply those edits after all."""

from typing import Any

from flowgraph.durable.foundations import Foundations, under_effect
from flowgraph.durable.places import place_of, places_around
from flowgraph.durable.records import Stamp
from flowgraph.durable.work import Work
from flowgraph.runtime.scheduler import Job


class Kept:
    def __init__(self, held_back_by: set[str]) -> None:
        """`held_back_by` names the effects that the survey found in the way of an edit."""
        self.names: set[str] = set()
        self.effects: list[Work[Any]] = []  # all that the call meets, since a new one may be built on kept work too
        self._held_back_by = held_back_by
        self._jobs: set[Job] = set()
        self._places_around: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self.names)

    def add(self, job: Job, name: str) -> None:
        self.names.add(name)
        self._jobs.add(job)
        self._places_around.update(places_around(place_of(job)))

    def stamp_for(self, outer: Work[Any], stamp: Stamp) -> Stamp:
        """For a call that started runs. It is replayed with no look inside, so its record must tell of kept work."""
        if outer.place not in self._places_around:
            return stamp
        self._jobs.add(outer.job)
        return stamp._replace(constants="built on kept work")

    def to_redo(self) -> list[str]:
        """What `redo` would have to name for the edits to take effect."""
        if not self.names:
            return []
        footings = [(work, under_effect(work.job)) for work in self.effects]
        shaken = Foundations(vertex for _, footing in footings for vertex in footing).resting_on(self._jobs)
        built_on = (work.name for work, footing in footings if work.job in self._jobs or not shaken.isdisjoint(footing))
        return sorted({*self.names, *self._held_back_by, *built_on})
