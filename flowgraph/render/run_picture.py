"""The picture of a finished run."""

from flowgraph.render.compose import compose
from flowgraph.render.labels import status_line
from flowgraph.render.picture import Line, Picture
from flowgraph.render.run_outline import RunOutline
from flowgraph.render.text import duration, totals
from flowgraph.runs.trace import Trace
from flowgraph.runtime.usage import Usage


def run_totals(trace: Trace) -> list[str]:
    usage = sum((Usage.from_dict(step["usage"]) for step in trace["steps"] if "usage" in step), Usage())
    return [duration(trace["seconds"]), *totals(usage)]


def run_picture(trace: Trace, fold: bool = True, direction: str = "auto") -> Picture:
    picture = compose(RunOutline(trace, fold).parts([0]), fold, direction)
    status = trace["status"]
    picture.caption.append(status_line(status, " · ".join([status, *run_totals(trace)])))
    if any(box.critical for box in picture.walk()):
        picture.caption.append(Line("thick lines: the critical path", "critical"))
    return picture
