"""Files in memory. A Python that is built for an old libc, as conda's is, lacks `os.memfd_create` and the seals."""

import ctypes
import fcntl
import os

# From linux/memfd.h and linux/fcntl.h.
CLOEXEC = 1
ALLOW_SEALING = 2
ADD_SEALS = 1033
SEAL_GROW = 4


def create(name: str, flags: int = CLOEXEC) -> int:
    """Its descriptor. Raises OSError."""
    file: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), flags)
    if file < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return file


def create_fixed(name: str, size: int) -> int:
    """It starts as zeros, and a write beyond its size fails."""
    file = create(name, CLOEXEC | ALLOW_SEALING)
    os.ftruncate(file, size)
    fcntl.fcntl(file, ADD_SEALS, SEAL_GROW)
    return file
