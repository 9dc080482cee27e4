import os

import pytest

from provider import served_model  # noqa: F401


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_", "GEMINI_", "GOOGLE_API", "FLOWGRAPH_")):
            monkeypatch.delenv(name)


@pytest.fixture(params=["fast path", "litellm"])
def transport(request, monkeypatch):
    monkeypatch.setenv("FLOWGRAPH_FAST_PATH", "1" if request.param == "fast path" else "0")
    return request.param
