"""XIDs in the kernel's log, which has those that NVML never announces or that were raised while it was not loaded."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from hostengine.core.host import parse_bus_id
from hostengine.core.xids import Sighting

READS_PER_POLL = 1000
READS_AT_START = 100_000
RECORD_BYTES = 8192
REOPEN_S = 10

# A priority under 8 is the kernel's own: what a program writes to the log gets a higher one.
_RECORD = re.compile(rb"[0-7],(\d+),(\d+),[^;]*;NVRM: (.*)")
_XID = re.compile(rb"Xid \((?:PCI:)?([0-9a-fA-F:]+)(?:\.\d)?(?: GPU-I:(\d+))?[^)]*\): (\d{1,9})\b(.*)")
_FATAL = re.compile(rb"(?<![\w=-])Fatal\b")
_MODULE_LOADED = b"loading NVIDIA UNIX"


class KernelLog:
    def __init__(self, root: Path) -> None:
        self.last = -1  # The number of the last XID record that was returned, by this engine or one before it.
        self.error: str | None = None
        self._path = f"{root}/dev/kmsg"
        self._file: int | None = None
        self._open_at = 0.0
        self._rest = b""

    def poll(self) -> list[Sighting]:
        """The XIDs since the last call. The first also has those in the log's past, since the module was loaded."""
        is_past = self._file is None
        if is_past and not self._open():
            return []
        sightings: list[Sighting] = []
        for line in self._lines(READS_AT_START if is_past else READS_PER_POLL):
            if not (record := _RECORD.fullmatch(line)):
                continue
            if is_past and record[3].startswith(_MODULE_LOADED):
                sightings.clear()
            xid = _XID.match(record[3])
            if xid and int(record[1]) > self.last and (bus_id := parse_bus_id(f"{xid[1].decode()}.0")):
                # The log's clock drifts from ours, so its time is used only where there is no better one.
                at = min(time.monotonic(), int(record[2]) / 1e6) if is_past else time.monotonic()
                instance = int(xid[2]) if xid[2] else None
                sightings.append(Sighting(bus_id, at, int(xid[3]), "kernel_log", instance, bool(_FATAL.search(xid[4]))))
                self.last = int(record[1])
        return sightings

    def _open(self) -> bool:
        if time.monotonic() >= self._open_at:
            try:
                self._file, self.error = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK), None
            except OSError as error:
                self._fail(error)
        return self._file is not None

    def _lines(self, reads: int) -> list[bytes]:
        chunks = [self._rest]
        try:
            while self._file is not None and len(chunks) <= reads:
                with suppress(BrokenPipeError):  # Records were overwritten, and the next read goes on after them.
                    chunks.append(os.read(self._file, RECORD_BYTES))
                    if not chunks[-1]:
                        break
        except BlockingIOError:
            pass
        except OSError as error:
            self._fail(error)
        *lines, rest = b"".join(chunks).split(b"\n")
        self._rest = rest[-RECORD_BYTES:]
        return lines

    def _fail(self, error: OSError) -> None:
        if self._file is not None:
            os.close(self._file)
        self._file, self._open_at = None, time.monotonic() + REOPEN_S
        self.error = f"cannot read {self._path}: {error.strerror}"
