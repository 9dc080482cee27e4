"""Reads the files that a user names, and words what is wrong with them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class InputError(ValueError):
    """Bad input. Its text says it all, so it is shown with no traceback."""


@contextmanager
def using(path: Path | str, verb: str) -> Iterator[None]:
    """Word the system's complaints about a file that the user named."""
    try:
        yield
    except BrokenPipeError:  # the reader has had enough, and typer ends quietly
        raise
    except OSError as error:
        raise InputError(f"Cannot {verb} {path}: {error.strerror or error}.") from error


def decode(data: bytes, source: Path | str, encoding: str = "utf-8-sig", advice: str = "Save it as UTF-8.") -> str:
    """Text with plain line ends."""
    try:
        text = data.decode(encoding)
    except LookupError:
        raise InputError(f"There is no text encoding called '{encoding}'.") from None
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(
            f"{source}:{line}: This is not {encoding.removesuffix('-sig').upper()} text. {advice}"
        ) from None
    if "\0" in text:
        raise InputError(f"{source} holds NUL bytes, so it is UTF-16 or no text at all. {advice}")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
