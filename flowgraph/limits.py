"""Limits on input. Raise one by assigning to it, or with the variable `FLOWGRAPH_MAX_<NAME>`."""

import os


def _limit(name: str, default: int) -> int:
    return int(os.environ.get(f"FLOWGRAPH_MAX_{name}", default))


text_bytes = _limit("TEXT_BYTES", 4 * 1024 * 1024)
nesting = _limit("NESTING", 50)
items = _limit("ITEMS", 10_000)
nodes = _limit("NODES", 1_000_000)
edges = _limit("EDGES", 2_000_000)
reply_bytes = _limit("REPLY_BYTES", 64 * 1024 * 1024)
reply_seconds = _limit("REPLY_SECONDS", 2 * 60 * 60)
repeated_tokens = _limit("REPEATED_TOKENS", 200_000)


def past(name: str, what: str) -> str:
    """The message for input past the limit called `name`."""
    return (
        f"{what}: the limit is {globals()[name]:,}. "
        f"To raise it, set flowgraph.limits.{name} or FLOWGRAPH_MAX_{name.upper()}."
    )
