import os
import tempfile

import pytest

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
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
