"""Carries a stored run or batch on."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from flowgraph.cli.batch import run_batch
from flowgraph.cli.errors import InputError
from flowgraph.cli.history import find_runs, is_batch, latest_origin
from flowgraph.cli.invocation import Invocation
from flowgraph.cli.running import Manner, run_task
from flowgraph.runtime.approvals import Pending, Reject, pending_in
from flowgraph.runtime.store import Store


@dataclass(frozen=True)
class Verdicts:
    """Each names a request by its id, or by a step or tool that only one request has."""

    approved: Sequence[str]
    rejected: Sequence[str]
    reason: str | None
    approve_rest: bool

    def by_run(self, waiting: Sequence[tuple[str, Pending]]) -> dict[str, dict[str, bool | Reject]]:
        if self.reason is not None and not self.rejected:
            raise InputError("--reason goes with --reject.")
        answers: dict[str, dict[str, bool | Reject]] = {}
        given: list[tuple[str, bool | Reject]] = [(key, True) for key in self.approved]
        for key, verdict in [*given, *((key, Reject(self.reason or "")) for key in self.rejected)]:
            run_id, request = _only_match(key, waiting)
            if answers.setdefault(run_id, {}).setdefault(request.id, verdict) != verdict:
                raise InputError(f"The request {request.id} is both approved and rejected.")
        for run_id, request in waiting if self.approve_rest else ():
            answers.setdefault(run_id, {}).setdefault(request.id, True)
        return answers


def _only_match(key: str, waiting: Sequence[tuple[str, Pending]]) -> tuple[str, Pending]:
    matches = [(run_id, request) for run_id, request in waiting if key in (request.id, request.step, request.tool)]
    if len(matches) == 1:
        return matches[0]
    if matches and matches[0][1].id == key:  # equal rows of a batch make equal requests
        raise InputError(f"Several tasks have the request {key}. Resume one: {', '.join(m[0] for m in matches[:10])}.")
    listed = ", ".join(f"{r.id} ({r.tool or r.step})" for _, r in (matches or waiting)[:10]) or "none"
    trouble = "names several requests, so answer by id" if matches else "is not waiting for approval. Pending"
    raise InputError(f"'{key}' {trouble}: {listed}.")


def resume_run(
    name: str,
    store_path: str | None,
    verdicts: Verdicts,
    manner: Manner,
    *,
    options: dict[str, Any],
    model: str | None,
    key_variable: str | None,
    file: str | None,
    output: str | None,
) -> int:
    with Store.open(store_path or True, create=False) as store:
        runs = find_runs(store, name)
        answers = verdicts.by_run([(run.id, request) for run in runs for request in pending_in(store, run)])
    whole_batch = is_batch(runs, name)
    run_id = (runs[0].batch if whole_batch else None) or runs[0].id
    if (origin := latest_origin(runs)) is None:
        raise InputError(f"The run '{run_id}' was started from Python, so only that program can build its flow again.")
    stored = Invocation.from_origin(origin, run_id, store_path, model, options)
    if not (file or os.path.isfile(stored.file)):
        raise InputError(f"The run's workflow file, {stored.file}, is gone. Give its new place with --file.")
    invocation = replace(
        stored,
        file=file or stored.file,
        key_variable=key_variable or stored.key_variable,
    )
    if not (whole_batch and (batch := stored.batch)):
        if output:
            raise InputError("-o is for a batch. A single run's answer goes to standard output.")
        return run_task(invocation, lambda _: runs[0].task, manner, answers.get(run_id))
    if not os.path.isfile(batch.tasks.path):
        raise InputError(f"The task file {batch.tasks.path} is gone. Repeat `flowgraph run` with --run-id {run_id}.")
    return run_batch(invocation, replace(batch, output=output or batch.output), manner, answers)
