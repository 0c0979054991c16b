"""Keeps the mark while the process runs whose pid comes on stdin. sudo and su reset their limits, and so lose it."""

import sys
import time
from pathlib import Path


def started(pid: str) -> str | None:
    """None once it has ended. A reused pid has another start."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return None
    return fields[19] if fields and fields[0] not in "ZX" else None


if __name__ == "__main__":
    command = sys.stdin.readline().strip()  # It is empty if none was started.
    first = command and started(command)
    while first and started(command) == first:
        time.sleep(0.2)
