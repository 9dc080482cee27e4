"""What a name may hold, and when two spellings are one name."""

import re
import unicodedata

_ASCII_NAME = re.compile(r"[\w.\-]++(?: [\w.\-]++)*+", re.ASCII)
_JOINERS = "\u200c\u200d"  # part of words in Persian and Indic scripts


def canonical(name: str) -> str:
    """One spelling for a name however it was typed: composed accents, single plain spaces."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def stray_character(text: str) -> int | None:
    """The offset of the first character that a name can hold only in quotes."""
    if _ASCII_NAME.fullmatch(text):
        return None
    for offset, character in enumerate(text):
        if not (unicodedata.category(character)[0] in "LMN" or character in "_-." + _JOINERS or character.isspace()):
            return offset
    return None


def is_plain(text: str) -> bool:
    """Whether `text` can be written without quotes."""
    return bool(text) and text == text.strip() and "\n" not in text and stray_character(text) is None
