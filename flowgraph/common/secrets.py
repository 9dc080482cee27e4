"""Finds keys in settings, and takes them out of text."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

SHORTEST_KEY = 8  # a shorter one is a stand-in, such as "x" for a server that needs none
_SECRET_NAME = re.compile(r"key|token|secret|password|credential|authorization|cookie", re.IGNORECASE)
_NAMES_A_FIELD = re.compile(r"(?:\w*_)?(?:PARTITION|PRIMARY|FOREIGN|SORT|ROUTING|CACHE|ROW)_KEY=[A-Za-z_.]+")
_LOOKS_SECRET = re.compile(
    r"\bsk-[\w*.-]{6,}"  # providers also echo a key with its middle starred out
    r"|(?<=://)[^\s/@]+(?=@)"
    r"|(?P<lead>[?&][\w-]{0,30}(?:key|token|secret|password|signature|sig)=)[^\s&'\"]+",
    re.IGNORECASE,
)


def secrets_in(settings: Mapping[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from secrets_in(value)
        elif isinstance(value, str) and _SECRET_NAME.search(name):
            yield value.removeprefix("Bearer ")


def is_credential(option: tuple[str, Any]) -> bool:
    """Of an option that is passed to a provider, given as its name and its value."""
    return option[0] in ("extra_headers", "headers", "extra_query") or any(secrets_in(dict([option])))


def ambient_secrets() -> list[str]:
    """The keys in the environment."""
    settings = {name: value for name, value in os.environ.items() if not _NAMES_A_FIELD.fullmatch(f"{name}={value}")}
    return [secret for secret in secrets_in(settings) if len(secret) >= SHORTEST_KEY]


def without_secrets(text: str, secrets: Iterable[str]) -> str:
    """`text` with stars in place of `secrets`, and of whatever has the form of a key or a password in an address."""
    for secret in sorted({secret.strip() for secret in secrets} - {""}, key=len, reverse=True):
        # A stand-in is hidden only as a whole word, or the message could not be read.
        pattern = re.escape(secret) if len(secret) >= SHORTEST_KEY else rf"(?<!\w){re.escape(secret)}(?!\w)"
        text = re.sub(pattern, "***", text)
    return _LOOKS_SECRET.sub(r"\g<lead>***", text)
