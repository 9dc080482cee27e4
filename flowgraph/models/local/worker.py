"""The thread on which embedded models load and write, one reply at a time, since each reply uses every core."""

import asyncio
import atexit
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib import import_module
from queue import SimpleQueue
from typing import Any

from flowgraph.common.forks import after_fork
from flowgraph.models.base import ModelError, OnToken, Reply, Request

_LONGEST_STOP = 30.0
_SLOW_IMPORTS = ("torch", "transformers", "transformers.modeling_utils")  # one by one, to stop between them


class Abandoned(BaseException):
    """Nobody waits for this reply any more."""


@dataclass
class _Job:
    source: str
    request: Request
    deliver: Callable[[str | Reply | Exception], None]
    cancelled: threading.Event = field(default_factory=threading.Event)


class _Worker:
    def __init__(self) -> None:
        self._engines: dict[str, Any] = {}
        self.reset()
        after_fork(self.reset)
        atexit.register(self._stop)

    def reset(self) -> None:
        self._jobs: SimpleQueue[_Job] = SimpleQueue()
        self._started = threading.Lock()
        self._computing = threading.Lock()
        self._exiting = False

    def submit(self, job: _Job) -> None:
        self._jobs.put(job)
        if self._started.acquire(blocking=False):
            threading.Thread(target=self._serve, name="flowgraph-local", daemon=True).start()

    def _serve(self) -> None:
        while True:
            job = self._jobs.get()
            with self._computing:
                self._run(job)

    @contextmanager
    def _outside_torch(self) -> Iterator[None]:
        self._computing.release()
        try:
            yield
        finally:
            self._computing.acquire()

    def _run(self, job: _Job) -> None:
        def checkpoint() -> None:
            if self._exiting or job.cancelled.is_set():
                raise Abandoned

        try:
            if job.source not in self._engines:
                # Threads that spin while they wait are a little quicker alone, and many times slower on a busy machine.
                os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
                for library in _SLOW_IMPORTS:
                    checkpoint()
                    import_module(library)
                from flowgraph.models.local.engine import Engine
                from flowgraph.models.local.files import load

                self._engines[job.source] = Engine(*load(job.source, self._outside_torch(), checkpoint))
            job.deliver(self._engines[job.source].write(job.request, job.deliver, checkpoint))
        except Abandoned:
            pass
        except ModelError as error:
            job.deliver(ModelError(str(error)))
        except Exception as error:  # transformers and torch raise every kind, and the thread must outlive them
            job.deliver(ModelError(f"{type(error).__name__}: {' '.join(str(error).split())[:600]}"))

    def _stop(self) -> None:
        """The process aborts if Python shuts down while a daemon thread is inside torch."""
        self._exiting = True
        self._computing.acquire(timeout=_LONGEST_STOP)


_WORKER = _Worker()


async def generate(source: str, request: Request, on_token: OnToken | None) -> Reply:
    loop = asyncio.get_running_loop()
    arrived: asyncio.Queue[str | Reply | Exception] = asyncio.Queue()

    def deliver(news: str | Reply | Exception) -> None:
        if on_token or not isinstance(news, str):
            with suppress(RuntimeError):  # the caller's loop has ended
                loop.call_soon_threadsafe(arrived.put_nowait, news)

    job = _Job(source, request, deliver)
    _WORKER.submit(job)
    try:
        while isinstance(news := await arrived.get(), str):
            if on_token:
                await on_token(news)
    finally:
        job.cancelled.set()
    if isinstance(news, Exception):
        raise news
    return news
