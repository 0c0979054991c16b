"""Reads a text file in UTF-8, with a limit on its size. The engine and the client share this file."""

import os
import re
from collections.abc import Callable

from dcgmi_py.bounded import FILE_BYTES, read_bytes

BAD_BYTE = "\N{REPLACEMENT CHARACTER}"
NOT_UTF8 = "this is not UTF-8 text: save the file as UTF-8"


def read_text(
    path: str | os.PathLike[str],
    failure: Callable[[str], Exception],
    limit: int = FILE_BYTES,
    *,
    errors: str = "strict",
    waits_for_pipe: bool = False,
    follows_link: bool = True,
) -> str:
    """`failure` makes the caller's own error from a message that names the file.

    With errors="replace", a byte that is not UTF-8 becomes BAD_BYTE. That is for files with comments: the caller
    then refuses it where it would change the meaning.
    """
    try:
        data = read_bytes(path, limit, waits_for_pipe=waits_for_pipe, follows_link=follows_link)
    except OSError as error:
        raise failure(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise failure(str(error)) from None

    def place(offset: int) -> str:
        return f"{path}, line {len(data[: offset + 1].splitlines())}"

    if 0 in data:  # The codec would let it through.
        raise failure(f"{place(data.index(0))}: {NOT_UTF8}. It has a NUL byte, as UTF-16 has")
    try:
        return normalize(data.decode("utf-8", errors))
    except UnicodeDecodeError as error:
        raise failure(f"{place(error.start)}: {NOT_UTF8}") from None


def normalize(text: str) -> str:
    """Without byte order marks and DOS's end-of-file mark, and with \\n for every line end."""
    text = text.replace("\N{BYTE ORDER MARK}", "")  # Files joined with `cat` have several.
    text = text.rstrip("\x1a")
    return re.sub(r"\r?\r\n|\r", "\n", text)  # Converting a file for Windows twice gives \r\r\n.
