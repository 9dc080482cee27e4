"""Where a model's requests go, and with which key."""

from base64 import b64encode
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import parse_qsl, unquote, urlsplit

from flowgraph.models.base import ModelError
from flowgraph.models.catalog import Listing, listing_of

OPENAI_URL = "https://api.openai.com/v1"
NO_KEY = "no-key"  # given none, the SDK and litellm would take a key from the environment


@dataclass(frozen=True)
class Endpoint:
    """`model` is the server's own name for it if it `speaks_openai`, and litellm's name otherwise.

    An endpoint that is the agent's `own` gets nothing from the environment.
    """

    model: str
    speaks_openai: bool
    own: bool
    url: str | None = field(repr=False)
    key: str | None = field(repr=False)

    @cached_property
    def listing(self) -> Listing:
        return listing_of(self.model)

    @cached_property
    def is_openai_model(self) -> bool:
        return self.speaks_openai and (self.is_openai_host or self.listing.get("litellm_provider") == "openai")

    @cached_property
    def is_openai_host(self) -> bool:
        return f".{urlsplit(self.url or '').hostname}".endswith(".api.openai.com")

    @cached_property
    def place(self) -> str:
        """The address without credentials or query, or else the provider's name."""
        if self.url is None:
            return (
                self.model.partition("/")[0] if "/" in self.model else self.listing.get("litellm_provider", self.model)
            )
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(urlsplit(self.url or "").query))

    @property
    def authorization(self) -> str:
        parts = urlsplit(self.url or "")
        if parts.username is None:
            return f"Bearer {self.key or NO_KEY}"
        return "Basic " + b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()

    @property
    def secrets(self) -> list[str]:
        parts = urlsplit(self.url or "")
        password = parts.password or parts.username or ""
        return [self.key or "", self.authorization.partition(" ")[2], password, unquote(password), *self.query.values()]


def checked_url(url: str, source: str) -> str:
    try:
        parts = urlsplit(url.strip())
        sound = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        sound = False
    if not sound:  # the text is not shown, since it may hold a password
        raise ModelError(f"{source} is not an address such as http://localhost:8000/v1")
    return url.strip()
