"""The commands. Each reads its arguments and hands over, importing only what it needs so that it starts quickly."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer
from typer import Argument, Option

from flowgraph.cli import flags
from flowgraph.cli.exits import BAD_INPUT
from flowgraph.cli.signals import stopping_on_signals
from flowgraph.cli.sketch import inspected, is_flow_text
from flowgraph.cli.tasks import Format, TaskFile
from flowgraph.cli.terminal import answer, as_json_text, say, warn
from flowgraph.common.errors import StoreError
from flowgraph.durable.refusals import EditError
from flowgraph.flow import Flow
from flowgraph.models import ModelError
from flowgraph.render import DrawError
from flowgraph.runs.result import RunError
from flowgraph.runtime.options import Options
from flowgraph.workflow.inputs import InputError, using
from flowgraph.workflow.loader import Workflow

app = typer.Typer(
    name="flowgraph",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_RUN_OPTIONS = ("concurrency", "timeout", "step_timeout", "max_calls", "max_cost", "cache", "executor", "optimize")


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe gets UTF-8 in any locale, as JSON must be, and no answer is lost to one character.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    atexit.register(gc.freeze)  # a last collection of all that was imported would be a good part of a short command
    try:
        app(arguments, prog_name="flowgraph")
    except (ValueError, StoreError, ModelError, DrawError, ImportError) as error:  # an ImportError names an extra
        cause = error.cause if isinstance(error, RunError) else None
        say(cause.worded(command_line=True) if isinstance(cause, EditError) else str(error))
        sys.exit(BAD_INPUT)


def _print_version(asked: bool) -> None:
    if asked:
        answer(f"flowgraph {sys.modules['flowgraph'].__version__}")
        raise typer.Exit


@app.callback()
def _flowgraph(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Compile and run multi-agent workflows. Exit status: 0 done, 1 the run failed, 2 bad input, 3 paused."""


def _run_options(given: dict[str, Any]) -> dict[str, Any]:
    """The run options among a command's arguments."""
    options = {name: given[name] for name in _RUN_OPTIONS if given.get(name) is not None}
    if given["otel"] or given["otel_content"]:
        options["otel"] = "content" if given["otel_content"] else True
    if given.get("target"):
        options["targets"] = given["target"]
    if given.get("image"):
        options["images"] = [os.path.abspath(image) if os.path.exists(image) else image for image in given["image"]]
    Options.of(options)
    return {name: None if value == float("inf") else value for name, value in options.items()}


@app.command()
@stopping_on_signals()
def run(
    file: flags.File,
    task: Annotated[str | None, Argument(metavar="TASK", help="The task. Without one, standard input is read.")] = None,
    task_file: Annotated[
        str | None, Option(help="One task: a text, a JSON value, or the list of a file's rows.", metavar="PATH")
    ] = None,
    tasks: Annotated[
        str | None, Option(help="A batch: a run for each line, or each CSV or JSON Lines row.", metavar="PATH")
    ] = None,
    key: Annotated[str | None, Option(help="What identifies a task of a batch.", metavar="COLUMN")] = None,
    format: Annotated[Format | None, Option(help="How to read tasks, if not by the file's ending.")] = None,
    encoding: Annotated[str | None, Option(help="The task file's, if not UTF-8.", metavar="NAME")] = None,
    header_line: Annotated[int | None, Option(help="Where a CSV file's header is.", min=1, metavar="N")] = None,
    run_totals: Annotated[bool, Option("--run-totals", help="Run a last CSV row that looks like totals.")] = False,
    output: flags.Results = None,
    redo: flags.Redo = None,
    keep: flags.Keep = False,
    image: flags.Images = None,
    model: flags.Model = None,
    api_key_env: flags.KeyVariable = None,
    as_json: flags.Json = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Show every prompt; call and store nothing.")] = False,
    target: Annotated[list[str] | None, Option(metavar="STEP", help="Run only what this step needs.")] = None,
    concurrency: flags.Concurrency = None,
    timeout: flags.Timeout = None,
    step_timeout: flags.StepTimeout = None,
    max_calls: flags.MaxCalls = None,
    max_cost: flags.MaxCost = None,
    store: flags.StorePath = None,
    run_id: Annotated[
        str | None, Option(metavar="ID", help="Name the run. The same command again carries it on.")
    ] = None,
    cache: flags.Cache = None,
    optimize: Annotated[bool | None, Option("--optimize/--no-optimize", help="Drop needless waits (on).")] = None,
    executor: flags.ExecutorName = None,
    otel: flags.Otel = False,
    otel_content: flags.OtelContent = False,
    no_ask: flags.NoAsk = False,
    quiet: flags.Quiet = False,
) -> None:
    """Run a workflow file on a task, or on each row of a task file."""
    options = _run_options(locals())
    from flowgraph.cli.batch import item_fields, run_batch, task_fields
    from flowgraph.cli.invocation import Batch, Invocation
    from flowgraph.cli.running import ThisCommand, run_task
    from flowgraph.runtime.run import new_run_id

    if is_flow_text(file):
        raise InputError("run needs a workflow file, which defines the agents. check, explain and draw take text too.")
    if sum(source is not None for source in (task, task_file, tasks)) > 1:
        raise InputError("Give only one of TASK, --task-file and --tasks.")
    if output and not tasks:
        raise InputError("-o is for --tasks. A single run's answer goes to standard output.")
    if key and not tasks:
        raise InputError("--key is for --tasks.")
    if (redo or keep) and run_id is None:
        raise InputError("--redo and --keep are for a stored run. Name it with --run-id, or use `flowgraph resume`.")
    invocation = Invocation(file, new_run_id() if run_id is None else run_id, store, options, model, api_key_env)
    source = TaskFile(tasks or task_file or "-", format, encoding, header_line, run_totals)
    command = ThisCommand(as_json, quiet, not no_ask, redo=redo or (), keep=keep)
    if dry_run:
        from flowgraph.cli.dry_run import show_prompts

        flow, options = invocation.load(dry=True)
        rows = source.rows(task_fields(flow)) if tasks else source.as_one_row(task, item_fields(flow))
        raise typer.Exit(show_prompts(flow, rows, options, as_json))
    if tasks:
        raise typer.Exit(run_batch(invocation, Batch(source, output, key), command))
    raise typer.Exit(run_task(invocation, lambda flow: source.as_one_row(task, item_fields(flow))[0].task, command))


@app.command()
@stopping_on_signals()
def resume(
    run: flags.Run,
    approve: Annotated[list[str] | None, Option(metavar="ID", help="Approve a request, by id or by name.")] = None,
    reject: Annotated[list[str] | None, Option(metavar="ID", help="Refuse a request, by id or by name.")] = None,
    reason: Annotated[str | None, Option(metavar="TEXT", help="Why, for --reject.")] = None,
    approve_all: Annotated[bool, Option("--approve-all", help="Approve all that wait now, but the rejected.")] = False,
    retry_failed: Annotated[bool, Option("--retry-failed", help="Try again what skip or try went on from.")] = False,
    file: Annotated[str | None, Option(metavar="PATH", help="The workflow file, if it has moved.")] = None,
    output: flags.Results = None,
    redo: flags.Redo = None,
    keep: flags.Keep = False,
    image: flags.Images = None,
    model: flags.Model = None,
    api_key_env: flags.KeyVariable = None,
    as_json: flags.Json = False,
    concurrency: flags.Concurrency = None,
    timeout: flags.Timeout = None,
    step_timeout: flags.StepTimeout = None,
    max_calls: flags.MaxCalls = None,
    max_cost: flags.MaxCost = None,
    store: flags.StorePath = None,
    cache: flags.Cache = None,
    executor: flags.ExecutorName = None,
    otel: flags.Otel = False,
    otel_content: flags.OtelContent = False,
    no_ask: flags.NoAsk = False,
    quiet: flags.Quiet = False,
) -> None:
    """Carry a stored run or batch on, with the options that it had unless they are given again."""
    options = _run_options(locals())
    from flowgraph.cli.resuming import Verdicts, resume_run
    from flowgraph.cli.running import ThisCommand

    verdicts = Verdicts(approve or (), reject or (), reason, approve_all)
    command = ThisCommand(as_json, quiet, not no_ask, retry_failed, redo or (), keep)
    changes = {"model": model, "key_variable": api_key_env, "file": file, "output": output}
    raise typer.Exit(resume_run(run, store, verdicts, command, options=options, **changes))


def _inspect(file: str, imports: bool) -> Workflow[Flow]:
    with redirect_stdout(sys.stderr):
        workflow = inspected(file, imports)
    for warning in workflow.warnings:
        warn(warning)
    if workflow.unread:
        names = list(dict.fromkeys(workflow.unread))
        say(f"Not imported: {', '.join(names[:5])}{', …' * (len(names) > 5)}. Give --import to check those too.")
    return workflow


@app.command()
def check(file: flags.FileOrText, imports: flags.Imports = False) -> None:
    """Report a workflow's mistakes. Calls no model."""
    flow = _inspect(file, imports).flow
    answer(f"OK. Steps: {sum(not node.step.exports for node in flow.body.walk()):,}. Model calls: {flow.bounds}.")


@app.command()
def explain(file: flags.FileOrText, imports: flags.Imports = False) -> None:
    """Show the stages, what each agent sees, the critical path and the calls. Calls no model."""
    answer(_inspect(file, imports).flow.explain())


@app.command()
def draw(
    file: flags.FileOrText,
    output: Annotated[
        str | None,
        Option("--output", "-o", metavar="PATH", help=".svg, .png, .pdf, .dot or .mmd; else prints Mermaid."),
    ] = None,
    theme: flags.ThemeName = flags.Theme.auto,
    direction: flags.DirectionName = flags.Direction.auto,
    waits: Annotated[bool, Option("--waits", help="Show the optimized waits over the written ones.")] = False,
    imports: flags.Imports = False,
) -> None:
    """Draw a workflow. Calls no model."""
    flow = _inspect(file, imports).flow
    style: dict[str, Any] = {"theme": theme.value, "direction": direction.value, "waits": waits}
    if output is None:
        return answer(flow.to_mermaid(**style))
    with using(output, "write"):
        flow.draw(output, **style)
    say(f"Wrote {output}")


@app.command()
def runs(
    prune: Annotated[
        str | None, Option(metavar="AGE", help="Delete the runs untouched for that long, as in 30d.")
    ] = None,
    limit: Annotated[int, Option("--limit", "-n", min=1, max=10**9, metavar="N", help="How many to list.")] = 20,
    store: flags.StorePath = None,
    as_json: flags.Json = False,
) -> None:
    """List the stored runs, newest first. A batch is one row."""
    from flowgraph.cli import history
    from flowgraph.store.opening import open_store, store_path

    age = None if prune is None else history.seconds_in(prune)
    pruned, names, listed = 0, [], []
    if store or store_path(True).exists():
        with open_store(store or True, create=False) as opened:
            if age is None:
                names = opened.newest(limit + 1)
                listed = [history.overview(opened, history.find_named(opened, name)) for name in names[:limit]]
            else:
                pruned = opened.prune(age)
    if age is not None:
        said = f"Deleted {pruned:,} run(s). Those that are live or wait for approval stay."
        answer(as_json_text({"pruned": pruned}) if as_json else said)
    elif as_json or listed:
        answer(as_json_text(listed) if as_json else history.listing(listed))
    else:
        say("No runs are stored.")
    if len(names) > limit:
        say("There are older runs, which a higher --limit lists.")


@app.command()
def show(
    run: flags.Run,
    full: Annotated[bool, Option("--full", help="Every step, with its prompts and replies.")] = False,
    follow: Annotated[bool, Option("--follow", help="Print its events as JSON Lines, until it stops running.")] = False,
    store: flags.StorePath = None,
    as_json: flags.Json = False,
) -> None:
    """Show a stored run: its steps, its error, what waits for approval, and its output."""
    from flowgraph.cli import history
    from flowgraph.runs import stored_trace

    if follow and full:
        raise InputError("--follow prints events, which hold no prompts. Leave out --full.")
    parts: Iterator[str]
    from flowgraph.store.opening import open_store

    with open_store(store or True, create=False) as opened:
        if follow:
            events = stored_trace.follow(opened, history.run_named(opened, run))
            parts = (as_json_text(event.to_dict(), indent=None) for event in events)
        elif as_json:
            parts = history.as_json(opened, run, in_full=full)
        else:
            parts = ("\n" * bool(n) + part for n, part in enumerate(history.report(opened, run, store, in_full=full)))
        for part in parts:
            answer(part)


@app.command()
def view(
    run: flags.Run,
    output: Annotated[
        str, Option("--output", "-o", metavar="PATH", help=".html for the viewer, or a diagram's ending as for draw.")
    ] = "run.html",
    store: flags.StorePath = None,
) -> None:
    """Write a stored run as one HTML page that needs no network, or as a diagram."""
    from flowgraph.cli import history
    from flowgraph.render.drawable import TracedRun
    from flowgraph.store.opening import open_store

    with open_store(store or True, create=False) as opened:
        traced = TracedRun(history.trace_named(opened, run))
    with using(output, "write"):
        (traced.view if output.lower().endswith((".html", ".htm")) else traced.draw)(output)
    say(f"Wrote {output}")


@app.command()
def mcp(
    file: flags.File,
    port: Annotated[int | None, Option(min=1, max=65535, help="Serve HTTP on 127.0.0.1 in place of stdio.")] = None,
    model: flags.Model = None,
    api_key_env: flags.KeyVariable = None,
    concurrency: flags.Concurrency = None,
    timeout: flags.Timeout = None,
    step_timeout: flags.StepTimeout = None,
    max_calls: flags.MaxCalls = None,
    max_cost: flags.MaxCost = None,
    store: flags.StorePath = None,
    cache: flags.Cache = None,
    executor: flags.ExecutorName = None,
    otel: flags.Otel = False,
    otel_content: flags.OtelContent = False,
) -> None:
    """Offer a workflow as a tool to MCP clients. Each call is a stored run, and the limits hold for each."""
    options = _run_options(locals())
    from flowgraph.cli.invocation import Invocation
    from flowgraph.integrations.mcp.server import serve_mcp

    invocation = Invocation(file, "", store, options, model, api_key_env)
    flow, options = invocation.load()
    serve_mcp(flow, port, **options, store=store or True, origin=invocation.origin)


@app.command()
def schema() -> None:
    """Print the JSON Schema of workflow files, for editors."""
    from flowgraph.workflow.settings import json_schema

    answer(as_json_text(json_schema()))
