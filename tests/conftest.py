import json
import signal
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from flowgraph.cli import main
from provider import Provider

# A shell starts background jobs with Ctrl-C ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    """No test touches the user's store, keys or default model."""
    monkeypatch.setenv("FLOWGRAPH_HOME", str(tmp_path / "home"))
    for name in ("FLOWGRAPH_MODEL", "OPENAI_API_KEY", "OPENAI_BASE_URL", "OPENAI_API_BASE", "ANTHROPIC_API_KEY"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "runs.db"


@pytest.fixture
def stored(store):
    """The options of one stored run."""
    return {"store": store, "run_id": "x"}


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def rows(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def own_folder(tmp_path, monkeypatch):
    """The test works in its own folder, and leaves no module of it behind."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def write(own_folder):
    def write(name, content):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(
            content if isinstance(content, bytes) else textwrap.dedent(content).lstrip("\n").encode()
        )
        return name

    return write


@pytest.fixture
def cli(capsys, own_folder):
    """Runs a command in this process. An exception that would be a traceback fails the test."""

    def cli(*arguments):
        with pytest.raises(SystemExit) as exited:
            main([str(argument) for argument in arguments])
        return Outcome(exited.value.code, *capsys.readouterr())

    return cli


@pytest.fixture
def spawn(own_folder):
    """Starts a command in a process of its own."""
    started = []

    def spawn(*arguments, **streams):
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        started.append(subprocess.Popen([sys.executable, "-m", "flowgraph", *arguments], text=True, **streams))
        return started[-1]

    yield spawn
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def wait_until():
    def wait_until(condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    return wait_until


@pytest.fixture
def server(monkeypatch):
    """The default model. It echoes the prompt until a test changes its script."""
    with Provider() as provider:
        monkeypatch.setenv("FLOWGRAPH_MODEL", provider.model)
        yield provider
