"""The arguments and options that several commands share."""

from enum import StrEnum
from typing import Annotated

from typer import Argument, Option


class Executor(StrEnum):
    threads = "threads"
    ray = "ray"


class Theme(StrEnum):
    auto = "auto"
    light = "light"
    dark = "dark"


class Direction(StrEnum):
    auto = "auto"
    right = "right"
    down = "down"


def _run_names(incomplete: str) -> list[str]:
    from flowgraph.common.errors import StoreError
    from flowgraph.store.opening import open_store

    try:
        with open_store(True, create=False) as store:
            return [name for name in store.newest(50) if name.startswith(incomplete)]
    except StoreError:
        return []


File = Annotated[str, Argument(metavar="FILE", help="A workflow file.")]
FileOrText = Annotated[str, Argument(metavar="FILE", help="A workflow file, or a flow's text such as 'a -> b, c'.")]
Run = Annotated[str, Argument(metavar="RUN", help="A run's or a batch's id, or 'last'.", autocompletion=_run_names)]
Imports = Annotated[bool, Option("--import", help="Import the file's Python code, and check that too.")]
StorePath = Annotated[str | None, Option(metavar="PATH", help="A store other than the default one.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Show no progress or cost.")]
NoAsk = Annotated[bool, Option("--no-ask", help="Pause at an approval, even on a terminal.")]
Model = Annotated[
    str | None,
    Option(
        "--model",
        "-m",
        metavar="MODEL",
        help="For every agent: a litellm name, NAME@http://host:port/v1 or local/NAME.",
    ),
]
Images = Annotated[list[str] | None, Option(metavar="PATH|URL", help="A picture for every agent.")]
KeyVariable = Annotated[str | None, Option(metavar="NAME", help="The environment variable with the key for --model.")]
Results = Annotated[
    str | None, Option("--output", "-o", metavar="PATH", help="A batch's results: .jsonl, .csv or .tsv.")
]
Redo = Annotated[
    list[str] | None, Option(metavar="STEP", help="Do this step's or tool's effects again where an edit changes them.")
]
Keep = Annotated[bool, Option("--keep", help="Keep finished effects, and all they were built on, despite an edit.")]
Concurrency = Annotated[int | None, Option(metavar="N", help="Steps in flight at once (16).")]
Timeout = Annotated[float | None, Option(metavar="SECONDS", help="For the run, or for each task of a batch.")]
StepTimeout = Annotated[float | None, Option(metavar="SECONDS", help="For each step.")]
MaxCalls = Annotated[int | None, Option(metavar="N", help="The most model calls that this command makes.")]
MaxCost = Annotated[float | None, Option(metavar="DOLLARS", help="The most that this command spends.")]
Cache = Annotated[bool | None, Option("--cache/--no-cache", help="Reuse replies from earlier runs.")]
ExecutorName = Annotated[Executor | None, Option(help="Where functions and tools run.")]
Otel = Annotated[bool, Option("--otel", help="Report OpenTelemetry spans.")]
OtelContent = Annotated[bool, Option("--otel-content", help="Report spans that hold prompts and replies too.")]
ThemeName = Annotated[Theme, Option(help="For which background.")]
DirectionName = Annotated[Direction, Option(help="Which way the flow goes.")]
