"""The embedded model: `local/<hub name or folder>`."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from flowgraph.models.base import Model, ModelError, OnToken, Reply, Request

DEFAULT_MODEL = "local/HuggingFaceTB/SmolLM2-1.7B-Instruct"
INSTALL_HINT = 'run: pip install "flowgraph-agents[local]"'

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


@cache
def has_local_extra() -> bool:
    return all(find_spec(package) for package in ("torch", "transformers", "llguidance"))


class LocalModel(Model):
    """Only a name: the weights belong to the process, so this can be pickled and sent to another."""

    def __init__(self, source: str) -> None:
        self.name = f"local/{source}"
        self.source = source

    def __repr__(self) -> str:
        return f"LocalModel({self.source!r})"

    def __reduce__(self) -> tuple[type["LocalModel"], tuple[str]]:
        return LocalModel, (self.source,)

    @property
    def priced(self) -> bool:
        return True

    def check(self) -> None:
        if not has_local_extra():
            raise ModelError(f"{self.name}: the embedded model needs the extra `local`; {INSTALL_HINT}")
        folder = Path(self.source).expanduser()
        if not (folder / "config.json").is_file() and (folder.is_dir() or not _HUB_NAME.fullmatch(self.source)):
            raise ModelError(f"{self.name}: neither a hub name nor a folder that holds a model's config.json")

    async def complete(self, request: Request, on_token: OnToken | None) -> Reply:
        from flowgraph.models.local.worker import generate

        self.check()
        folder = Path(self.source).expanduser()
        return await generate(str(folder.resolve()) if folder.is_dir() else self.source, request, on_token)
