"""Users' and models' text made safe to show, and the wording of numbers and statuses."""

import json
import re
from typing import Any

from flowgraph.runtime.usage import Usage
from flowgraph.values.text import plain

# Control codes, marks that reorder the text around them, and what UTF-8 or XML cannot hold.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_SPACES = re.compile(r"[ \t\r\n\u2028\u2029]+")

MARKS = {
    "failed": "✗",
    "running": "▸",
    "paused": "‖",
    "stopped": "■",
    "cancelled": "⊘",
    "completed": "✓",
    "skipped": "–",
    "waiting": "○",
}
"""A sign for each status, so that none is told by colour alone. The most pressing comes first."""


def printable(text: str) -> str:
    r"""`text` with no power over a terminal: an escape code is spelt `\x1b`. Line ends and tabs stay."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, most: int = 200) -> str:
    """`printable`, on one line, and cut to `most` characters."""
    line = printable(_SPACES.sub(" ", text[: most * 20]).strip())
    return line if len(line) <= most and len(text) <= most * 20 else line[: most - 1] + "…"


def shown(value: Any, indent: int | None = None) -> str:
    """Text as it is, and any other value as JSON."""
    try:
        return value if isinstance(value, str) else json.dumps(value, default=plain, ensure_ascii=False, indent=indent)
    except (TypeError, ValueError):  # keys that are not text, or a value that holds itself
        return repr(value)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms" if seconds >= 0.001 else "<1 ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def dollars(cost: float | None) -> str:
    if cost is None:
        return "cost unknown"
    return f"${cost:,.2f}" if cost >= 1 or not cost else f"${cost:.4f}" if cost >= 0.0001 else "<$0.0001"


def spending(usage: Usage) -> list[str]:
    """Tokens and cost, or nothing where no model answered."""
    return [counted(usage.total_tokens, "token"), dollars(usage.cost)] if usage.total_tokens or usage.cost != 0 else []


def totals(usage: Usage) -> list[str]:
    return [counted(usage.calls, "call"), *spending(usage)] if usage.calls else []
