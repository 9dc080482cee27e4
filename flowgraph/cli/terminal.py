"""The answer goes to standard output and all else to standard error. On a terminal, text stays text."""

import json
import sys
from collections.abc import Sequence
from typing import Any, TextIO

from flowgraph.durable.requests import Pending, Reject
from flowgraph.render.text import printable
from flowgraph.runtime.events import with_path
from flowgraph.syntax import FlowError
from flowgraph.values.text import brief, plain
from flowgraph.workflow.inputs import using


def answer(text: str, stream: TextIO | None = None) -> None:
    """A pipe or a file gets the text as it is."""
    stream = stream or sys.stdout
    with using("the output" if stream is sys.stdout else getattr(stream, "name", "the results"), "write"):
        print(printable(text) if stream.isatty() else text, file=stream, flush=True)


def as_json_text(value: Any, indent: int | None = 2) -> str:
    """What a terminal could act on, or a reader take for a line end, is escaped in JSON's own way."""
    text = json.dumps(value, ensure_ascii=False, indent=indent)
    if text.replace("\n", "").isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else json.dumps(c)[1:-1] for c in text)


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def warn(warning: FlowError) -> None:
    say(f"{warning.place}: warning: {warning.summary}\n{warning.excerpt}")


def readable(value: Any) -> str:
    return value if isinstance(value, str) else as_json_text(plain(value))


def indented(text: str) -> str:
    """Set off by a bar, so that a model's text cannot pass for ours."""
    return "\n".join(f"  │ {line}" for line in text.split("\n"))


def table(rows: Sequence[Sequence[str]]) -> str:
    from rich.cells import cell_len

    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(c + " " * (w - cell_len(c)) for c, w in zip(row, widths, strict=True)) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def describe_request(request: Pending) -> str:
    wish = f"wants to call {request.tool} with" if request.tool else "waits for approval of"
    item = "" if plain(request.item) in (None, plain(request.input)) else f", for {brief(request.item)},"
    return f"[{request.id}] {with_path(request.step, request.path)}{item} {wish}:\n{indented(readable(request.input))}"


def can_ask() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def ask(request: Pending) -> bool | Reject | None:
    """A person's answer, or `None` if they leave it for later."""
    say(f"\n{describe_request(request)}")
    while (reply := _reply("Approve? [y]es, [n]o, [l]ater: ")) is not None:
        match reply.lower():
            case "y" | "yes":
                return True
            case "n" | "no":
                return Reject(_reply("Reason (optional): ") or "")
            case "l" | "later":
                break
    return None


def _reply(question: str) -> str | None:
    print(question, end="", file=sys.stderr, flush=True)
    line = sys.stdin.readline()
    return line.strip() if line else None
