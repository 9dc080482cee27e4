"""litellm's table of models, read without importing litellm."""

import json
import re
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

Listing = dict[str, Any]

_LONGEST_LISTING = 100_000


@cache
def _package() -> Path:
    spec = find_spec("litellm")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("flowgraph needs litellm", name="litellm")
    return Path(spec.origin).parent


def _table() -> bytes:
    return (_package() / "model_prices_and_context_window_backup.json").read_bytes()


@lru_cache(maxsize=1024)
def listing_of(name: str) -> Listing:
    """What the table says of a model, or `{}`. `anthropic/x` is listed as `x`, but `gemini/x` as itself."""
    table = _table()
    provider, _, bare = name.partition("/")
    if name.startswith("openai/ft:") or name.startswith("ft:"):  # a fine-tune is listed under its base model
        return _find(table, ":".join(name.removeprefix("openai/").split(":")[:2]))
    if listing := _find(table, name):
        return listing
    listing = _find(table, bare) if bare else {}
    return listing if listing.get("litellm_provider", "").startswith(provider) else {}


def _find(table: bytes, name: str) -> Listing:
    # Parsing all 5 MB for one row takes several times as long, which delays a new process's first answer.
    found = re.search(re.escape(json.dumps(name).encode()) + rb"\s*:\s*(?=\{)", table)
    if not found:
        return {}
    row: Listing = json.JSONDecoder().raw_decode(table[found.end() :][:_LONGEST_LISTING].decode(errors="ignore"))[0]
    if "alias_of" in row:
        return _find(table, row.pop("alias_of")) | row
    return row if "litellm_provider" in row else {}


@lru_cache(maxsize=1024)
def is_provider(prefix: str) -> bool:
    """Whether `prefix/…` names one of litellm's providers rather than, say, a publisher on a model hub."""
    adapters = {folder.name for folder in (_package() / "llms").iterdir()} | {"ollama_chat"}
    return prefix in adapters or bool(re.search(rb'"litellm_provider":\s*"%b"' % re.escape(prefix.encode()), _table()))
