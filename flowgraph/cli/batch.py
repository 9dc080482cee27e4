"""Runs a flow for each row of a task file."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from flowgraph.cli.exits import DONE, FAILED, PAUSED
from flowgraph.cli.invocation import Batch, Invocation, less_spent
from flowgraph.cli.results_file import Record, ResultsFile
from flowgraph.cli.rows import Row
from flowgraph.cli.running import (
    MOST_LISTED,
    Answers,
    Manner,
    ask_about,
    carrying_on,
    check_name,
    how_to_resume,
    how_to_retry,
    record,
    say_pending,
    waits,
)
from flowgraph.cli.terminal import answer, as_json_text, say
from flowgraph.common.usage import Usage
from flowgraph.compiler.graph import Node
from flowgraph.flow import Flow
from flowgraph.render.text import one_line
from flowgraph.runs.result import RunResult
from flowgraph.store.store import Store
from flowgraph.values.digests import digest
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


def run_batch(
    invocation: Invocation, batch: Batch, manner: Manner, answers: Mapping[str, Answers] | None = None
) -> int:
    flow, options = invocation.load()
    rows = list(batch.tasks.rows(task_fields(flow)))
    sound = [index for index, row in enumerate(rows) if not row.fault]
    tasks = [rows[index].task for index in sound]
    if _over_the_task(flow) and tasks and all(isinstance(task, dict | str) for task in tasks):
        raise InputError(
            "This flow goes through the rows itself, with each(task). Use --task-file in place of --tasks."
        )
    invocation = replace(invocation, batch=replace(batch, size=len(tasks), edition=digest(tasks).hex()))
    for source in (batch.tasks.path, invocation.file):
        if batch.output and os.path.exists(batch.output) and os.path.exists(source):  # noqa: SIM102
            if os.path.samefile(batch.output, source):
                raise InputError(f"The results would overwrite {source}. Give -o another name.")
    check_name(invocation, batch=True)
    _refuse_other_columns(invocation, tasks, batch.tasks.path)
    written = ResultsFile(batch.output)
    usages: list[Usage] = []
    asked: set[tuple[str, str]] = set()

    invalid = [index for index, row in enumerate(rows) if row.fault]

    def write_invalid() -> None:
        """Not before the batch is under way, or a refused command would wipe the earlier results."""
        while invalid:
            written.add(index := invalid.pop(), _record(rows[index], None))

    def on_result(number: int, result: RunResult) -> None:
        write_invalid()
        if not (manner.asks and waits(result)):  # an answer may yet change it
            written.add(sound[number], _record(rows[sound[number]], result))

    with carrying_on(invocation), written:
        if answers:
            record(invocation.store, answers)
        while True:
            this_time = {"progress": not manner.quiet, "retry_failed": manner.retry_failed and not usages}
            results = flow.map(
                tasks, on_result=on_result, **less_spent(options, usages), **invocation.storing, **this_time
            )
            usages += [result.usage for result in results]
            if not (manner.asks and ask_about(results, invocation.store, asked)):
                break
        write_invalid()
        for index, result in zip(sound, results, strict=True):
            if waits(result):
                written.add(index, _record(rows[index], result))
        written.finish()
    if manner.as_json and batch.output:  # without a file, the results are the JSON
        counts = Counter([*(result.status for result in results), *("invalid" for row in rows if row.fault)])
        answer(as_json_text({"run_id": invocation.run_id, "tasks": counts, "usage": sum(usages, Usage()).to_dict()}))
    return _conclude(invocation, batch, rows, dict(zip(sound, results, strict=True)), manner)


def _refuse_other_columns(invocation: Invocation, tasks: Sequence[Any], path: str) -> None:
    """A row is known by its whole value, so one new column would repeat every call and effect of the batch."""
    with Store.open(invocation.store or True) as store:
        done = [run.task for run in store.runs("batch = ? AND status != 'failed'", invocation.run_id)]
    before, now = ({tuple(task) for task in some if isinstance(task, dict)} for some in (done, tasks))
    if before and now and before.isdisjoint(now):
        raise InputError(
            f"The batch {invocation.run_id} ran with the columns {', '.join(min(before))}, and {path} is now read as "
            f"{', '.join(min(now))}. Every row would run again, effects included. Put the columns back, or start a "
            "new batch with `flowgraph run`, under another --run-id."
        )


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
        "error": result.error,
        "failures": [str(failure) for failure in result.failures if failure is not result.failure],
        "cost": _cost(result),
        "run_id": result.run_id,
    }


def _cost(result: RunResult) -> Any:
    """With what earlier commands paid for the steps that were replayed."""
    cost = sum((job.usage for job in result.frame.walk()), Usage()).cost
    return cost and round(cost, 10)


def _conclude(
    invocation: Invocation, batch: Batch, rows: Sequence[Row], results: Mapping[int, RunResult], manner: Manner
) -> int:
    counts = Counter(results[index].status if index in results else "invalid" for index in range(len(rows)))
    errors = [(row, row.fault or results[index].error) for index, row in enumerate(rows)]
    for row, error in [(row, error) for row, error in errors if error][:MOST_LISTED]:
        say(f"{batch.tasks.path}:{row.line}: {one_line(error or '', 400)}")
    if not manner.quiet or set(counts) != {"completed"}:
        tally = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
        say(f"Batch {invocation.run_id}: {tally}." + (f" The results are in {batch.output}." if batch.output else ""))
    if any(len(result.failures) > bool(result.failure) for result in results.values()):
        say(f"Tasks went on past failed steps. {how_to_retry(invocation)}")
    if requests := [request for result in results.values() for request in result.pending]:
        say_pending(invocation, requests, listed=not manner.asks)
    if results and (counts["failed"] or counts["cancelled"] or counts["invalid"]):
        reason = next(
            (result.stop_reason for result in results.values() if result.failure and result.stop_reason), None
        )
        say(("Rows that are mended will run too. " if counts["invalid"] else "") + how_to_resume(invocation, reason))
    return DONE if set(counts) == {"completed"} else PAUSED if set(counts) <= {"completed", "paused"} else FAILED
