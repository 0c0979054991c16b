"""The simulated IOMMU, and vfio-pci. A virtual machine holds its group as a job holds a GPU: with a flock."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hostengine.hotplug.write import VFIO, driver_of, group_of
from hostengine.sim import SimulationError
from hostengine.sim.tree import DEVICES, NVIDIA, Tree

DRIVER = f"sys/bus/pci/drivers/{VFIO}"
# Each kind's vendor, class and driver.
KINDS = {
    "audio": (NVIDIA, 0x040300, "snd_hda_intel"),
    "usb": (NVIDIA, 0x0C0330, "xhci_hcd"),
    "bridge": (0x8086, 0x060400, "pcieport"),
    "disk": (0x144D, 0x010802, "nvme"),
    "network": (0x8086, 0x020000, "igb"),
}


class SimulatedVfio:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._tree = Tree(root)

    def load(self) -> None:
        (self._root / DRIVER).mkdir(parents=True, exist_ok=True)

    def add_to_group(self, card: str, kind: str) -> str:
        """Another function of the card, or an unrelated device. Returns its address."""
        vendor, pci_class, driver = KINDS[kind]
        if vendor == NVIDIA:
            free = (f"{card[:-1]}{function}" for function in range(1, 8))
        else:
            free = (f"{card[:-4]}{slot:02x}.0" for slot in range(1, 32))
        address = next((each for each in free if not self._device(each).exists()), None)
        if not address:
            raise SimulationError("there is no room for another device beside that card")
        self._tree.add_device(address, 1, pci_class, vendor)
        self._tree.link_driver(address, driver)
        self._tree.join_iommu_group(address, self._group(card))
        return address

    def to_vfio(self, address: str) -> None:
        self._tree.write(f"{DEVICES}/{address}/driver_override", VFIO)
        driver = driver_of(str(self._device(address)))
        if driver == "nvidia":
            raise SimulationError(f"nvidia has taken {address} again")
        (self._device(address) / "driver").unlink(missing_ok=True)
        if not (self._root / DRIVER).exists():
            raise SimulationError(f"{VFIO} did not take {address}")
        self._tree.link_driver(address, VFIO)

    def from_vfio(self, address: str) -> None:
        self._tree.write(f"{DEVICES}/{address}/driver_override", "(null)")
        if driver_of(str(self._device(address))) == VFIO:
            with self._opened(address, fcntl.LOCK_EX):  # The kernel waits for the virtual machine.
                (self._device(address) / "driver").unlink()

    def probe(self, address: str) -> None:
        if not driver_of(str(self._device(address))):
            own_class = int((self._device(address) / "class").read_text(), 16)
            self._tree.link_driver(address, next(name for _, kind, name in KINDS.values() if kind == own_class))

    def is_open(self, address: str) -> bool:
        return self._tree.is_held(f"dev/vfio/{group_of(str(self._device(address)))}")

    @contextmanager
    def guest(self, address: str) -> Iterator[None]:
        """As in the kernel, no device of the group but a bridge may have a driver of the host's."""
        self._group(address)
        for member in sorted((self._device(address) / "iommu_group/devices").iterdir()):
            allowed = (VFIO,) if member.name == address else (VFIO, "pcieport", None)
            if driver_of(str(member)) not in allowed:
                raise SimulationError(f"the group is not viable: {member.name} is not on {VFIO}")
        with self._opened(address, fcntl.LOCK_SH):
            yield

    @contextmanager
    def _opened(self, address: str, lock: int) -> Iterator[None]:
        node = f"dev/vfio/{group_of(str(self._device(address)))}"
        self._tree.write(node, "", replace=False)
        with open(self._root / node) as file:
            fcntl.flock(file, lock)
            yield

    def _group(self, address: str) -> str:
        group = group_of(str(self._device(address)))
        if not group:
            raise SimulationError(f"{address} is behind no IOMMU")
        return group

    def _device(self, address: str) -> Path:
        return self._root / DEVICES / address
