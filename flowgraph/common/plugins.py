"""How the core reaches the packages that are built on it, without importing them.

`flowgraph/wiring.py` fills these in. Each imports its package when it is first called, so that a program pays only for
what it uses.
"""

from collections.abc import Callable
from typing import Any

ray_executor: Callable[[], Any]
"""Gives an `Executor`. The first call blocks for seconds."""

spans: Callable[[bool], Any]
"""Gives a `Tracer` that makes OpenTelemetry spans, with or without their content."""

foreign_step: Callable[[Any], Any]
"""Gives another framework's agent as a step, or `None` for anything else."""

foreign_tool: Callable[[Any], Any]
"""Gives another framework's agent or tool as a tool, or `None` for anything else."""

format_1: Callable[[], Any]
"""Gives the package that finds the records of a store of format 1."""
