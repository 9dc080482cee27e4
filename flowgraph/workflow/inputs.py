"""Reads the files that a user names, and words what is wrong with them."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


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


def decode(data: bytes, source: Path | str) -> str:
    """UTF-8 text with plain line ends."""
    return "".join(decoded_lines(io.BytesIO(data), source))


def decoded_lines(
    file: IO[bytes], source: Path | str, encoding: str = "utf-8", advice: str = "Save it as UTF-8."
) -> Iterator[str]:
    """Each line as it is read, with a plain line end."""
    try:
        text = io.TextIOWrapper(file, encoding)
    except LookupError:
        raise InputError(f"There is no text encoding called '{encoding}'.") from None
    number = 0
    try:
        for number, line in enumerate(text, 1):
            if "\0" in line:
                raise InputError(f"{source} holds NUL bytes, so it is UTF-16 or no text at all. {advice}")
            yield line if number > 1 else line.removeprefix("\ufeff")
    except UnicodeError as error:
        # Text is decoded a block at a time, so the fault may be some lines past the last one that was given.
        ahead = error.object.count(b"\n", 0, error.start) if isinstance(error, UnicodeDecodeError) else 0
        name = encoding.removesuffix("-sig").upper()
        raise InputError(f"{source}:{number + ahead + 1}: This is not {name} text. {advice}") from None
    finally:
        if not file.closed:
            text.detach()  # or it would close the file, which may be standard input
