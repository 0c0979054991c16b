"""Keeps the mark for as long as the process `PID` runs. sudo and su reset their own limits, and so lose it."""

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
    first = started(sys.argv[1])
    while first and started(sys.argv[1]) == first:
        time.sleep(0.2)
