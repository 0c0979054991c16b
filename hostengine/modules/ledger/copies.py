"""The ledger's daily copy, from which a damaged file is made again. It is compressed, so that both fit the budget."""

import gzip
import os
import shutil
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

COPY_S = 86400
UNREADABLE = (gzip.BadGzipFile, EOFError, zlib.error)


def is_due(copy: Path) -> bool:
    return not copy.exists() or not 0 <= time.time() - copy.stat().st_mtime < COPY_S


def write(original: Path, copy: Path) -> None:
    with original.open("rb") as source, _replacing(copy) as file, gzip.open(file, "wb", compresslevel=1) as target:
        shutil.copyfileobj(source, target)


def restore(copy: Path, original: Path) -> None:
    """Raises one of UNREADABLE if the copy is damaged."""
    with gzip.open(copy) as source, _replacing(original) as target:
        shutil.copyfileobj(source, target)


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """The old file stays until the new one is whole and on the disk."""
    new = path.with_name(f"{path.name}.new")
    try:
        new.touch(0o600)
        with new.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        new.replace(path)
    finally:
        new.unlink(missing_ok=True)
