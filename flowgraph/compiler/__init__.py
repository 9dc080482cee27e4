"""AST to a checked and optimized graph."""

from flowgraph.compiler.compile import compile_flow

__all__ = ["compile_flow"]
