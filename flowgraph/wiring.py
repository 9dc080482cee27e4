"""Plugs the integrations into the core. See `common/plugins.py`."""

from typing import Any

from flowgraph.common import plugins
from flowgraph.integrations import frameworks


def _ray_executor() -> Any:
    from flowgraph.integrations.ray.executor import RayExecutor

    return RayExecutor()


def _spans(content: bool) -> Any:
    from flowgraph.integrations.otel.spans import Spans

    return Spans(content)


def _format_1() -> Any:
    import flowgraph.format_1 as format_1

    return format_1


def plug_in() -> None:
    plugins.ray_executor, plugins.spans, plugins.format_1 = _ray_executor, _spans, _format_1
    plugins.foreign_step, plugins.foreign_tool = frameworks.foreign_step, frameworks.foreign_tool
