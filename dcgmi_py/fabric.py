"""The fabric's daemons, as a host's files show them. `doctor` and the engine both ask here."""

import os
import re
import stat
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from dcgmi_py import captured
from dcgmi_py.kernel_files import read_text

FABRIC_MANAGER = "nv-fabricmanager"
IMEX = "nvidia-imex"
IMEX_CONTROL = "nvidia-imex-ctl"
SWITCH_DRIVER = "nvidia-nvswitch"
SETTINGS = "usr/share/nvidia/nvswitch/fabricmanager.cfg"
IMEX_NODES = "etc/nvidia-imex/nodes_config.cfg"
IMEX_AT_BOOT = "etc/systemd/system/multi-user.target.wants/nvidia-imex.service"
DRIVER_ROOTS = ("run/nvidia/driver", ".")  # The GPU Operator's, and then the host's own.
BRIDGED_GPUS = ("0x2901", "0x2909", "0x3182")  # The PCI device ids of the B200 and the B300.
COMM_LENGTH = 15
VERSION_S = 2

# By DCGM's numbers.
IMEX_STATES = (
    "INITIALIZING",
    "STARTING_AUTH_SERVER",
    "WAITING_FOR_PEERS",
    "WAITING_FOR_RECOVERY",
    "INIT_GPU",
    "READY",
    "SHUTTING_DOWN",
    "UNAVAILABLE",
)
IMEX_DOMAIN_STATES = ("UP", "DEGRADED", "DOWN")

_VERSION = re.compile(r"version is\s*:\s*([0-9]+(?:\.[0-9]+)+)")
_MODE = re.compile(r"^[ \t]*FABRIC_MODE[ \t]*=[ \t]*([0-9])", re.MULTILINE)
_IMEX_NODE = re.compile(r"^[ \t]*[^#\s]", re.MULTILINE)
_STATUS = re.compile(r"^State:\s*(?P<state>\w).*?^Uid:\s*(?P<uid>[0-9]+)", re.MULTILINE | re.DOTALL)


class Adapter(NamedTuple):
    folder: str
    inode: int  # It changes when the driver registers the adapter anew.


def sees_all_processes(root: Path) -> bool:
    """The kernel's threads are hidden from a container with its own pids, and by `hidepid`."""
    try:
        return read_text(f"{root}/proc/2/comm") == "kthreadd"
    except OSError:
        return False


def find_process(root: Path, program: str, last_pid: str | None = None) -> str | None:
    """The pid of a daemon. All processes are looked at only if it is no longer `last_pid`."""
    if last_pid and _runs(f"{root}/proc/{last_pid}", program):
        return last_pid
    with suppress(OSError):
        for pid in os.listdir(root / "proc"):
            if pid.isdecimal() and _runs(f"{root}/proc/{pid}", program):
                return pid
    return None


def installed_program(root: Path, name: str) -> Path | None:
    """Raises PermissionError if another user could have put it there, as it is about to be run."""
    real_root = root.resolve()
    for driver_root in DRIVER_ROOTS:
        path = (root / driver_root / "usr/bin" / name).resolve()
        if not path.is_file() or not path.is_relative_to(real_root):
            continue
        for part in (path, *path.parents):
            if part == real_root:
                break
            if not _is_protected(part.stat()):
                raise PermissionError(f"{path} is not run, as another user can change {part}")
        return path
    return None


def fabric_manager_version(root: Path) -> str | None:
    """Of the installed program, or None if there is none. Raises OSError if it does not tell."""
    program = installed_program(root, FABRIC_MANAGER)
    if not program:
        return None
    status = program.stat()
    version = _ask_version(program, status.st_ino, status.st_ctime_ns)
    if not version:
        raise OSError(f"`{program} --version` gives no version")
    return version


def fabric_mode(root: Path, pid: str | None) -> int:
    """0 on bare metal, 1 with shared switches, 2 with vGPUs. A running Fabric Manager may have named another file."""
    paths = [root / driver_root / SETTINGS for driver_root in DRIVER_ROOTS]
    with suppress(OSError):
        arguments = read_text(f"{root}/proc/{pid}/cmdline") if pid else ""
        named = re.search(r"\0(?:-c\0|--config[\0=])/+([^\0]+)", arguments)
        if named:
            paths = [root / f"proc/{pid}/root" / named[1], root / named[1], *paths]
    for path in paths:
        with suppress(OSError):
            if path.is_file():
                modes = _MODE.findall(read_text(str(path), limit=1 << 20))
                return int(modes[-1]) if modes else 0
    return 0


def adapters(root: Path) -> list[Adapter]:
    """Those that can do RDMA. This touches none of them."""
    try:
        with os.scandir(f"{root}/sys/class/infiniband") as entries:
            return [Adapter(entry.path, entry.inode()) for entry in entries]
    except OSError:
        return []


def switch_bridge_address(adapter: Adapter) -> str | None:
    """That of its card's first function, if the adapter leads to a B200 or B300 board's switches.

    This asks the hardware, and may block for good. Raises OSError, and without root a PermissionError.
    """
    device = f"{adapter.folder}/device"
    with suppress(FileNotFoundError):
        if not os.path.lexists(f"{device}/physfn") and "SMDL=SW_MNG" in read_text(f"{device}/vpd"):
            return os.path.basename(os.path.realpath(device)).rpartition(".")[0] + ".0"
    return None


def may_have_switch_bridge(root: Path) -> bool:
    """The driver has a GPU of such a board."""
    driver = f"{root}/sys/bus/pci/drivers/nvidia"
    with suppress(OSError):
        return any(read_text(f"{driver}/{name}/device") in BRIDGED_GPUS for name in os.listdir(driver) if ":" in name)
    return False


def has_imex_domain(root: Path) -> bool:
    """The host lists the nodes of one."""
    try:
        return (root / IMEX_NODES).is_file() and bool(_IMEX_NODE.search(read_text(f"{root}/{IMEX_NODES}")))
    except OSError:
        return False


def run_program(program: Path, *arguments: str, timeout_s: float) -> str:
    """Its output, whatever its exit code. Raises OSError."""
    return captured.run([program, *arguments], timeout_s, env={"PATH": os.defpath}, cwd="/", joins_errors=True).stdout


@lru_cache(maxsize=16)
def _ask_version(program: Path, inode: int, changed_ns: int) -> str | None:
    """Once for each installed file, unless it does not start or end."""
    match = _VERSION.search(run_program(program, "--version", timeout_s=VERSION_S))
    return match[1] if match else None


def _runs(process: str, program: str) -> bool:
    """Any user can give a process any name. So it must be root's, or else run a file of that name that is."""
    try:
        if read_text(f"{process}/comm") != program[:COMM_LENGTH]:
            return False
        status = _STATUS.search(read_text(f"{process}/status"))
        if not status or status["state"] in "ZX":
            return False
        if status["uid"] == "0":
            return True
        name = os.path.basename(os.readlink(f"{process}/exe")).removesuffix(" (deleted)")
        return name == program and _is_protected(os.stat(f"{process}/exe"))
    except PermissionError:  # Without root, the name is all that there is to go by.
        return os.geteuid() != 0 and os.access(f"{process}/comm", os.R_OK)
    except OSError:  # It has ended.
        return False


def _is_protected(status: os.stat_result) -> bool:
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
