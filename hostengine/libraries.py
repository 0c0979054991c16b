"""Finds the driver's libraries under --driver-root. The driver process imports this, so it imports next to nothing.

They are loaded by their paths, since putting a host's folder on the search path would bring that host's libc too.
"""

import os
from collections.abc import Sequence

MAX_LINKS = 40
_MULTIARCH = f"{os.uname().machine}-linux-gnu"
FOLDERS = (f"usr/lib/{_MULTIARCH}", "usr/lib64", f"lib/{_MULTIARCH}", "lib64", "usr/lib", "lib")
NVML = "libnvidia-ml.so.1"


def find_library(roots: Sequence[str], name: str) -> str | None:
    """Its path in the first root that has it."""
    paths = (_resolve(root, f"{folder}/{name}") for root in roots for folder in FOLDERS)
    return next(filter(os.path.isfile, paths), None)


def _resolve(root: str, path: str) -> str:
    """Follows links as if `root` were /. Debian's alternatives are absolute links, which would lead out of it."""
    done: list[str] = []
    left = path.split("/")
    links = 0
    while left:
        part = left.pop(0)
        if part in ("", "."):
            continue
        here = os.path.join(root, *done, part)
        if part == "..":
            done = done[:-1]
        elif os.path.islink(here) and links < MAX_LINKS:
            links += 1
            target = os.readlink(here)
            if target.startswith("/"):
                done = []
            left = target.split("/") + left
        else:
            done.append(part)
    return os.path.join(root, *done)
