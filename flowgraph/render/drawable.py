"""The ways to see a flow or a pattern."""

from flowgraph.compiler.graph import Body


class DrawableFlow:
    @property
    def drawn_body(self) -> Body:
        raise NotImplementedError
