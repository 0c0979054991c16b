"""The library on disk: finding it in another root, and noticing that it was replaced."""

import ctypes
import os
import time
from collections.abc import Callable, Sequence

import pynvml

from hostengine.core.messages import LibraryChanged, Message
from hostengine.libraries import NVML, find_library

POLL_S = 2


def load_from(roots: Sequence[str]) -> str | None:
    """Have pynvml use the library in the first root that has one, or say why it cannot."""
    path = find_library(roots, NVML)
    if not path:
        return f"{NVML} was not found under --driver-root {' or '.join(roots)}"
    try:
        pynvml.nvmlLib = ctypes.CDLL(path)
    except OSError as error:
        return f"cannot load {NVML}: {error}"
    return None


def follow_library(send: Callable[[Message], None]) -> None:
    """Reports each change of the library on disk: this process keeps the old one, but new programs get the new one.

    It returns only if no library file is mapped.
    """
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        loaded = next((line.split(maxsplit=5)[-1] for line in maps if "/libnvidia-ml.so" in line), None)
    if not loaded:
        return
    # The loaded file is named for its version, and an upgrade points the link beside it to another.
    paths = (os.path.join(os.path.dirname(loaded), NVML), loaded.rstrip("\n"))
    seen = list(map(_stamp, paths))
    while True:
        time.sleep(POLL_S - time.monotonic() % POLL_S)
        stamps = list(map(_stamp, paths))
        if stamps != seen:
            seen = stamps
            send(LibraryChanged())


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
