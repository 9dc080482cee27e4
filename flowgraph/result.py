"""A run's result, with the ways to see it."""

from flowgraph.runtime.result import RunResult


class Result(RunResult):
    """What a run gave and did: `output`, `outputs`, `status`, `failures`, `pending`, `history`, `usage`, `graph`."""
