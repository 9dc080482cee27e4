"""Keeps the garbage collector out of work that only builds."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collection() -> Iterator[None]:
    """A large graph makes little garbage, and the collector would walk it again and again as it grows."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@contextmanager
def loading_a_library() -> Iterator[None]:
    """What an import makes is there to stay, so it goes straight to the oldest generation, unexamined.

    The collector would otherwise add to a new process's time to its first answer, which is mostly these imports.
    """
    with without_collection():
        yield
        if not gc.get_freeze_count():  # or this would undo the program's own freeze
            gc.freeze()
            gc.unfreeze()
