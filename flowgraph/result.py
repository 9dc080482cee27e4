"""A run's result, with the ways to see it."""

from flowgraph.render.drawable import DrawableRun
from flowgraph.runs.result import RunResult


class Result(RunResult, DrawableRun):
    """What a run gave and did: `output`, `outputs`, `status`, `failures`, `pending`, `history`, `usage`, `graph`.

    `draw`, `view` and `rows` show what ran as a diagram, a page and a table.
    """

    def _repr_html_(self) -> str:
        from flowgraph.render.notebook import result_html

        return result_html(self, self)
