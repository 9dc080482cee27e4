"""Tells Ctrl-C from other cancellations.

`asyncio.run` and Jupyter answer it by cancelling the task, and a `for` loop by closing its stream. The first looks just
like a timeout's doing, and the second like a `break`.
"""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any


class _CountingHandler:
    """Stands in front of the handler of SIGINT while any call needs it."""

    presses = 0

    def __init__(self, behind: Callable[..., Any]) -> None:
        self.behind = behind
        self.users = 0

    def __call__(self, *arguments: Any) -> None:
        _CountingHandler.presses += 1
        self.behind(*arguments)


def presses() -> int:
    """Any thread may ask, but only `counting` on the main thread makes it grow."""
    return _CountingHandler.presses


@contextmanager
def counting() -> Iterator[None]:
    present = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(present):
        yield
        return
    handler = present if isinstance(present, _CountingHandler) else _CountingHandler(present)
    behind = handler.behind
    handler.users += 1
    signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        handler.users -= 1
        if not handler.users and signal.getsignal(signal.SIGINT) is handler:
            with suppress(ValueError):  # the collector may close an abandoned call on another thread
                signal.signal(signal.SIGINT, behind)
