"""Turning what a provider or a library raised into a `ModelError` that holds no secret."""

import math
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from flowgraph.common.open_files import is_out_of_files
from flowgraph.common.secrets import ambient_secrets, without_secrets
from flowgraph.models.base import ModelError

# Finish reasons by which a server says that it gave up partway.
BROKEN_OFF = {"error", "abort", "insufficient_system_resource", "malformed_function_call", "network_error"}

_LONGEST_MESSAGE = 600
_HOPELESS_429 = re.compile(r"insufficient_quota|request too large", re.IGNORECASE)


class FormatRefused(ModelError):
    """The provider would not take the `response_format`. The same request will now be sent without one."""


class OutOfFiles(ModelError):
    """The process had no file free for a socket, so nothing was sent."""

    def __init__(self) -> None:
        super().__init__("the process has too many open files to connect; close some, or raise the limit (ulimit -n)")


def http_error(status: int, detail: str, headers: Mapping[str, str] | None = None) -> ModelError:
    retryable = status in (408, 409, 429) or (status >= 500 and status not in (501, 505))
    if status == 429 and _HOPELESS_429.search(detail):
        retryable = False
    wait = _retry_after(headers) if headers and retryable else None
    return ModelError(f"HTTP {status}: {detail}", retryable=retryable, status=status, retry_after=wait)


def body_error(error: Any) -> ModelError:
    """An error that came in the body of a response whose status said that all was well."""
    code = str(error.get("code")) if isinstance(error, dict) else ""
    if re.fullmatch(r"[45]\d\d", code):
        return http_error(int(code), detail_of(error))
    refused = isinstance(error, dict) and error.get("type") == "invalid_request_error"
    return ModelError(f"the provider reported an error: {detail_of(error)}", retryable=not refused)


def connection_error(error: BaseException, host: str) -> ModelError:
    if any(map(is_out_of_files, causes(error))):
        return OutOfFiles()
    *_, root = causes(error)
    untrusted = "CERTIFICATE_VERIFY_FAILED" in str(root)
    return ModelError(f"the connection to {host} failed: {str(root) or type(root).__name__}", retryable=not untrusted)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(20):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def detail_of(body: Any) -> str:
    """The message in an error's body, and its code if it has a name for one."""
    if not isinstance(body, dict) or not (message := body.get("message") or body.get("detail")):
        return str(body or "no reason given")
    code = body.get("code")
    return f"{message} ({code})" if isinstance(code, str) and not code.isdigit() else str(message)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    from email.utils import mktime_tz, parsedate_tz

    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) * unit):
                return max(seconds, 0.0)
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("retry-after", "")):
            return max(mktime_tz(date) - time.time(), 0.0)
    return None


def scrub(text: str, secrets: Iterable[str]) -> str:
    """`text` on one line, of readable length, without `secrets` or any key in the environment."""
    text = " ".join(without_secrets(text, [*secrets, *ambient_secrets()])[: 10 * _LONGEST_MESSAGE].split())
    return text if len(text) <= _LONGEST_MESSAGE else text[:_LONGEST_MESSAGE] + "…"
