"""Ctrl-C, SIGTERM and a closed terminal all stop a command in the same orderly way."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from flowgraph.common.forks import after_fork

_STOPPING = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]
_SAME_REQUEST_SECONDS = 1.0

_closing_writes: list[Callable[[], None]] = []
_usual_handlers: dict[int, Any] = {}


class Signalled(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number


def exit_status(interrupt: KeyboardInterrupt) -> int:
    """As a shell reports it: 130 for Ctrl-C, and 143 for SIGTERM."""
    return 128 + (interrupt.number if isinstance(interrupt, Signalled) else signal.SIGINT)


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Each signal raises `Signalled`. One that closely follows another is ignored, so that tidying up can begin."""
    last = -math.inf

    def stop(number: int, frame: object) -> None:
        nonlocal last
        if (now := time.monotonic()) - last > _SAME_REQUEST_SECONDS:
            last = now
            raise Signalled(number)

    with _handled_by(stop) as usual:
        _usual_handlers.update(usual)
        try:
            yield
        except Signalled as interrupt:
            raise SystemExit(exit_status(interrupt)) from None
        finally:
            while _closing_writes:
                _closing_writes.pop()()
            _usual_handlers.clear()


def before_stopping(closing_write: Callable[[], None]) -> None:
    """Have `stopping_on_signals` call this at its end. It must do nothing if it has been called already.

    A `with` block is not enough, since a signal can come between the block's end and the first line of `__exit__`.
    """
    if _usual_handlers:
        _closing_writes.append(closing_write)


@contextmanager
def signals_held() -> Iterator[None]:
    """A signal that comes during the block takes effect after it."""
    held: list[int] = []
    try:
        with _handled_by(lambda number, frame: held.append(number)):
            yield
    finally:
        if held:
            signal.raise_signal(held[0])


@contextmanager
def _handled_by(handler: Callable[[int, Any], None]) -> Iterator[dict[int, Any]]:
    """Yields the earlier handlers. A signal that is ignored, as under nohup, stays so."""
    numbers = _STOPPING if threading.current_thread() is threading.main_thread() else []  # only it gets signals
    earlier: dict[int, Any] = {n: h for n in numbers if (h := signal.getsignal(n)) not in (signal.SIG_IGN, None)}
    try:
        _install(dict.fromkeys(earlier, handler))
        yield earlier
    finally:
        _install(earlier)


def _install(handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler)


# A function may use a pool of forked workers, which ends them with SIGTERM.
after_fork(lambda: _install(_usual_handlers))
