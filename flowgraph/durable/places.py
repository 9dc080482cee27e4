"""A job's place: where it stands in a run, in terms that survive a restart and unrelated edits."""

from __future__ import annotations

from typing import TYPE_CHECKING

from flowgraph.values.digests import digest

if TYPE_CHECKING:
    from flowgraph.runtime.frame import Frame
    from flowgraph.runtime.job import Job


def place_of(job: Job) -> str:
    return f"{frame_place(job.frame)}/{job.node.place}"


def frame_place(frame: Frame) -> str:
    if frame.place is None:
        tag = frame.tag if isinstance(frame.tag, str) else frame.tag(frame)
        frame.place = digest(place_of(frame.owner), tag).hex() if frame.owner else ""
    return frame.place


def with_path(name: str, path: tuple[int, ...] | list[int]) -> str:
    """`find[3]`: a step and its item, round or turn."""
    return name + "".join(f"[{number}]" for number in path)
