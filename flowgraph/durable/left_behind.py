"""Effects that outlive their step. A sync function cannot be cancelled, so its record is written when it ends.

Until then its run stays held: another process finds it running, and a call in this process waits for it.
"""

import asyncio
import atexit
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from flowgraph.common.errors import StoreError
from flowgraph.common.forks import after_fork
from flowgraph.store.interface import Store
from flowgraph.store.opening import Lease
from flowgraph.store.rows import Change

_SILENT_SECONDS = 1.0
_SECONDS_AT_EXIT = 10.0


@dataclass(eq=False)
class _Effect:
    store: str
    run_id: str
    name: str
    outcome: Future[Any]
    recorded: Future[None] = field(default_factory=Future)


_effects: set[_Effect] = set()
after_fork(_effects.clear)


def record_later(
    lease: Lease, run_id: str, name: str, outcome: Future[Any], changes: Callable[[Any], list[Change]]
) -> None:
    effect = _Effect(lease.store.name, run_id, name, outcome)
    effect.recorded.set_running_or_notify_cancel()  # so that a call that stops waiting cannot cancel it

    def record() -> None:
        try:
            if outcome.exception() is None:
                lease.store.write(changes(outcome.result()), flush=True)
        except StoreError as error:
            print(f"'{name}' has had its effect in the run {run_id}, and that is not stored. {error}", file=sys.stderr)
        finally:
            lease.let_go()
            _effects.discard(effect)
            effect.recorded.set_result(None)

    lease.hold()
    _effects.add(effect)
    threading.Thread(target=record, name="flowgraph-left-behind", daemon=True).start()


def _of(store: Store, run_id: str) -> list[_Effect]:
    """Those of a run, or of a batch's runs."""
    return [e for e in tuple(_effects) if e.store == store.name and run_id in (e.run_id, e.run_id.rpartition("/")[0])]


def any_of(store: Store, run_id: str) -> bool:
    return bool(_effects and _of(store, run_id))


async def record_those_ended(store: Store, run_id: str) -> None:
    """Wait for the records of those that have just ended, since the process may be about to exit."""
    for effect in _of(store, run_id) if _effects else ():
        if effect.outcome.done():
            await asyncio.wrap_future(effect.recorded)


async def wait_for(store: Store, run_id: str, seconds: float | None) -> None:
    """Raises `StoreError` if they have not all ended within `seconds`."""
    if not (_effects and (effects := _of(store, run_id))):
        return
    still = f"{_names(effects)}, which an earlier call of the run '{run_id}' left running"
    recorded = [asyncio.wrap_future(effect.recorded) for effect in effects]
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            if (await asyncio.wait(recorded, timeout=_SILENT_SECONDS))[1]:
                print(f"Waiting for {still}.", file=sys.stderr)
                await asyncio.wait(recorded)
            return
    raise StoreError(f"There is no end yet to {still}. It is not started again beside itself.")


@atexit.register
def _wait_at_exit() -> None:
    """An exit follows most presses of Ctrl-C at once, and would cut effects off that are about to end."""
    effects = tuple(_effects)
    recorded = [effect.recorded for effect in effects]
    with suppress(KeyboardInterrupt):
        if wait(recorded, _SILENT_SECONDS).not_done:
            print(f"Waiting up to {_SECONDS_AT_EXIT:g} s for {_names(effects)}. Ctrl-C stops now.", file=sys.stderr)
            wait(recorded, _SECONDS_AT_EXIT)
    if cut_off := tuple(_effects):
        print(f"Cut off while running, and so run again by a resume: {_names(cut_off)}.", file=sys.stderr)


def _names(effects: Iterable[_Effect]) -> str:
    return ", ".join(sorted({f"'{effect.name}'" for effect in effects}))
