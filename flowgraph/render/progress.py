"""The run option `progress`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from flowgraph.compiler.graph import Body
from flowgraph.runtime.events import Event, Listener


async def _log(event: Event) -> None:
    if event.type in ("step_start", "step_end"):
        print(f"{event.step!a}: {event.status or 'started'}", file=sys.stderr)


@contextmanager
def showing_progress(choice: Any, body: Body) -> Iterator[Sequence[Listener]]:
    """The listeners that show a run's progress. `"log"` writes a line a step to standard error."""
    yield [_log] if choice else []
