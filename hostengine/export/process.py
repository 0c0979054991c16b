"""The process_* series that Prometheus's clients have. They are of the engine's process, without the driver process.

prometheus-client would take 2 MiB for them.
"""

import os
import resource
from functools import cache
from pathlib import Path

from hostengine.export.text import family

TICKS_PER_S = os.sysconf("SC_CLK_TCK")


def render() -> str:
    try:
        rows = _read()
    except OSError:  # No /proc, or no descriptor to spare.
        return ""
    return "".join(family(f"process_{name}", kind, help, [("", value)]) for name, kind, help, value in rows)


def _read() -> list[tuple[str, str, str, float]]:
    stat = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()  # From the third field of proc(5) on.
    user, system, started, virtual_bytes, resident_pages = (int(stat[field - 3]) for field in (14, 15, 22, 23, 24))
    start_time = _boot_time() + started / TICKS_PER_S
    cpu_s = (user + system) / TICKS_PER_S
    most_descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return [
        ("virtual_memory_bytes", "gauge", "Virtual memory size in bytes.", virtual_bytes),
        ("resident_memory_bytes", "gauge", "Resident memory size in bytes.", resident_pages * resource.getpagesize()),
        ("start_time_seconds", "gauge", "Start time of the process since unix epoch in seconds.", start_time),
        ("cpu_seconds_total", "counter", "Total user and system CPU time spent in seconds.", cpu_s),
        ("open_fds", "gauge", "Number of open file descriptors.", len(os.listdir("/proc/self/fd"))),
        ("max_fds", "gauge", "Maximum number of open file descriptors.", most_descriptors),
    ]


@cache
def _boot_time() -> int:
    """Read once, since a step of the clock would change it, and a new start time reads as a restart."""
    return int(Path("/proc/stat").read_bytes().partition(b"\nbtime ")[2].split()[0])
