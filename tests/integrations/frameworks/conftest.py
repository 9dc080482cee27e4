import os
import tempfile

import pytest

from provider import Fail, Provider

# Set before the frameworks are imported, since some report to their makers or write files as they load.
_workspace = tempfile.TemporaryDirectory()
os.environ.update(
    SWARMS_TELEMETRY_ON="false",
    LANGSMITH_TRACING="false",
    AWS_EC2_METADATA_DISABLED="true",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    WORKSPACE_DIR=_workspace.name,
    HOME=_workspace.name,
)


@pytest.fixture(autouse=True)
def own_folder_and_provider(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A framework that drops the address it was given must not fall back on a real provider.
    with Provider(Fail(400, "the framework ignored its base URL")) as fallback:
        monkeypatch.setenv("OPENAI_BASE_URL", fallback.url)
        monkeypatch.setenv("OPENAI_API_BASE", fallback.url)
        yield
