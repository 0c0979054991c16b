"""Tells the driver's own daemons from jobs. Anyone can give a process any name, so a name alone never counts."""

import os
import re
from enum import StrEnum, auto
from pathlib import Path
from typing import NamedTuple

from dcgmi_py.fabric import COMM_LENGTH, FABRIC_MANAGER, IMEX
from dcgmi_py.kernel_files import read_text

OPERATOR_ROOT = "run/nvidia/driver"


class Daemon(NamedTuple):
    name: str
    program: str
    unit: str | None = None
    host_folder: str | None = None  # For one that runs as a pod: a folder of the node that it has mounted.
    serves_jobs: bool = False  # Its stop breaks the jobs on every GPU.


PERSISTENCED = Daemon("persistenced", "nvidia-persistenced", "nvidia-persistenced")
MANAGER = Daemon("fabric-manager", FABRIC_MANAGER, "nvidia-fabricmanager", serves_jobs=True)
SUBNET_MANAGER = Daemon("nvlsm", "nvlsm", MANAGER.unit, serves_jobs=True)  # It starts and stops with Fabric Manager.
VGPU_MANAGER = Daemon("vgpu-manager", "nvidia-vgpu-mgr", "nvidia-vgpu-mgr")
# In the order in which they start. MPS is left out: its server runs users' work, and so is a job.
DAEMONS = {
    daemon.name: daemon
    for daemon in (
        PERSISTENCED,
        MANAGER,
        SUBNET_MANAGER,
        Daemon("imex", IMEX, "nvidia-imex", serves_jobs=True),
        Daemon("gridd", "nvidia-gridd", "nvidia-gridd"),
        Daemon("powerd", "nvidia-powerd", "nvidia-powerd"),
        VGPU_MANAGER,
        Daemon("dcgm", "nv-hostengine", "nvidia-dcgm"),
        Daemon("device-plugin", "nvidia-device-plugin", host_folder="var/lib/kubelet/device-plugins"),
        Daemon("dcgm-exporter", "dcgm-exporter", "nvidia-dcgm-exporter", "var/lib/kubelet/pod-resources"),
    )
}
_BY_COMM = {daemon.program[:COMM_LENGTH]: daemon for daemon in DAEMONS.values()}


class RunBy(StrEnum):
    SYSTEMD = auto()
    DRIVER_CONTAINER = auto()  # The GPU Operator's.
    POD = auto()
    ROOT = auto()  # By hand, or by another init.


class Running(NamedTuple):
    daemon: Daemon
    by: RunBy


def identify(root: Path, process: Path) -> Running | None:
    """Each proof is something that only the node's administrator can arrange."""
    try:
        daemon = _BY_COMM.get(read_text(f"{process}/comm"))
        by = _run_by(root, process, daemon) if daemon else None
    except OSError:  # It has ended.
        return None
    return Running(daemon, by) if daemon and by else None


def _run_by(root: Path, process: Path, daemon: Daemon) -> RunBy | None:
    # The whole path must match, since a user can make a cgroup of any name below their own.
    # From within a container, it starts with the way up.
    in_unit = rf"^(0:|[0-9]+:name=systemd):(/\.\.)*/system\.slice/{daemon.unit}\.service$"
    if daemon.unit and re.search(in_unit, read_text(f"{process}/cgroup"), re.MULTILINE):
        return RunBy.SYSTEMD
    if not re.search(r"^Uid:\s*0\s", read_text(f"{process}/status"), re.MULTILINE):
        return None
    # A tenant may be root in their own container, but has none of the node's folders there.
    own_root = process / "root"
    if _is_same(own_root, root / "proc/1/root"):
        return RunBy.ROOT
    if _is_same(own_root, root / OPERATOR_ROOT):
        return RunBy.DRIVER_CONTAINER
    if daemon.host_folder and _has_mounted(own_root, root, daemon.host_folder):
        return RunBy.POD
    return None


def _has_mounted(own_root: Path, root: Path, folder: str) -> bool:
    """A link in the container would be followed from the engine's root, and could lead to the node's folder."""
    has_link = any(os.path.islink(own_root / part) for part in (Path(folder), *Path(folder).parents[:-1]))
    return not has_link and _is_same(own_root / folder, root / folder)


def _is_same(path: Path, other: Path) -> bool:
    try:
        return path.samefile(other)
    except OSError:
        return False
