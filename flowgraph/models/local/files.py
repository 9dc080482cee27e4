"""Loading an embedded model from a folder, the hub's cache or the hub. No code from a model's files is run."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from logging import ERROR
from typing import Any

import torch
from huggingface_hub import hf_hub_download, list_repo_files, try_to_load_from_cache
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from flowgraph.models.base import ModelError

_CONFIG = "config.json"
_NEEDED = re.compile(r"generation_config\.json|model[^/]*\.safetensors[^/]*|[^/]*(token[^/]*\.json|\.jinja|\.model)")


def load(source: str, downloading: AbstractContextManager[Any], checkpoint: Callable[[], None]) -> tuple[Any, Any]:
    """The model and its tokenizer. The hub is contacted, within `downloading`, only for what the cache lacks."""
    checkpoint()
    if os.path.isdir(source):
        return _read(source)
    if isinstance(config := try_to_load_from_cache(source, _CONFIG), str):
        with suppress(OSError, ValueError, ModelError):  # another program may have cached only a part
            return _read(os.path.dirname(config))
    with downloading:
        folder = _download(source, checkpoint)
    checkpoint()
    return _read(folder)


def _download(name: str, checkpoint: Callable[[], None]) -> str:
    """File by file: `snapshot_download` uses threads that the process would wait for after Ctrl-C."""
    try:
        files = [file for file in list_repo_files(name) if _NEEDED.fullmatch(file)]
        for file in files:
            checkpoint()
            hf_hub_download(name, file)
        return os.path.dirname(hf_hub_download(name, _CONFIG))
    except Exception as error:  # the hub's errors share no base with its HTTP client's
        reason = " ".join(str(error).split())[:300]
        raise ModelError(f"no folder has this name, and it cannot be downloaded from the hub: {reason}") from None


@contextmanager
def _quiet() -> Iterator[None]:
    verbosity = logging.get_verbosity()
    hook = logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **{**kwargs, "disable": True}))
    logging.set_verbosity(ERROR)
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


@_quiet()
def _read(place: str) -> tuple[Any, Any]:
    options: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
    tokenizer = AutoTokenizer.from_pretrained(place, **options)
    if not tokenizer.chat_template:
        raise ModelError("it has no chat template; use an instruction-tuned model")
    device = torch.accelerator.current_accelerator(check_available=True)
    # Without instructions for it, a CPU is many times slower in bfloat16.
    dtype = "auto" if device or torch.cpu._is_avx512_bf16_supported() else torch.float32
    model: Any = AutoModelForCausalLM.from_pretrained(place, dtype=dtype, use_safetensors=True, **options)
    return model.to(device or "cpu").eval(), tokenizer
