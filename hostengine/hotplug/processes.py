"""Whose a process is, from /proc. All who name a process ask here."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hostengine.core.tenant import Tenant
from hostengine.hotplug.cgroups import find_job, job_named_in
from hostengine.hotplug.users import printable, user_name

FIRST_PID_NAMESPACE = "pid:[4026531836]"
IN_CONTAINER = "the engine sees only the processes of its own container: it needs the host's"
HIDDEN = "/proc hides other users' processes from the engine"

_UNIT = re.compile(r"/([^/]+\.(?:service|scope))(?=/|$)", re.MULTILINE)
_CONTAINER = re.compile(r"[-/]([0-9a-f]{64})(?:\.scope)?(?=/|$)", re.MULTILINE)
_POD_UID = re.compile(r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12})")


class HostProcess(NamedTuple):
    tenant: Tenant  # Without its pod, which /proc knows only by UID.
    pod_uid: str | None
    unit: str | None
    is_engines: bool  # The engine itself, or a child of it.


def read_process(root: Path, pid: int) -> HostProcess:
    """It can block. Raises OSError if the process has ended."""
    folder = root / f"proc/{pid}"
    status = _status(folder)
    uid = int(status["Uid"].split()[0])
    cgroups = text_of(folder / "cgroup")
    unit = _last(_UNIT, cgroups)
    container = _last(_CONTAINER, cgroups)
    pod_uid = _POD_UID.search(cgroups)
    program = printable(text_of(folder / "comm").removesuffix("\n"))
    return HostProcess(
        Tenant(uid, user_name(uid), program, find_job(root, cgroups), container and container[:12]),
        pod_uid[1].replace("_", "-") if pod_uid else None,
        unit and "".join(filter(str.isprintable, unit)),
        is_engines=own_pid(root) in (pid, int(status["PPid"])),
    )


def owner_of(root: Path, pid: int) -> tuple[int | None, str | None]:
    """The uid and the Slurm job of a process that the kernel has named. Neither file waits for the process."""
    try:
        uid = int(_status(root / f"proc/{pid}")["Uid"].split()[0])
        job = job_named_in(text_of(root / f"proc/{pid}/cgroup"))
    except (OSError, KeyError):  # It has ended.
        return None, None
    return (None, None) if blind_spot(root) == IN_CONTAINER else (uid, job)


def start_of(root: Path, pid: int) -> bytes:
    """It tells a process from an earlier one with the same pid. Raises OSError if the process has ended."""
    with open(f"{root}/proc/{pid}/stat", "rb", buffering=0) as file:
        fields = file.read(1024).rpartition(b")")[2].split()
    if len(fields) < 20:
        raise ProcessLookupError(pid)
    return fields[19]


def own_pid(root: Path) -> int:
    link = root / "proc/self"
    return int(os.readlink(link)) if link.is_symlink() else os.getpid()


def blind_spot(root: Path) -> str | None:
    """Why this /proc does not show the host's processes."""
    proc = root / "proc"
    if (proc / "self").is_symlink() and not (proc / "1").exists():
        return HIDDEN
    with suppress(OSError):
        if os.readlink(proc / "1/ns/pid") != FIRST_PID_NAMESPACE:
            return IN_CONTAINER
    return None


def text_of(path: Path) -> str:
    return path.read_bytes().decode(errors="replace")


def _status(process: Path) -> dict[str, str]:
    return dict(line.partition(":")[::2] for line in text_of(process / "status").split("\n"))


def _last(pattern: re.Pattern[str], cgroups: str) -> str | None:
    found: list[str] = pattern.findall(cgroups)
    return found[-1] if found else None
