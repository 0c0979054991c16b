"""The simulated host's files: its sysfs, procfs and dev, below one root."""

import fcntl
import os
import re
import shutil
import struct
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from hostengine.sim.world import KERNEL_LOG

DEVICES = "sys/bus/pci/devices"
IOMMU_GROUPS = "sys/kernel/iommu_groups"
GPU_CLASS = 0x030200
SWITCH_CLASS = 0x068000
BRIDGE_CLASS = 0x060400
NVIDIA = 0x10DE
ROOT_PORT = (0x8086, 0x352A)  # The vendor and the device: Intel's Sapphire Rapids.
SWITCH_PORT = (0x1000, 0xC030)  # Broadcom's PEX890xx.
GIGATRANSFERS = (2.5, 5, 8, 16, 32, 64)

_UNCORRECTED = ("Undefined", "DLP", "SDES", "TLP", "FCP", "CmpltTO", "CmpltAbrt", "UnxCmplt", "MalfTLP", "UnsupReq")
AER_FILES = {
    "correctable": ("TOTAL_ERR_COR", ("RxErr", "BadTLP", "BadDLLP", "Rollover", "Timeout", "NonFatalErr")),
    "nonfatal": ("TOTAL_ERR_NONFATAL", _UNCORRECTED),
    "fatal": ("TOTAL_ERR_FATAL", _UNCORRECTED),
}


class PcieLink(NamedTuple):
    generation: int = 5
    width: int = 16


class Tree:
    def __init__(self, root: Path) -> None:
        self.root = root

    def write(self, name: str, text: str, replace: bool = True) -> None:
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if replace or not path.exists():
            self._replace(path, f"{text}\n".encode())

    def install(self, name: str, script: str) -> None:
        """A program, which only its owner can change."""
        path = self.root / name
        text = f"#!/bin/sh\n{script}"
        if path.exists() and path.read_text() == f"{text}\n":
            return
        self.write(f"{name}.new", text)
        for part in (Path(f"{name}.new"), *Path(name).parents[:-1]):
            (self.root / part).chmod(0o755)
        (self.root / f"{name}.new").replace(path)

    def add_device(
        self,
        address: str,
        device_id: int | None,
        kind: int,
        vendor: int = NVIDIA,
        bridges: Sequence[str] = (),
        link: PcieLink | None = None,
        numa_node: int | None = None,
    ) -> str:
        """Add a PCI function, and return its folder below the root.

        bridges: those above it, from the root port down. Any that is missing is added.
        link: without it there are no link files and no AER files, as in many virtual machines.
        """
        domain_and_bus = [*bridges, address][0].rpartition(":")[0]
        folder = f"sys/devices/pci{domain_and_bus}"
        for depth, bridge in enumerate(bridges):
            folder = f"{folder}/{bridge}"
            if not (self.root / DEVICES / bridge).exists():
                bridge_vendor, bridge_id = SWITCH_PORT if depth else ROOT_PORT
                is_last = bridge == bridges[-1]
                own_link = link if is_last or not link else PcieLink(link.generation, 16)
                self._add_function(folder, bridge_vendor, bridge_id, BRIDGE_CLASS, own_link, numa_node)
                self.write_acs(folder, is_redirecting=depth == 0)  # As with an IOMMU, and switches that are tuned.
        folder = f"{folder}/{address}"
        self._add_function(folder, vendor, device_id, kind, link, numa_node)
        return folder

    def remove_device(self, address: str) -> None:
        """With all that is below it."""
        folder = (self.root / DEVICES / address).resolve(strict=True)
        # In sysfs a device that returns has a new inode. A disk would reuse the old one, unless that is kept.
        kept = self.root / f"removed-devices/{uuid.uuid4()}"
        kept.mkdir(parents=True)
        for entry in (self.root / DEVICES).iterdir():
            if entry.resolve().is_relative_to(folder):
                self.leave_iommu_group(entry.name)
                entry.rename(kept / entry.name)
        if folder.exists():  # Machines of earlier releases have the folder itself on the bus.
            shutil.rmtree(folder)

    def link(self, name: str, target: str) -> None:
        """A relative symbolic link. Both paths start at the root."""
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(os.path.relpath((self.root / target).resolve(), path.parent.resolve()))

    def link_driver(self, address: str, driver: str) -> None:
        self.link(f"{DEVICES}/{address}/driver", f"sys/bus/pci/drivers/{driver}")

    def join_iommu_group(self, address: str, group: str) -> None:
        """It leaves the group that it was in."""
        self.leave_iommu_group(address)
        self.link(f"{IOMMU_GROUPS}/{group}/devices/{address}", f"{DEVICES}/{address}")
        self.link(f"{DEVICES}/{address}/iommu_group", f"{IOMMU_GROUPS}/{group}")

    def leave_iommu_group(self, address: str) -> None:
        link = self.root / DEVICES / address / "iommu_group"
        (link / "devices" / address).unlink(missing_ok=True)
        link.unlink(missing_ok=True)

    def write_link_state(self, folder: str, link: PcieLink, which: str = "current") -> None:
        self.write(f"{folder}/{which}_link_speed", f"{GIGATRANSFERS[link.generation - 1]:.1f} GT/s PCIe")
        self.write(f"{folder}/{which}_link_width", str(link.width))

    def write_errors(self, folder: str, severity: str, counts: Mapping[str, int]) -> None:
        total, names = AER_FILES[severity]
        lines = [f"{name} {counts.get(name, 0)}" for name in names]
        self.write(f"{folder}/aer_dev_{severity}", "\n".join([*lines, f"{total} {sum(counts.values())}"]))

    def write_acs(self, folder: str, is_redirecting: bool) -> None:
        """A port's configuration space, with two extended capabilities: AER, and then ACS."""
        config = bytearray(4096)
        struct.pack_into("<I", config, 0x100, 0x148 << 20 | 0x1_0001)
        struct.pack_into("<IHH", config, 0x148, 0x1_000D, 0x5F, 0x1D if is_redirecting else 0)
        self._replace(self.root / folder / "config", bytes(config))

    def _replace(self, path: Path, content: bytes) -> None:
        draft = self.root / f"draft-{threading.get_native_id()}"
        draft.write_bytes(content)
        draft.replace(path)

    def _add_function(
        self, folder: str, vendor: int, device_id: int | None, kind: int, link: PcieLink | None, numa_node: int | None
    ) -> None:
        self.write(f"{folder}/vendor", f"{vendor:#06x}")
        if device_id is not None:
            self.write(f"{folder}/device", f"{device_id:#06x}")
        self.write(f"{folder}/class", f"{kind:#08x}")
        self.write(f"{folder}/numa_node", str(-1 if numa_node is None else numa_node))
        if link:
            self.write(f"{folder}/power/runtime_status", "active")
            self.write_link_state(folder, link)
            self.write_link_state(folder, link, "max")
            for severity in AER_FILES:
                self.write_errors(folder, severity, {})
        on_bus = f"{DEVICES}/{os.path.basename(folder)}"
        if not (self.root / on_bus).exists():
            self.link(on_bus, folder)

    def log(self, number: int, text: str) -> None:
        # The kernel writes backslashes and unprintable bytes as \xNN.
        escaped = re.sub(rb"[^ -~]|\\", lambda byte: b"\\x%02x" % ord(byte[0]), os.fsencode(text))
        with open(self.root / KERNEL_LOG, "a") as log:
            log.write(f"4,{number},{time.monotonic_ns() // 1000},-;{escaped.decode()}\n")

    def is_held(self, node: str) -> bool:
        if not (self.root / node).exists():
            return False
        with open(self.root / node) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            return False

    def show_own_process(self) -> None:
        for entry in (self.root / "proc").iterdir():
            if not entry.exists():  # Its process has ended.
                entry.unlink()
        entry = self.root / f"proc/{os.getpid()}"
        if not entry.exists():
            entry.symlink_to(f"/proc/{os.getpid()}")
