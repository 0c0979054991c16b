"""Finds who has the driver's device files open. A census can block, so it runs off the loop."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hostengine.core.host import parse_bus_id
from hostengine.hotplug.daemons import RunBy, Running, identify
from hostengine.hotplug.processes import blind_spot, own_pid, read_process, text_of

NVIDIA_MAJOR = 195
CONTROL_MINOR = 255
MODESET_MINOR = 254


class HoldingProcess(NamedTuple):
    pid: int
    uid: int
    user: str
    command: str  # The program's name. Its arguments may hold secrets, and are never read.
    unit: str | None
    container: str | None
    job: str | None
    devices: list[str]
    bus_ids: list[str]
    daemon: Running | None = None  # None for a job.


class Census(NamedTuple):
    processes: list[HoldingProcess]
    modules: list[str]  # That depend on nvidia.
    blind_spot: str | None
    daemons: Mapping[str, RunBy] = {}  # Those that run, by name, whether they hold a GPU or not.

    @property
    def jobs(self) -> list[HoldingProcess]:
        return [process for process in self.processes if not process.daemon]


def take_census(root: Path, minors: Mapping[int, str]) -> Census:
    """`minors` has the cards whose numbers are known. The engine and its driver processes are left out."""
    proc = root / "proc"
    cards = _cards_by_node(root, minors)
    pattern = re.compile(rf"(?:{re.escape(str(root.resolve()))})?/dev/(nvidia[!-~]*|dri/[!-~]+)")
    own = own_pid(root)
    processes = []
    daemons = {}
    hidden = 0
    for pid in sorted(int(name) for name in _names(proc) if name.isdecimal()):
        running = identify(root, proc / str(pid)) if pid != own else None  # The engine may go by DCGM's name.
        if running:
            daemons[running.daemon.name] = running.by
        try:
            opened = set(_nodes(proc / str(pid), pattern))
            nodes = sorted(node for node in opened if node in cards or not node.startswith("dri/"))
            process = _describe(root, pid, nodes, cards) if nodes else None
            if process:
                processes.append(process._replace(daemon=running))
        except PermissionError:
            hidden += 1
        except OSError:  # It has ended.
            continue
    return Census(processes, sorted(_names(root / "sys/module/nvidia/holders")), _blind_spot(root, hidden), daemons)


def _blind_spot(root: Path, hidden: int) -> str | None:
    if hidden:
        return f"the engine may not look into {hidden} processes: it needs root, with CAP_SYS_PTRACE"
    return blind_spot(root)


def _cards_by_node(root: Path, minors: Mapping[int, str]) -> dict[str, str]:
    cards = {f"nvidia{minor}": bus_id for minor, bus_id in minors.items()}
    folder = root / "proc/driver/nvidia/gpus"
    for address in _names(folder):
        bus_id = parse_bus_id(address) or address
        cards |= {f"dri/{name}": bus_id for name in _names(root / "sys/bus/pci/devices" / address / "drm")}
        if bus_id not in minors.values():  # Only then, since the driver may be slow to answer.
            with suppress(OSError):
                if match := re.search(r"Device Minor:\s*(\d+)", text_of(folder / address / "information")):
                    cards[f"nvidia{match[1]}"] = bus_id
    return cards


def _nodes(process: Path, pattern: re.Pattern[str]) -> Iterator[str]:
    names = os.listdir(process / "fd")
    # Once the first thread has ended, only the others show the files. A job that is stuck in the driver looks so.
    if not names:
        for thread in set(_names(process / "task")) - {process.name}:
            with suppress(FileNotFoundError):
                yield from _nodes(process / "task" / thread, pattern)
    for name in names:
        with suppress(FileNotFoundError):
            link = f"{process}/fd/{name}"
            target = os.readlink(link)
            # A container may give a node another name. Other files are not looked at: their server may be down.
            device = os.stat(link).st_rdev if target.startswith("/dev/") else 0
            if os.major(device) == NVIDIA_MAJOR:
                minor = os.minor(device)
                yield {CONTROL_MINOR: "nvidiactl", MODESET_MINOR: "nvidia-modeset"}.get(minor, f"nvidia{minor}")
            elif match := pattern.match(target):
                yield match[1]
    maps = text_of(process / "maps")  # A mapping keeps a file open after its descriptor is closed.
    if "/dev/nvidia" not in maps:
        return
    for line in maps.split("\n"):  # A file's name may have any other line end.
        match = pattern.match(line.split(maxsplit=5)[-1]) if "/dev/" in line else None
        if match:
            yield match[1]


def _describe(root: Path, pid: int, nodes: list[str], cards: Mapping[str, str]) -> HoldingProcess | None:
    process = read_process(root, pid)
    if process.is_engines:
        return None
    bus_ids = sorted({cards[node] for node in nodes if node in cards})
    uid, user, program, job, container, *_ = process.tenant
    return HoldingProcess(pid, uid or 0, user or "", program or "", process.unit, container, job, nodes, bus_ids)


def _names(folder: Path) -> Collection[str]:
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return ()
