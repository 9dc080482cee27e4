"""Flow text to AST and back, with located errors."""

from flowgraph.syntax.errors import FlowError, Problems, did_you_mean, nearest
from flowgraph.syntax.formatter import format_flow
from flowgraph.syntax.parser import parse

__all__ = ["FlowError", "Problems", "did_you_mean", "format_flow", "nearest", "parse"]
