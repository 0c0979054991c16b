"""The recorder's files: lines of JSON under gzip, whose checksum shows damage. Everything here blocks."""

import errno
import gzip
import json
import os
import stat
import threading
import zlib
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from hostengine.store import StoreError
from hostengine.store.folder import sync_folder

CARDS = ("cards.json.gz", "cards.copy.json.gz")


class DiskFull(StoreError):
    pass


def name_of(recording: int) -> str:
    return f"{recording}.json.gz"


def pack(*documents: object) -> bytes:
    return gzip.compress("\n".join(json.dumps(each, separators=(",", ":")) for each in documents).encode(), 6)


class Files:
    """Each method raises StoreError."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._writing = threading.Lock()  # The last write of a stopping engine may meet one that was cancelled.

    def sizes(self) -> dict[str, int]:
        """By name. What a killed engine had half written is deleted."""
        try:
            for unfinished in self.path.glob("*.new"):
                with suppress(OSError):
                    unfinished.unlink()
            return {file.name: file.lstat().st_size for file in self.path.glob("*.json.gz")}
        except OSError as error:
            raise StoreError(f"cannot list {self.path}: {error}") from None

    def read(self, name: str, lines: int | None = None) -> list[Any]:
        try:
            if not stat.S_ISREG((self.path / name).stat().st_mode):
                raise ValueError("it is not an ordinary file")
            with gzip.open(self.path / name) as file:
                documents = [json.loads(line) for line in islice(file, lines)]
        except (OSError, EOFError, ValueError, zlib.error) as error:
            raise StoreError(f"cannot read {self.path / name}: {error}") from None
        if not documents:
            raise StoreError(f"cannot read {self.path / name}: it is empty")
        return documents

    def write(self, name: str, data: bytes) -> None:
        """The file is then whole and on the disk, or else as it was."""
        unfinished = self.path / f"{name}.new"
        with self._writing:
            try:
                if not self.path.is_dir():
                    self.path.mkdir(0o700)
                    sync_folder(self.path.parent)
                with open(unfinished, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                unfinished.replace(self.path / name)
                sync_folder(self.path)
            except OSError as error:
                with suppress(OSError):
                    unfinished.unlink()
                kind = DiskFull if error.errno in (errno.ENOSPC, errno.EDQUOT) else StoreError
                raise kind(f"cannot write to {self.path}: {error.strerror}") from None

    def delete(self, names: Iterable[str]) -> None:
        try:
            for name in names:
                (self.path / name).unlink(missing_ok=True)
        except OSError as error:
            raise StoreError(f"cannot delete from {self.path}: {error.strerror}") from None
