"""Reading the files that people write."""

import os
import stat
from pathlib import Path

from dcgmi_py.text import decode
from hostengine.export import ExportError

FILE_BYTES = 2**20


def read_text(path: Path, limit: int = FILE_BYTES, flags: int = 0) -> str:
    """In any usual encoding, and with \\n for any line end."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | flags), "rb") as file:  # A pipe must not block.
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise ExportError(f"{path} is not an ordinary file")
            data = file.read(limit + 1)
    except OSError as error:
        raise ExportError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > limit:
        raise ExportError(f"{path} is over the limit of {limit // 1024} KiB")
    return decode(data)
