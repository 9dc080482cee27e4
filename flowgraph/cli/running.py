"""Runs one task to its end, and says on the way out how to carry on."""

import os
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import typer

from flowgraph.cli import terminal
from flowgraph.cli.exits import DONE, FAILED, PAUSED
from flowgraph.cli.invocation import Invocation, less_spent
from flowgraph.cli.signals import exit_status
from flowgraph.cli.terminal import say
from flowgraph.common.errors import StoreError
from flowgraph.durable.refusals import EditError
from flowgraph.durable.requests import Pending, Reject, write_answers
from flowgraph.flow import Flow
from flowgraph.runs.result import RunError, RunResult, SetupError
from flowgraph.runs.resuming import find
from flowgraph.runtime.usage import Usage
from flowgraph.store.opening import open_store
from flowgraph.workflow.inputs import InputError

MOST_LISTED = 10
Answers = Mapping[tuple[str, str], bool | Reject]  # by the id of a run and the id of its request


@dataclass(frozen=True)
class ThisCommand:
    """How this command behaves, as against what it runs. None of it is stored."""

    as_json: bool = False
    quiet: bool = False
    may_ask: bool = True
    retry_failed: bool = False
    redo: Sequence[str] = ()
    keep: bool = False

    @property
    def asks(self) -> bool:
        return self.may_ask and terminal.can_ask()

    def options(self, *, is_first_call: bool) -> dict[str, Any]:
        """A command calls its run again after each round of answers on a terminal."""
        retry_failed = self.retry_failed and is_first_call
        return {"progress": not self.quiet, "retry_failed": retry_failed, "redo": list(self.redo), "keep": self.keep}


def run_task(
    invocation: Invocation, task_for: Callable[[Flow], Any], command: ThisCommand, answers: Answers | None = None
) -> int:
    flow, options = invocation.load()
    task = task_for(flow)
    check_name(invocation, batch=False)
    usages: list[Usage] = []
    asked: set[tuple[str, str]] = set()
    with carrying_on(invocation):
        if answers:
            record(invocation.store, answers)
        while True:
            this_time = command.options(is_first_call=not usages)
            try:
                result: RunResult = flow.run(task, **less_spent(options, usages), **invocation.storing, **this_time)
            except SetupError:
                raise
            except RunError as error:
                result = error.result
            usages.append(result.usage)
            waiting = [(result.run_id, request) for request in result.pending if waits(result)]
            if not (command.asks and ask_about(waiting, invocation.store, asked)):
                break
    if command.as_json:
        terminal.answer(terminal.as_json_text(result.to_dict() | {"usage": sum(usages, Usage()).to_dict()}))
    elif result.status == "completed" or result.output is not None:
        terminal.answer(str(result))
    return _conclude(invocation, result, command)


@contextmanager
def carrying_on(invocation: Invocation) -> Iterator[None]:
    """Keeps what the user's functions print out of the answer, and words a Ctrl-C or SIGTERM."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except KeyboardInterrupt as interrupt:
        say("\nInterrupted." + (f" {how_to_resume(invocation)}" if _has_begun(invocation) else ""))
        raise typer.Exit(exit_status(interrupt)) from None


def _has_begun(invocation: Invocation) -> bool:
    try:
        with open_store(invocation.store or True, create=False) as store:
            return bool(find(store, invocation.run_id))
    except StoreError:
        return False


def check_name(invocation: Invocation, *, batch: bool) -> None:
    """A run and a batch of one name could not be told apart. This also finds an unusable store, once for all tasks."""
    with open_store(invocation.store or True) as store:
        if (store.run if batch else store.batch)(invocation.run_id):
            raise InputError(f"A {'single run' if batch else 'batch'} has the id '{invocation.run_id}'. Use another.")


def waits(result: RunResult) -> bool:
    """After one item is refused, the others' requests still stand."""
    return bool(result.pending) and result.status in ("paused", "stopped")


def ask_about(waiting: Iterable[tuple[str, Pending]], store_path: str | None, asked: set[tuple[str, str]]) -> bool:
    """Whether any request was answered. What was left for later is in `asked`, and is not brought up again."""
    answered = False
    for run_id, request in waiting:
        if (run_id, request.id) not in asked and (verdict := terminal.ask(request)) is not None:
            record(store_path, {(run_id, request.id): verdict})  # at once, so that Ctrl-C loses none
            answered = True
        asked.add((run_id, request.id))
    return answered


def record(store_path: str | None, answers: Answers) -> None:
    with open_store(store_path or True, create=False) as store:
        write_answers(store, answers)


def how_to_resume(invocation: Invocation, stop_reason: str | None = None) -> str:
    allowance = f", with a new allowance of {stop_reason}" if stop_reason in ("max_calls", "max_cost") else ""
    return f"The work so far is stored. To carry on{allowance}:\n  {invocation.resume_command()}"


def how_to_retry(invocation: Invocation) -> str:
    return f"To try them again, and the later steps that this changes:\n  {invocation.resume_command('--retry-failed')}"


def say_kept(invocation: Invocation, kept: Collection[str], to_redo: Collection[str]) -> None:
    if kept:
        names = ", ".join(f"'{name}'" for name in sorted(kept))
        flags = (word for name in sorted(to_redo) for word in ("--redo", name))
        say(f"Kept as it was before the edit, since an effect or an answer rests on it: {names}.")
        say(f"To apply the edit there too, effects included:\n  {invocation.resume_command(*flags)}")


def error_of(result: RunResult) -> str:
    """Why it failed, naming flags where the error would name Python's options."""
    cause = result.failure and result.failure.exception
    return cause.worded(command_line=True) if isinstance(cause, EditError) else result.error or ""


def say_pending(invocation: Invocation, requests: Sequence[Pending], *, listed: bool, count: int = 0) -> None:
    """`count` is how many wait, where `requests` are only the first of them."""
    count = count or len(requests)
    for request in requests[:MOST_LISTED] if listed else ():
        say(terminal.describe_request(request))
    which = requests[0].id if count == 1 else "ID"
    waiting = "1 request" if count == 1 else f"{count:,} requests, which `flowgraph show` lists"
    say(f"Waiting for approval: {waiting}. To answer:")
    say(f"  {invocation.resume_command('--approve', which)}")
    say(f"  {invocation.resume_command('--reject', which, '--reason', 'WHY')}")


def _conclude(invocation: Invocation, result: RunResult, command: ThisCommand) -> int:
    passed_over = [failure for failure in result.failures if failure is not result.failure]
    for failure in passed_over[:MOST_LISTED]:
        say(f"warning: {failure}")
    if passed_over and result.status == "completed":
        say(f"The run went on past {len(passed_over)} failed step(s). {how_to_retry(invocation)}")
    if cut := result.truncated:
        say(f"warning: The output of {', '.join(dict.fromkeys(cut))} was cut at max_tokens.")
    say_kept(invocation, result.kept, result.to_redo)
    match result.status:
        case "completed":
            if not command.quiet:
                say(f"Stored as run {invocation.run_id}")
            return DONE
        case "paused":
            say_pending(invocation, result.pending, listed=not command.asks)
            return PAUSED
        case "stopped":
            why = "an approval was refused" if result.stop_reason == "rejected" else result.stop_reason
            say(f"The run {invocation.run_id} stopped: {why}.")
            if result.pending:
                say_pending(invocation, result.pending, listed=not command.asks)
        case _ if result.failure and isinstance(result.failure.exception, EditError):
            say(f"{error_of(result)}\nGive that flag to:\n  {invocation.resume_command()}")
        case _:
            say(f"{error_of(result)}{_raised_at(result, invocation)}\n{how_to_resume(invocation, result.stop_reason)}")
    return FAILED


def _raised_at(result: RunResult, invocation: Invocation) -> str:
    """The line of the user's own code that raised, in place of a traceback."""
    error = result.failure and result.failure.exception
    folder = Path(os.path.realpath(invocation.file)).parent
    frames = traceback.extract_tb(error.__traceback__) if error else []
    own = [frame for frame in frames if Path(frame.filename).parent == folder]
    return f"\n  at {own[-1].filename}:{own[-1].lineno}, in {own[-1].name}" if own else ""
