"""Runs a flow for each row of a task file."""

import math
import os
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from operator import itemgetter
from typing import Any

from flowgraph.cli.exits import DONE, FAILED, PAUSED
from flowgraph.cli.invocation import Batch, Invocation, less_spent
from flowgraph.cli.results_file import Record, ResultsFile
from flowgraph.cli.rows import Row, Rows
from flowgraph.cli.running import (
    MOST_LISTED,
    Answers,
    ThisCommand,
    ask_about,
    carrying_on,
    check_name,
    error_of,
    how_to_resume,
    how_to_retry,
    record,
    say_kept,
    say_pending,
    waits,
)
from flowgraph.cli.terminal import answer, as_json_text, say
from flowgraph.compiler.graph import Node
from flowgraph.durable.requests import Pending
from flowgraph.durable.run_rows import task_of
from flowgraph.flow import Flow
from flowgraph.render.text import one_line
from flowgraph.runs.batch_record import settings_of
from flowgraph.runs.batch_tasks import TaskNames
from flowgraph.runs.result import RunError, RunResult, SetupError
from flowgraph.runtime.usage import Usage
from flowgraph.store.opening import open_store
from flowgraph.store.texts import Unpacker
from flowgraph.values.text import plain
from flowgraph.workflow.inputs import InputError


def task_fields(flow: Flow) -> set[str]:
    """The fields of the task that the flow names."""
    references = (reference for node in flow.body.walk() for reference in node.references.values())
    return {reference.fields[0] for reference in references if reference.kind == "task" and reference.fields}


def item_fields(flow: Flow) -> set[str]:
    """The fields that the flow names in the items of `each(task)`."""
    return {
        reference.fields[0]
        for each in _over_the_task(flow)
        for node in each.step.arms[0].nodes
        for reference in node.references.values()
        if reference.kind == "item" and reference.fields
    }


def _over_the_task(flow: Flow) -> list[Node]:
    return [node for node in flow.body.nodes if (over := node.step.source) and over.kind == "task" and not over.fields]


class _Tasks(Collection[Any]):
    """The rows that can be run. They are read from the disk on every pass."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows) - self._rows.invalid

    def __iter__(self) -> Iterator[Any]:
        return (row.task for row in self._rows if not row.fault)

    def __contains__(self, task: object) -> bool:
        return any(task == own for own in self)


class _Pass:
    """One call of the batch. It writes each result as it comes, and keeps only what the closing messages need."""

    def __init__(self, rows: Rows, written: ResultsFile, *, holds_back: bool) -> None:
        """With `holds_back`, rows that wait are not written, since an answer on the terminal may yet change them."""
        self._unread = enumerate(rows)
        self._under_way: dict[int, tuple[int, Row]] = {}  # by the task's number
        self._read = 0
        self._written = written
        self._holds_back = holds_back
        self.held_back: list[tuple[int, Record]] = []
        self.counts: Counter[str] = Counter()
        self.usage = Usage()
        self.errors: list[tuple[int, str]] = []  # the first few, each with its line
        self._waiting: list[tuple[int, str, Pending]] = []  # the first few, unless they are to be asked about
        self.requests = 0
        self.kept: set[str] = set()
        self.to_redo: set[str] = set()
        self.went_on_past_failures = False
        self.stop_reason: str | None = None

    def on_result(self, number: int, result: RunResult) -> None:
        self.read_on(number)
        index, row = self._under_way.pop(number)
        if self._holds_back and waits(result):
            self.held_back.append((index, _record(row, result)))
        else:
            self._written.add(index, _record(row, result))
        self._count(row, result.status, error_of(result))
        self.usage += result.usage
        self.requests += len(result.pending)
        if len(self._waiting) < MOST_LISTED or (self._holds_back and waits(result)):
            self._waiting += [(index, result.run_id, request) for request in result.pending]
        self.kept.update(result.kept)
        self.to_redo.update(result.to_redo)
        self.went_on_past_failures |= len(result.failures) > bool(result.failure)
        self.stop_reason = self.stop_reason or (result.stop_reason if result.failure else None)

    @property
    def waiting(self) -> list[tuple[str, Pending]]:
        """Each request with its run, in the order of the rows."""
        return [(run_id, request) for _, run_id, request in sorted(self._waiting, key=itemgetter(0))]

    def read_on(self, number: float) -> None:
        """Invalid rows are written only as they are passed, or a refused command would wipe the earlier results."""
        while self._read <= number and (found := next(self._unread, None)):
            index, row = found
            if row.fault:
                self._written.add(index, _record(row, None))
                self._count(row, "invalid", row.fault)
            else:
                self._under_way[self._read] = found
                self._read += 1

    def _count(self, row: Row, status: str, error: str) -> None:
        self.counts[status] += 1
        if error:
            self.errors = sorted([*self.errors, (row.line, error)])[:MOST_LISTED]


def run_batch(invocation: Invocation, batch: Batch, command: ThisCommand, answers: Answers | None = None) -> int:
    flow, options = invocation.load()
    rows = batch.tasks.rows(task_fields(flow))
    tasks = _Tasks(rows)
    if _over_the_task(flow) and len(tasks) and all(isinstance(task, dict | str) for task in tasks):
        raise InputError(
            "This flow goes through the rows itself, with each(task). Use --task-file in place of --tasks."
        )
    invocation = replace(invocation, batch=batch)
    for source in (batch.tasks.path, invocation.file):
        if batch.output and os.path.exists(batch.output) and os.path.exists(source):  # noqa: SIM102
            if os.path.samefile(batch.output, source):
                raise InputError(f"The results would overwrite {source}. Give -o another name.")
    check_name(invocation, batch=True)
    _refuse_other_columns(invocation, tasks, batch.tasks.path)
    if batch.key:
        _check_keys(rows, batch.key, batch.tasks.path)
    usages: list[Usage] = []
    asked: set[tuple[str, str]] = set()
    written = ResultsFile(batch.output)  # while standard output is still the real one
    with carrying_on(invocation), written:
        if answers:
            record(invocation.store, answers)
        while True:
            this = _Pass(rows, written, holds_back=command.asks)
            given = less_spent(options, usages) | invocation.storing | command.options(is_first_call=not usages)
            try:
                flow.work_through(tasks, key=batch.key, on_result=this.on_result, **given)
            except SetupError:
                raise
            except RunError as error:
                say(f"{error_of(error.result)}\nThe batch has stopped, since its other tasks would meet the same.")
                say(how_to_resume(invocation))
                return FAILED
            usages.append(this.usage)
            if not (command.asks and ask_about(this.waiting, invocation.store, asked)):
                break
        this.read_on(math.inf)
        for index, held_back in this.held_back:
            written.add(index, held_back)
        written.finish()
    if command.as_json and batch.output:  # without a file, the results are the JSON
        usage = sum(usages, Usage()).to_dict()
        answer(
            as_json_text({"run_id": invocation.run_id, "tasks": this.counts, "kept": sorted(this.kept), "usage": usage})
        )
    return _conclude(invocation, batch, this, command)


def _refuse_other_columns(invocation: Invocation, tasks: _Tasks, path: str) -> None:
    """Without a key, a row is known by its whole value, so one new column would repeat every call and effect."""
    with open_store(invocation.store or True) as store:
        if (batch := store.batch(invocation.run_id)) is None or settings_of(store, batch)["key"] is not None:
            return
        done = (task_of(run, Unpacker(store)) for run in store.runs_of(batch, but=("failed", "waiting")))
        before = next((tuple(task) for task in done if isinstance(task, dict)), None)
    now = next((tuple(task) for task in tasks if isinstance(task, dict)), None)
    shape = list if batch.format == 1 else sorted  # only there does the order of a row's fields count
    if before and now and not any(isinstance(task, dict) and shape(task) == shape(before) for task in tasks):
        raise InputError(
            f"The batch {invocation.run_id} ran with the columns {', '.join(before)}, and {path} is now read as "
            f"{', '.join(now)}. Every row would run again, effects included. Put the columns back, or start a "
            "new batch with `flowgraph run`, under another --run-id and with --key COLUMN."
        )


def _check_keys(rows: Rows, key: str, path: str) -> None:
    """Before any task starts, and by line."""
    with TaskNames("", key, None, format_1=False, in_memory=False) as names:
        for row in rows:
            try:
                if not row.fault:
                    names.task(0, row.task, f"The row on line {row.line}")
            except ValueError as error:
                raise InputError(f"{path}: {error}") from None


def _record(row: Row, result: RunResult | None) -> Record:
    head: Record = {"line": row.line, "task": row.task}
    if result is None:
        return head | {
            "status": "invalid",
            "output": None,
            "error": row.fault,
            "failures": [],
            "cost": 0.0,
            "run_id": None,
        }
    return head | {
        "status": result.status,
        "output": plain(result.output),
        "error": error_of(result) or None,
        "failures": [str(failure) for failure in result.failures if failure is not result.failure],
        "cost": _cost(result),
        "run_id": result.run_id,
    }


def _cost(result: RunResult) -> Any:
    """With what earlier commands paid for the steps that were replayed."""
    cost = sum((job.usage for job in result.frame.walk()), Usage()).cost
    return cost and round(cost, 10)


def _conclude(invocation: Invocation, batch: Batch, last: _Pass, command: ThisCommand) -> int:
    counts = last.counts
    for line, error in last.errors:
        say(f"{batch.tasks.path}:{line}: {one_line(error, 400)}")
    if not command.quiet or set(counts) != {"completed"}:
        tally = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
        say(f"Batch {invocation.run_id}: {tally}." + (f" The results are in {batch.output}." if batch.output else ""))
    say_kept(invocation, last.kept, last.to_redo)
    if last.went_on_past_failures:
        say(f"Tasks went on past failed steps. {how_to_retry(invocation)}")
    if last.requests:
        say_pending(invocation, [request for _, request in last.waiting], listed=not command.asks, count=last.requests)
    if set(counts) != {"invalid"} and (counts["failed"] or counts["cancelled"] or counts["invalid"]):
        mended = "Rows that are mended will run too. " if counts["invalid"] else ""
        say(mended + how_to_resume(invocation, last.stop_reason))
    return DONE if set(counts) == {"completed"} else PAUSED if set(counts) <= {"completed", "paused"} else FAILED
