"""Notices that the library was replaced on disk. This process goes on with the old one, but new programs do not."""

import os
import time
from collections.abc import Callable

from hostengine.core.messages import LibraryChanged, Message

SONAME = "libnvidia-ml.so.1"
POLL_S = 2


def follow_library(send: Callable[[Message], None]) -> None:
    """Never returns, if the library is a file."""
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        loaded = next((line.split(maxsplit=5)[-1] for line in maps if "/libnvidia-ml.so" in line), None)
    if not loaded:
        return
    # The loaded file is named for its version, and an upgrade points the link beside it to another.
    paths = (os.path.join(os.path.dirname(loaded), SONAME), loaded.rstrip("\n"))
    seen = list(map(_stamp, paths))
    while True:
        time.sleep(POLL_S - time.monotonic() % POLL_S)
        if (stamps := list(map(_stamp, paths))) != seen:
            seen = stamps
            send(LibraryChanged())


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
