"""`executor="ray"`: functions as Ray tasks and local models in Ray actors. All else stays in the driver."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import ray
from ray.exceptions import RayError

from flowgraph.common.errors import StepError
from flowgraph.integrations.ray import cluster, worker
from flowgraph.integrations.ray.parcel import Parcel
from flowgraph.runtime.executors import Resources, WorkerLost

_GRACE_SECONDS = 2.0

_lock = threading.Lock()
_residents: dict[tuple[str, str], Any] = {}  # by Ray's session and our key


class RayExecutor:
    def __init__(self) -> None:
        cluster.connect()

    async def call(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], resources: Resources
    ) -> Any:
        if resources.cpus or resources.gpus:
            _refuse_if_never_met(resources)
        parcel = Parcel()
        reference = _task(resources).remote(parcel.pack(function, args, kwargs))
        try:
            with _seen_through(reference):
                outcome = await reference
        except asyncio.CancelledError:
            killer = threading.Timer(_GRACE_SECONDS, _kill, [reference])
            killer.daemon = True
            killer.start()
            raise
        return parcel.outcome(outcome)

    async def call_resident(
        self, key: str, function: Callable[..., Any], argument: Any, on_text: Callable[[str], Awaitable[None]] | None
    ) -> Any:
        place = (ray.get_runtime_context().get_session_name(), key)
        with _lock:
            if place not in _residents:
                # It reserves no CPU, or on a small cluster it would starve the tasks for as long as it lives.
                actors: Any = ray.remote(num_cpus=0, max_restarts=0, max_task_retries=0)(worker.Resident)
                _residents[place] = actors.remote()
            actor = _residents[place]
        parcel = Parcel()
        pieces = actor.stream.remote(parcel.pack(function, argument), bool(on_text))
        try:
            with _seen_through(pieces):
                while isinstance(piece := await (await anext(pieces)), str):
                    assert on_text
                    await on_text(piece)
        except WorkerLost:
            with _lock:
                if _residents.get(place) is actor:
                    del _residents[place]
            raise
        return parcel.outcome(piece)


@cache
def _task(resources: Resources) -> Any:
    # Ray would run a task again after a crash, and so repeat its effects behind the user's back.
    options: dict[str, Any] = {"max_retries": 0, "num_cpus": 1 if resources.cpus is None else resources.cpus}
    return ray.remote(**options, num_gpus=resources.gpus or 0)(worker.perform)


@contextmanager
def _seen_through(reference: Any) -> Iterator[None]:
    try:
        yield
    except asyncio.CancelledError:
        ray.cancel(reference)
        raise
    except RayError as error:
        raise WorkerLost(f"Its Ray worker was lost ({type(error).__name__}).") from error


def _kill(reference: Any) -> None:
    """A task that is blocked outside Python never sees its cancellation, and would keep its CPU from later steps."""
    if ray.is_initialized():  # or the call would start a new cluster
        ray.cancel(reference, force=True)


def _refuse_if_never_met(resources: Resources) -> None:
    """Ray would wait for ever for a larger node. Only a cluster of the user's can get one."""
    if cluster.is_own():
        for kind, wanted in (("CPU", resources.cpus), ("GPU", resources.gpus)):
            if wanted and wanted > (there := ray.cluster_resources().get(kind, 0)):
                raise StepError(f"It asks for {kind.lower()}s={wanted:g}, and this machine has {there:g}.")
