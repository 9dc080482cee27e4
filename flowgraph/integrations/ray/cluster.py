"""Joins the Ray cluster that the user named, or starts one that keeps to this machine."""

import logging
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from unittest import mock

_lock = threading.Lock()
_own_node: str | None = None


@contextmanager
def on_loopback() -> Iterator[None]:
    """Ray nodes that start within it listen on loopback alone and contact no other host.

    Even with no dashboard and usage reports off, Ray starts a dashboard process that asks three clouds' metadata
    addresses where it runs: `UsageStatsHead.run` does so before it looks at whether reports are on. No setting of
    Ray 2.61 prevents that, so the process is not started.
    """
    from ray._private import node, ray_constants

    # Despite its name, the variable holds on every system. Without it Ray swaps 127.0.0.1 for the outward address.
    settings = {"RAY_USAGE_STATS_ENABLED": "0", ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        with (
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            mock.patch.object(node.Node, "start_api_server"),
        ):
            yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def connect() -> None:
    """A connection that the user has made with `ray.init` is used as it is. This blocks for seconds."""
    import ray

    with _lock:
        if not ray.is_initialized():
            started: Future[None] = Future()
            threading.Thread(target=_start_and_stay, args=(started,), name="flowgraph-ray", daemon=True).start()
            started.result()


def is_own() -> bool:
    """Whether the cluster was started here, and so will never grow."""
    import ray

    return _own_node == ray.get_runtime_context().get_node_id()


def _start_and_stay(started: Future[None]) -> None:
    try:
        _start()
    except BaseException as error:
        started.set_exception(error)
    else:
        started.set_result(None)
        threading.Event().wait()  # Linux kills Ray's processes when the thread that started them ends


def _start() -> None:
    global _own_node
    import ray

    if os.environ.get("RAY_ADDRESS", "local") not in ("local", ""):
        ray.init(logging_level=logging.ERROR)
        return
    with on_loopback():
        ray.init("local", include_dashboard=False, logging_level=logging.ERROR, _node_ip_address="127.0.0.1")
    _own_node = ray.get_runtime_context().get_node_id()
