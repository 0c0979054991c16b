"""Text as people save it. The engine and the client share this file."""

import codecs
import re


def decode(data: bytes) -> str:
    """From any usual encoding, and with \\n for any line end."""
    return re.sub(r"\r+\n?", "\n", _characters(data).replace("\ufeff", "").rstrip("\x1a"))


def _characters(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    if data[:2].count(0) == 1:
        return data.decode("utf-16-le" if data[0] else "utf-16-be", errors="replace")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")
