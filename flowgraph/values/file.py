"""A picture or a PDF as a value."""

import base64
import hashlib
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic_core import core_schema

PDF = "application/pdf"
KINDS = "a PNG, JPEG, GIF or WebP image, or a PDF"

_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"(?s)RIFF....WEBP"),
    PDF: re.compile(rb"%PDF-"),
}


def media_type_of(data: bytes | bytearray | memoryview) -> str | None:
    """The type that the first bytes declare, if it is one that models take."""
    return next((media_type for media_type, signature in _SIGNATURES.items() if signature.match(data)), None)


class File:
    """A picture or a PDF for a model to see: `File("scan.pdf")`, `File(data)` or `File("https://…/chart.png")`.

    A path is read at once, so a file is known by its content. A URL is a picture's, and is handed to the
    provider. `media_type` is needed only for a kind of picture other than PNG, JPEG, GIF and WebP.
    """

    data: bytes | None
    url: str | None
    media_type: str | None  # None for a URL, whose server knows it

    def __init__(self, source: str | os.PathLike[str] | bytes, media_type: str | None = None) -> None:
        if media_type is not None and not re.fullmatch(rf"image/[\w.+-]+|{PDF}", media_type):
            raise ValueError(f"A File is a picture or a PDF, and not {media_type}. Pass other content as text.")
        if isinstance(source, str) and source[:16].lower().startswith(("http://", "https://", "data:image/")):
            if media_type == PDF or urlsplit(source).path.lower().endswith(".pdf"):
                raise ValueError("A PDF cannot be given by its URL. Download it, and write File(path) or File(data).")
            vars(self).update(data=None, url=source, media_type=media_type)
            return
        if isinstance(source, bytes | bytearray | memoryview):
            data, label = bytes(source), "The data"
        else:
            path = Path(source).expanduser()
            data, label = _read(path), str(path)
        # Providers refuse a file whose declared type is not its real one, so a suffix is not trusted.
        found = media_type_of(data)
        if found and media_type not in (None, found):
            raise ValueError(f"{label} is {found}, and not {media_type}. Leave media_type out.")
        if not found and (media_type is None or media_type in _SIGNATURES):
            raise ValueError(f"{label} is not {media_type or KINDS}")
        vars(self).update(data=data, url=None, media_type=found or media_type)

    @cached_property
    def part(self) -> dict[str, Any]:
        """The file as a part of a message, in OpenAI's chat format. It is encoded once for all the prompts."""
        url = self.url or f"data:{self.media_type};base64,{base64.b64encode(self.data or b'').decode()}"
        if self.media_type == PDF:
            return {"type": "file", "file": {"filename": "document.pdf", "file_data": url}}
        return {"type": "image_url", "image_url": {"url": url}}

    @cached_property
    def fingerprint(self) -> str:
        """A hash of its content, or of its URL."""
        return hashlib.sha256(self.url.encode() if self.url else self.data or b"").hexdigest()

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("A File cannot be changed. Make a new one.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, File) and self.__reduce__() == other.__reduce__()

    def __hash__(self) -> int:
        return hash(self.url or self.data)

    def __reduce__(self) -> tuple[Any, ...]:
        return File, (self.url or self.data, self.media_type)

    def __deepcopy__(self, memo: Any) -> "File":
        return self

    def __repr__(self) -> str:
        if self.url is None:
            return f"File({self.media_type}, {len(self.data or b''):,} bytes, #{self.fingerprint[:16]})"
        # A URL's user, password and query may be credentials, and this text goes into logs.
        address = urlsplit(self.url)
        place = f"{address.scheme}://{address.hostname}{address.path}" if address.hostname else "a data URL"
        return f"File({place}, #{self.fingerprint[:16]})"

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        # No JSON validates as a File, so nothing that a model writes can name a path or an address to be read.
        return core_schema.is_instance_schema(cls)

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> dict[str, Any]:
        if handler.mode == "validation":
            raise TypeError("A model cannot give a File. Ask it for a name, and make the File in a function.")
        return {}


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read the file {str(path)[:300]}: {error.strerror}") from None
