"""From a model's name to a `Model`."""

import os
import re
from collections.abc import Callable
from functools import lru_cache

from flowgraph.models.base import Model, ModelError
from flowgraph.models.catalog import is_provider, listing_of
from flowgraph.models.http.endpoint import OPENAI_URL, Endpoint, checked_url
from flowgraph.models.http.remote import RemoteModel
from flowgraph.models.local.model import DEFAULT_MODEL, INSTALL_HINT, LocalModel, has_local_extra

_TRANSPORTS: dict[str, Callable[[str], Model]] = {"local": LocalModel}  # by the prefix of a name
_AT_URL = re.compile(r"(.*?)@(\w+://.*)", re.DOTALL)
_FROM_ADDRESS_ON = re.compile(r"@[^@/]*:.*", re.DOTALL)  # also one that is mistyped, such as NAME@user:key@host
_SETTINGS = ("OPENAI_API_KEY", "OPENAI_BASE_URL", "OPENAI_API_BASE", "FLOWGRAPH_FAST_PATH")


def resolve_model(model: str | Model | None, *, base_url: str | None = None, api_key: str | None = None) -> Model:
    """A litellm name, `NAME@URL`, `local/NAME` or a model object. `None` is `FLOWGRAPH_MODEL` or the embedded model.

    An object, `local/NAME` and `NAME@URL` say for themselves where they run, so `base_url` does not apply to them,
    and neither does a key that was given for that `base_url`.
    """
    if isinstance(model, Model):
        return model
    if model is None:
        model = os.environ.get("FLOWGRAPH_MODEL", "").strip() or _default(base_url)
    if not isinstance(model, str):
        raise ModelError(f"a model is a name or a flowgraph.models.Model, not {type(model).__name__}")
    return _resolve(model, base_url, api_key, *map(os.environ.get, _SETTINGS))


def name_without_address(model: str | Model) -> str:
    """A model's name as it may be shown. An address may hold credentials, so `NAME@URL` is shown as `NAME`.

    An `@` that no address follows is a part of the name, as in `vertex_ai/claude-sonnet-4-5@20250929`.
    """
    name = model if isinstance(model, str) else model.name
    name = _FROM_ADDRESS_ON.sub("", name)
    return "" if "://" in name else name  # an address with no name before it


def says_where_it_runs(model: str | Model) -> bool:
    """Whether a `base_url` has no bearing on it."""
    return not isinstance(model, str) or "://" in model or model.partition("/")[0] in _TRANSPORTS


def _default(base_url: str | None) -> str:
    if base_url:
        raise ModelError("base_url needs a model too: the name by which that server knows it")
    if not has_local_extra():
        raise ModelError(f"no model is named: give one, set FLOWGRAPH_MODEL, or, for the embedded one, {INSTALL_HINT}")
    return DEFAULT_MODEL


@lru_cache(maxsize=1024)
def _resolve(
    name: str,
    base_url: str | None,
    api_key: str | None,
    openai_key: str | None,
    openai_base_url: str | None,
    openai_api_base: str | None,
    fast_path: str | None,
) -> Model:
    name = name.strip()
    api_key = (api_key or "").strip() or None
    if at_url := _AT_URL.fullmatch(name):
        url = checked_url(at_url[2], "the part of the model's name after @")
        endpoint = Endpoint(at_url[1], True, True, url, api_key if base_url in (None, url) else None)
        name = f"{endpoint.model}@{endpoint.place}"
    elif "://" in name:
        raise ModelError("a model at an address is written NAME@http://host:port/v1")
    elif "/" in name and (transport := _TRANSPORTS.get(name.partition("/")[0])):
        return transport(name.partition("/")[2])
    elif base_url is not None:
        prefix, slash, _ = name.partition("/")
        speaks_openai = prefix == "openai" or not (slash and is_provider(prefix))
        endpoint = Endpoint(
            name.removeprefix("openai/"), speaks_openai, True, checked_url(base_url, "base_url"), api_key
        )
    elif _is_openais(name, has_gateway=bool(openai_base_url or openai_api_base)):
        source = "OPENAI_BASE_URL" if openai_base_url else "OPENAI_API_BASE"
        url = checked_url(openai_base_url or openai_api_base or OPENAI_URL, source)
        endpoint = Endpoint(name.removeprefix("openai/"), True, False, url, api_key or (openai_key or "").strip())
    else:
        endpoint = Endpoint(name, False, False, None, api_key)
    if not endpoint.model:
        raise ModelError("the model's name is empty")
    return RemoteModel(name, endpoint, fast_path=(fast_path or "").strip().lower() not in ("0", "false", "no", "off"))


def _is_openais(name: str, *, has_gateway: bool) -> bool:
    if "/" in name:
        return name.startswith("openai/")
    listing = listing_of(name)
    return listing["litellm_provider"] == "openai" if listing else has_gateway
