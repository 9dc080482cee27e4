"""A job's place: where it stands in a run, in terms that survive a restart and an edit.

A place is a path, such as `/item:3f09c2…/clerk/tool:refund:9a41…`. What happens inside a step lies under its place.
"""

from collections.abc import Iterator

from flowgraph.runtime.scheduler import Frame, Job
from flowgraph.values.digests import digest


def place_of(job: Job) -> str:
    return f"{frame_place(job.frame)}/{job.node.address}"


def frame_place(frame: Frame) -> str:
    if frame.place is None:
        owner = frame.owner
        if owner is None:
            frame.place = ""
        else:
            around = frame_place(owner.frame) if owner.node.step.exports else place_of(owner)
            tag = _item_tag(frame) if frame.body.item_name else frame.tag
            frame.place = f"{around}/{tag}" if tag else around
    return frame.place


def _item_tag(frame: Frame) -> str:
    """An item is known by its value and by the items that it came from, so that a new row moves no other."""
    assert frame.item
    tags = [rows.tags[index] for rows, index in frame.item.rows]
    if len(tags) == 1 and not frame.item.sources:
        return f"item:{tags[0]}"
    return f"item:{digest(*map(frame_place, frame.item.sources), *tags).hex()}"


def rounds_in(place: str) -> tuple[str, ...]:
    """Which round of each loop, and which turn of each swarm, it lies in."""
    return tuple(part for part in place.split("/") if part.startswith("round:"))


def places_around(place: str) -> Iterator[str]:
    """The places that it lies under, innermost first."""
    while place := place.rpartition("/")[0]:
        yield place
