"""The thread on which a store's methods are called."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")

_IDLE_SECONDS = 0.1


class OneThread(Executor):
    """Does its calls in order, and has a thread only while it is in use.

    The standard pool refuses work once the main thread has ended, which would lose the records of a run on another.
    """

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._has_thread = False

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if not self._has_thread:
                threading.Thread(target=self._serve, name="flowgraph-store", daemon=True).start()
                self._has_thread = True
            self._calls.put((future, partial(function, *args, **kwargs)))
        return future

    def _serve(self) -> None:
        while True:
            try:
                _perform(*self._calls.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                with self._lock:
                    if self._calls.empty():
                        self._has_thread = False
                        return


def _perform(future: Future[Any], call: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
