"""A forked child inherits its parent's loops, locks and sockets, but not the threads that serve them."""

import gc
import os
from collections.abc import Callable


def after_fork(in_child: Callable[[], None], **in_parent: Callable[[], None]) -> None:
    """`in_parent` takes `before` and `after_in_parent`."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=in_child, **in_parent)


def never_finalize(inherited: object) -> None:
    """A forked child shares its parent's sockets and selector, so to close them, even at exit, cuts the parent off."""
    # The list holds itself, so only the collector could free it, and the collector never looks at what is frozen.
    keeper = [inherited]
    keeper.append(keeper)
    gc.freeze()
