import pytest


@pytest.fixture
def store(tmp_path):
    return tmp_path / "runs.db"


@pytest.fixture
def stored(store):
    """The options of one stored run."""
    return {"store": store, "run_id": "x"}
