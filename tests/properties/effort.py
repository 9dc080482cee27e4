"""Seeded and quick by default. FLOWGRAPH_TEST_EXAMPLES=5000 gives each property that many examples, freshly drawn."""

import os

from hypothesis import HealthCheck, settings


def examples(quick):
    many = int(os.environ.get("FLOWGRAPH_TEST_EXAMPLES", 0))
    return settings(
        max_examples=many or quick,
        derandomize=not many,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
