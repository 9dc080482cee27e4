"""Counts the model calls that another framework makes."""

import asyncio
import threading
from collections.abc import Callable
from typing import Self

from flowgraph.runtime.outcome import Interrupt
from flowgraph.runtime.scheduler import Job
from flowgraph.runtime.usage import Usage

UNREPORTED = Usage(calls=1, cost=None)


class Meter:
    """`begin` goes before each model call and `end` after it. Both may be called from any thread."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._thread = threading.get_ident()
        self._begun = self._ended = 0
        self._closed = False
        self._refusal: Interrupt | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for _call in range(self._begun - self._ended):
            self._end(UNREPORTED)
        self._closed = True
        if self._refusal:
            raise self._refusal  # whatever the framework made of it

    def begin(self) -> None:
        """Raises `Interrupt` if the run allows no further call."""
        self._on_loop(self._begin)
        if self._refusal or self._closed:
            raise self._refusal or Interrupt("cancelled")

    def end(self, usage: Usage) -> None:
        self._on_loop(lambda: self._end(usage))

    def _begin(self) -> None:
        try:
            if self._begun:  # a step that had its slot when the run was stopped still makes one call
                self._job.check_not_stopped()
            self._job.admit_call()
            self._begun += 1
        except Interrupt as refusal:
            self._refusal = refusal

    def _end(self, usage: Usage) -> None:
        run = self._job.run
        if self._ended < self._begun:
            self._ended += 1
        else:  # one that the framework tells of only afterwards
            for outer in run.outward():
                if outer.budget:
                    outer.budget.calls += 1
        self._job.spend(usage)

    def _on_loop(self, action: Callable[[], None]) -> None:
        async def act() -> None:
            if not self._closed:
                action()

        if self._closed:
            return
        if threading.get_ident() == self._thread:
            action()
        else:
            asyncio.run_coroutine_threadsafe(act(), self._job.run.loop).result()
