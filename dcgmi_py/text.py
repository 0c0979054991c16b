"""Text as people save it. The engine and the client share this file."""

import codecs
import os
import re
import stat
from collections.abc import Callable

FILE_BYTES = 2**20


def read_text(
    path: str | os.PathLike[str],
    failure: Callable[[str], Exception],
    limit: int = FILE_BYTES,
    *,
    waits_for_pipe: bool = False,
    follows_link: bool = True,
) -> str:
    """Decoded. `failure` makes the caller's own error from a message that names the file."""
    more_flags = (0 if waits_for_pipe else os.O_NONBLOCK) | (0 if follows_link else os.O_NOFOLLOW)
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | more_flags)) as file:
            if not (waits_for_pipe or stat.S_ISREG(os.fstat(file.fileno()).st_mode)):
                raise failure(f"{path} is not an ordinary file")
            data = file.read(limit + 1)
    except OSError as error:
        raise failure(f"cannot read {path}: {error.strerror}") from None
    if len(data) > limit:
        raise failure(f"{path} is over the limit of {limit // 1024} KiB")
    return decode(data)


def decode(data: bytes) -> str:
    """From any usual encoding, and with \\n for any line end. Converting twice for Windows gives \\r\\r\\n."""
    return re.sub(r"\r?\r\n|\r", "\n", _characters(data).replace("\ufeff", "").rstrip("\x1a"))


def _characters(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    if data[:2].count(0) == 1:
        return data.decode("utf-16-le" if data[0] else "utf-16-be", errors="replace")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")
