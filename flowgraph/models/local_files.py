"""Loading an embedded model from a folder, the hub's cache or the hub. No code from a model's files is run."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch
from huggingface_hub import snapshot_download, try_to_load_from_cache
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from flowgraph.models.base import ModelError

_FILES = ["config.json", "generation_config.json", "model*.safetensors*", "*token*.json", "*.jinja", "*.model", "*.txt"]


def load(source: str, computing: AbstractContextManager[Any], checkpoint: Callable[[], None]) -> tuple[Any, Any]:
    """The model and its tokenizer. The hub is contacted only for what the cache lacks.

    The process waits for `computing` before it exits, so that is not held through a download.
    """

    def read(place: str) -> tuple[Any, Any]:
        with computing, _quiet():
            checkpoint()
            return _read(place)

    if os.path.isdir(source):
        return read(source)
    if isinstance(config := try_to_load_from_cache(source, "config.json"), str):
        with suppress(OSError, ValueError, ModelError):  # the download may have been cut short
            return read(os.path.dirname(config))
    try:
        folder = snapshot_download(source, allow_patterns=_FILES, ignore_patterns="*/*")
    except Exception as error:  # the hub's errors share no base with its HTTP client's
        reason = " ".join(str(error).split())[:300]
        raise ModelError(f"no folder has this name, and it cannot be downloaded from the hub: {reason}") from None
    return read(folder)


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


@contextmanager
def _quiet() -> Iterator[None]:
    verbosity = logging.get_verbosity()
    hook = logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **{**kwargs, "disable": True}))
    logging.set_verbosity(logging.ERROR)
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
