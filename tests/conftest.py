import pytest


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    """No test touches the user's store, keys or default model."""
    monkeypatch.setenv("FLOWGRAPH_HOME", str(tmp_path / "home"))
    for name in ("FLOWGRAPH_MODEL", "OPENAI_API_KEY", "OPENAI_BASE_URL", "OPENAI_API_BASE", "ANTHROPIC_API_KEY"):
        monkeypatch.delenv(name, raising=False)
