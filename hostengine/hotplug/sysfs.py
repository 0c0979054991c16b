"""Reads the host's state from sysfs and procfs.

It touches only what the kernel serves without the device's lock or the driver's, since an unbind or a hung GPU can
hold those for good. That rules out a device's `uevent` file, and the driver's `information` files.
"""

import os
import time
from collections.abc import Set
from functools import lru_cache
from math import inf
from pathlib import Path

from dcgmi_py.kernel_files import read_text
from hostengine.core.entity import GPU, NVSWITCH
from hostengine.core.host import Binding, Host, parse_bus_id

NVIDIA = "0x10de"
GPU_CLASSES = ("0x0300", "0x0302")  # VGA and 3D controllers: not the audio function, nor an NVSwitch.
NVSWITCH_CLASS = "0x0680"
OTHER = "other"  # As a kind of device.
SURVEY_S = 1.9

Drivers = dict[str, str | None]  # By the device.


class Sysfs:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._platform = _platform(root)
        self._host = Host()
        self._driver_view: object = None
        self._settled_links: dict[str, int] | None = None  # Set while each link is probed, and the module is live.
        self._survey_at = 0.0
        self._kinds: dict[tuple[str, int], str] = {}  # By a device's name and inode.
        self._others: set[tuple[str, int]] = set()  # The many that are neither a card nor a switch.

    def boot_id(self) -> str:
        return _text(f"{self.root}/proc/sys/kernel/random/boot_id") or ""

    def booted_at(self) -> float:
        """In monotonic seconds."""
        uptime = _text(f"{self.root}/proc/uptime")
        return time.monotonic() - float(uptime.split()[0]) if uptime else -inf

    def poll(self, thorough: bool = False) -> Host:
        """The host as it is now. Raises OSError if it cannot be seen: that must not read as "the GPUs are gone"."""
        may_rest = not thorough and time.monotonic() < self._survey_at
        # Whatever takes a card away removes its link first.
        if may_rest and self._settled_links and self._links() == self._settled_links:
            return self._host
        links, probed = self._bindings()
        state = _text(f"{self.root}/sys/module/nvidia/initstate")
        has_just_loaded = state == "live" and self._host.module_state != "live"
        if has_just_loaded:  # It may have probed its last cards since the lines above.
            links, probed = self._bindings()
        driver_view = (links, probed, state)
        # The whole bus is read less often: it may have hundreds of devices, and no unbind waits for that.
        if not may_rest or driver_view != self._driver_view:
            cards, switches = self._survey(links)
            self._host = Host(
                module_state=state,
                module_version=_text(f"{self.root}/sys/module/nvidia/version"),
                cards=cards,
                bound=frozenset(Binding(_bus_id(name), links[name]) for name in links.keys() & probed),
                leaving=frozenset(map(_bus_id, probed - links.keys())),
                switches=switches,
                platform=self._platform,
            )
            self._driver_view = driver_view
            self._settled_links = links if links and links.keys() == probed and state == "live" else None
            self._survey_at = time.monotonic() + SURVEY_S
        return self._host

    def _bindings(self) -> tuple[dict[str, int], Set[str]]:
        """The driver's links with their inodes, and the cards that it has probed."""
        return self._links(), _devices(f"{self.root}/proc/driver/nvidia/gpus").keys()

    def _links(self) -> dict[str, int]:
        return _devices(f"{self.root}/sys/bus/pci/drivers/nvidia")

    def _survey(self, links: dict[str, int]) -> tuple[Drivers, Drivers]:
        """Of the cards, and of the NVSwitches."""
        folder = f"{self.root}/sys/bus/pci/devices"
        known = self._kinds
        self._kinds = {}
        cards: Drivers = {}
        switches: Drivers = {}
        listed = set(_devices(folder).items())
        self._others &= listed
        for name, inode in sorted(listed - self._others):
            try:
                kind = known.get((name, inode)) or _kind(f"{folder}/{name}")
                if kind == OTHER:
                    self._others.add((name, inode))
                elif kind:
                    self._kinds[name, inode] = kind
                if kind == NVSWITCH:
                    switches[name] = _other_driver(f"{folder}/{name}")
                elif kind == GPU:
                    cards[_bus_id(name)] = "nvidia" if name in links else _other_driver(f"{folder}/{name}")
            except OSError:  # One device, which may not even be a GPU, must not hide an unbind.
                if name in links or _bus_id(name) in self._host.cards:
                    cards[_bus_id(name)] = "nvidia" if name in links else None
                elif name in self._host.switches:
                    switches[name] = self._host.switches[name]
        return cards, switches


def _platform(root: Path) -> str | None:
    if os.path.exists(root / "dev/dxg") or "microsoft" in (_text(f"{root}/proc/sys/kernel/osrelease") or "").lower():
        return "wsl"
    return "tegra" if any(os.path.exists(root / sign) for sign in ("sys/module/nvgpu", "dev/nvmap")) else None


def _devices(folder: str) -> dict[str, int]:
    """The entries that are named for a PCI address, with their inodes."""
    try:
        with os.scandir(folder) as entries:
            return {entry.name: entry.inode() for entry in entries if entry.name.count(":") == 2}
    except FileNotFoundError:
        return {}


@lru_cache
def _bus_id(name: str) -> str:
    return parse_bus_id(name) or name


def _kind(device: str) -> str | None:
    vendor = _text(f"{device}/vendor")
    kind = _text(f"{device}/class")
    if not vendor or not kind:
        return None  # It is being added or removed.
    # Virtual functions come and go by design, and are not cards.
    if vendor == NVIDIA and kind.startswith(GPU_CLASSES) and not os.path.lexists(f"{device}/physfn"):
        return GPU
    return NVSWITCH if vendor == NVIDIA and kind.startswith(NVSWITCH_CLASS) else OTHER


def _other_driver(device: str) -> str | None:
    try:
        name = os.path.basename(os.readlink(f"{device}/driver"))
    except FileNotFoundError:
        return None
    return None if name == "nvidia" else name  # Of the two links, this one goes a moment later.


def _text(path: str) -> str | None:
    try:
        return read_text(path)
    except FileNotFoundError:
        return None
