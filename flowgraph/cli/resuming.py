"""Carries a stored run or batch on."""

import os
from collections.abc import Sequence
from contextlib import chdir
from dataclasses import dataclass, replace
from typing import Any

from flowgraph.cli.batch import run_batch
from flowgraph.cli.history import find_named, origin_of
from flowgraph.cli.invocation import Invocation
from flowgraph.cli.running import Answers, ThisCommand, run_task
from flowgraph.cli.terminal import say
from flowgraph.durable.requests import Pending, Reject, RequestIndex, pending_in
from flowgraph.durable.run_rows import task_of
from flowgraph.store.opening import open_store
from flowgraph.store.rows import StoredRun
from flowgraph.store.texts import Unpacker
from flowgraph.workflow.inputs import InputError


@dataclass(frozen=True)
class Verdicts:
    """Each names a request by its id, or by a step or tool that only one request has."""

    approved: Sequence[str]
    rejected: Sequence[str]
    reason: str | None
    approve_rest: bool

    def answers_to(self, waiting: Sequence[tuple[str, Pending]]) -> Answers:
        if self.reason is not None and not self.rejected:
            raise InputError("--reason goes with --reject.")
        answers: dict[tuple[str, str], bool | Reject] = {}
        index = RequestIndex(waiting)
        given: list[tuple[str, bool | Reject]] = [(key, True) for key in self.approved]
        for key, verdict in [*given, *((key, Reject(self.reason or "")) for key in self.rejected)]:
            run_id, request = index.only(key)
            if answers.setdefault((run_id, request.id), verdict) != verdict:
                raise InputError(f"The request {request.id} is both approved and rejected.")
        for run_id, request in waiting if self.approve_rest else ():
            answers.setdefault((run_id, request.id), True)
        return answers


def resume_run(
    name: str,
    store_path: str | None,
    verdicts: Verdicts,
    command: ThisCommand,
    *,
    options: dict[str, Any],
    model: str | None,
    key_variable: str | None,
    file: str | None,
    output: str | None,
) -> int:
    with open_store(store_path or True, create=False) as store:
        found, opened_at = find_named(store, name), store.name
        is_answering = verdicts.approved or verdicts.rejected or verdicts.approve_rest
        answers = verdicts.answers_to(pending_in(store, found) if is_answering else [])
        origin = origin_of(store, found)
        task = task_of(found, Unpacker(store)) if isinstance(found, StoredRun) else None
    run_id, whole_batch = found.id, not isinstance(found, StoredRun)
    if origin is None:
        raise InputError(f"The run '{run_id}' was started from Python, so only that program can build its flow again.")
    stored = Invocation.from_origin(origin, run_id, store_path, model, options)
    if not (file or os.path.isfile(stored.file)):
        raise InputError(f"The run's workflow file, {stored.file}, is gone. Give its new place with --file.")
    # The user's functions take relative paths from where the run began. A workflow that has moved leaves that behind.
    folder = os.getcwd() if file or not os.path.isdir(origin["folder"]) else origin["folder"]
    if folder != os.getcwd():
        say(f"Working in {folder}, where the run began.")
        output = output and os.path.abspath(output)
        stored = replace(stored, store=opened_at)
    invocation = replace(stored, file=file or stored.file, key_variable=key_variable or stored.key_variable)
    with chdir(folder):
        if not (whole_batch and (batch := stored.batch)):
            if output:
                raise InputError("-o is for a batch. A single run's answer goes to standard output.")
            return run_task(invocation, lambda _: task, command, answers)
        if not os.path.isfile(tasks := batch.tasks.path):
            raise InputError(f"The task file {tasks} is gone. Repeat `flowgraph run` with --run-id {run_id}.")
        return run_batch(invocation, replace(batch, output=output or batch.output), command, answers)
