"""Reads the records of /dev/kmsg, without blocking. It knows nothing of what they say."""

import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from hostengine.core.kernel_lines import LogAccess

RECORD_BYTES = 8192
REOPEN_S = 10
FIRST_USER_PRIORITY = 8  # What a program writes to the log gets this priority or a higher one.

_RECORD = re.compile(rb"(\d{1,4}),(\d{1,20}),(\d{1,20}),[^;]*;(.*)")


class Record(NamedTuple):
    number: int  # The kernel counts them without gaps.
    logged_at: float  # In seconds since the boot.
    is_from_kernel: bool
    text: str  # The kernel has escaped what is not printable ASCII.


class Kmsg:
    def __init__(self, root: Path) -> None:
        self.access = LogAccess()
        self.latest: Record | None = None
        self._path = f"{root}/dev/kmsg"
        self._file: int | None = None
        self._open_at = 0.0
        self._rest = b""

    @property
    def is_open(self) -> bool:
        return self._file is not None

    def open(self) -> None:
        """Reading then starts at the oldest record. After a failure this does nothing for a while."""
        if time.monotonic() < self._open_at:
            return
        try:
            self._file = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
            self.access = LogAccess()
        except OSError as error:
            self._fail(error)

    def read(self, limit: int) -> list[Record]:
        chunks = [self._rest]
        try:
            while self._file is not None and len(chunks) <= limit:
                try:
                    chunks.append(os.read(self._file, RECORD_BYTES))
                except BrokenPipeError:  # Records were overwritten, and the next read goes on after them.
                    continue
                if not chunks[-1]:
                    break
        except BlockingIOError:
            pass
        except OSError as error:
            self._fail(error)
        if not any(chunks):
            return []
        *lines, rest = b"".join(chunks).split(b"\n")
        self._rest = rest[-RECORD_BYTES:]
        records = [_parse(match) for match in map(_RECORD.fullmatch, lines) if match]
        if records:
            self.latest = records[-1]
        return records

    def _fail(self, error: OSError) -> None:
        if self._file is not None:
            os.close(self._file)
        self._file = None
        self._open_at = time.monotonic() + REOPEN_S
        needs_root = isinstance(error, PermissionError) and os.geteuid() != 0
        self.access = LogAccess(f"cannot read {self._path}: {error.strerror}", needs_root)


def _parse(match: re.Match[bytes]) -> Record:
    priority, number, microseconds, text = match.groups()
    is_from_kernel = int(priority) < FIRST_USER_PRIORITY
    return Record(int(number), int(microseconds) / 1e6, is_from_kernel, text.decode("ascii", errors="replace"))
