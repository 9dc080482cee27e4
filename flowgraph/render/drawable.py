"""The ways to see a flow, a pattern or a run. What does the work is imported when it is first asked for."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flowgraph.compiler.graph import Body
from flowgraph.render.diagram import Drawable
from flowgraph.runs.trace import Trace

if TYPE_CHECKING:
    from flowgraph.render.picture import Picture


class DrawableFlow(Drawable):
    @property
    def drawn_body(self) -> Body:
        raise NotImplementedError

    def _picture(self, fold: bool, direction: str, waits: bool) -> "Picture":
        from flowgraph.render.compose import compose
        from flowgraph.render.outline import outline_of

        return compose(outline_of(self.drawn_body, waits=waits), fold, direction)

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        from flowgraph.render.notebook import diagram_bundle

        return diagram_bundle(self)


class DrawableRun(Drawable):
    """All of it comes from `trace`, so that a stored run is seen just as a fresh one is."""

    @property
    def trace(self) -> Trace:
        raise NotImplementedError

    def _picture(self, fold: bool, direction: str, waits: bool) -> "Picture":
        from flowgraph.render.run_picture import run_picture

        if waits:
            raise ValueError("waits=True is for a flow. A run's diagram shows its critical path.")
        return run_picture(self.trace, fold, direction)

    def to_html(self) -> str:
        """The run viewer: one page that needs no network. It holds every prompt and reply."""
        from flowgraph.render.viewer import viewer_page

        return viewer_page(self.trace)

    def view(self, path: str | os.PathLike[str]) -> Path:
        """Write the run viewer to a file."""
        path = Path(path).expanduser()
        path.write_bytes(self.to_html().encode())
        return path

    def rows(self) -> list[dict[str, Any]]:
        """A dict for each step, for `pandas.DataFrame(result.rows())`."""
        from flowgraph.render.rows import rows_of

        return rows_of(self.trace)


class TracedRun(DrawableRun):
    """A run known only by its trace, as `Store.trace` gives it."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    @property
    def trace(self) -> Trace:
        return self._trace
