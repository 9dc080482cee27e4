"""Carries on a stored run that has no `run_id`, when the call that Ctrl-C or Stop cut short is made again.

A notebook's cell builds its flow anew each time, so calls are compared by what they say and not by their objects.
"""

import asyncio
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from typing import Any

from flowgraph.common.forks import after_fork
from flowgraph.runtime import ctrl_c
from flowgraph.runtime.bridge import CTRL_C, enclosing_job
from flowgraph.runtime.options import Options
from flowgraph.runtime.run import new_run_id
from flowgraph.values.digests import digest

_MOST_REMEMBERED = 100

_interrupted: list[tuple[bytes, Any, str]] = []  # what the call said, its deps, and its run's id
after_fork(_interrupted.clear)


@contextmanager
def carrying_on(options: Options, what_it_runs: Callable[[], Any]) -> Iterator[Options]:
    """Gives the options with the `run_id` to use. `what_it_runs` gives the flow's definition and the tasks."""
    if not options.store or options.run_id or enclosing_job():
        yield options
        return

    def call() -> bytes:
        from flowgraph.store.opening import store_path

        said = {option.name: getattr(options, option.name) for option in fields(options) if option.name != "deps"}
        said |= {"store": str(store_path(options.store)), "model": getattr(options.model, "name", options.model)}
        return digest(what_it_runs(), said | {"executor": type(options.executor).__name__})

    if run_id := _interrupted and _take(call(), options.deps):
        print(f"Carrying on the run {run_id}, which was interrupted. To start afresh, give a run_id.", file=sys.stderr)
    run_id = run_id or new_run_id()
    presses = ctrl_c.presses()
    with ctrl_c.counting():
        try:
            yield replace(options, run_id=run_id)
        except (KeyboardInterrupt, asyncio.CancelledError) as error:
            if isinstance(error, KeyboardInterrupt) or CTRL_C in error.args or ctrl_c.presses() > presses:
                _interrupted.append((call(), options.deps, run_id))
                del _interrupted[:-_MOST_REMEMBERED]
            raise


def _take(call: bytes, deps: Any) -> str | None:
    for number, (its_call, its_deps, run_id) in list(enumerate(_interrupted))[::-1]:
        with suppress(Exception):  # the user's objects may refuse to be compared, as arrays do
            if its_call == call and (its_deps is deps or its_deps == deps):
                del _interrupted[number]
                return run_id
    return None
