"""What the kernel shows of the module and the cards."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from hostengine.core.entity import GPU, Entity

_BUS_ID = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}):([0-9a-f]{2})\.([0-7])", re.IGNORECASE)
NOT_ON_PCI = "the GPU is not on the PCI bus, as on a Jetson, and only GPUs on that bus are monitored"
_PLATFORMS = {
    "wsl": "this is WSL 2, whose GPUs belong to Windows and are not monitored",
    "tegra": NOT_ON_PCI,
}


def parse_bus_id(text: str) -> str | None:
    """A PCI address in any common spelling, as NVML spells it."""
    match = _BUS_ID.fullmatch(text)
    return match and f"{int(match[1] or '0', 16):08X}:{match[2]}:{match[3]}.{match[4]}".upper()


def sysfs_address(bus_id: str) -> str:
    domain, _, rest = bus_id.lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}"


class Binding(NamedTuple):
    """A card, from its bind to the nvidia driver until its unbind. sysfs gives each new link a new inode."""

    bus_id: str
    inode: int

    @property
    def entity(self) -> Entity:
        return _gpu_in(self.bus_id)


@lru_cache(maxsize=256)
def _gpu_in(bus_id: str) -> Entity:
    return Entity(GPU, bus_id)


class Host(NamedTuple):
    module_state: str | None = None  # coming, live or going; None while it is not loaded.
    module_version: str | None = None
    cards: Mapping[str, str | None] = {}  # Every NVIDIA GPU on the bus, with its kernel driver.
    bound: frozenset[Binding] = frozenset()  # Linked to nvidia, and probed.
    leaving: frozenset[str] = frozenset()  # Unlinked, while the kernel waits for its holders.
    switches: Mapping[str, str | None] = {}  # Every NVSwitch on the bus, by its address in sysfs, with its driver.
    platform: str | None = None  # wsl or tegra, where GPUs are reached without the module or without PCI.
    error: str | None = None  # The host cannot be read, and the rest is the last view of it.

    @property
    def has_nvswitch(self) -> bool:
        """One that is not given to a virtual machine. If it has no driver, the GPUs still need it."""
        return any(driver != "vfio-pci" for driver in self.switches.values())

    @property
    def obstacle(self) -> str | None:
        """Why NVML must not be initialised now: its init would load a missing module."""
        if self.module_state == "live":
            return None
        if self.platform and not self.module_state and not self.cards:
            return _PLATFORMS[self.platform]
        words = {"coming": "still loading", "going": "being unloaded"}
        return f"the nvidia kernel module is {words.get(self.module_state or '', 'not loaded')}"

    @property
    def init_would_block_unbind(self) -> bool:
        """Up to 570, a new NVML client also opens a GPU that is leaving."""
        major = (self.module_version or "").partition(".")[0]
        return bool(self.leaving) and not (major.isdecimal() and int(major) >= 575)
