"""The critical path of a run."""

from flowgraph.runs.trace import Trace


def critical_path(trace: Trace) -> list[int]:
    """The steps that set the run's length, first to last: from the last to end, back through what let each start."""
    steps = trace["steps"]
    owners = {frame["owner"] for frame in trace["frames"]}
    # A block ends with its last step, but an agent or a function goes on after the runs that it started.
    ended = [
        (step["ended"], number)
        for number, step in enumerate(steps)
        if "ended" in step and (number not in owners or step["kind"] in ("agent", "function"))
    ]
    path = [max(ended)[1]] if ended else []
    while path and "cause" in steps[path[-1]]:
        path.append(steps[path[-1]]["cause"])
    return path[::-1]
