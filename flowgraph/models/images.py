"""Images as parts of a message."""

import base64
import re
from pathlib import Path
from typing import Any

_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
}


def image_part(path_or_url: str | Path) -> dict[str, Any]:
    """A content part for an image URL or file. Raises `ValueError` for a file that is missing or is no image."""
    if isinstance(path_or_url, str) and path_or_url[:16].lower().startswith(("http://", "https://", "data:image/")):
        url = path_or_url
    else:
        url = _data_url(Path(path_or_url).expanduser())
    return {"type": "image_url", "image_url": {"url": url}}


def _data_url(path: Path) -> str:
    try:
        with path.open("rb") as file:
            head = file.read(12)
            # Providers refuse an image whose declared type is not its real one, so the suffix is not trusted.
            for media_type, signature in _SIGNATURES.items():
                if re.match(signature, head):
                    return f"data:{media_type};base64,{base64.b64encode(head + file.read()).decode()}"
    except OSError as error:
        raise ValueError(f"cannot read the image {str(path)[:300]}: {error.strerror}") from None
    raise ValueError(f"{path} is not a PNG, JPEG, GIF or WebP image")
