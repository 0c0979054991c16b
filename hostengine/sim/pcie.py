"""The simulated machine's PCIe fabric. As its NVML says, two cards share each PCIe switch, and four each CPU."""

import os
from typing import NamedTuple

from dcgmi_py.kernel_files import read_text
from hostengine.hotplug import pci_bus, pci_links
from hostengine.sim import SimulationError
from hostengine.sim.presets import MODELS
from hostengine.sim.tree import AER_FILES, BRIDGE_CLASS, DEVICES, GIGATRANSFERS, GPU_CLASS, PcieLink, Tree
from hostengine.sim.world import RECORDED, SimulatedCard


class Place(NamedTuple):
    address: str
    bridges: tuple[str, ...]  # From the root port down.
    numa_node: int


def adapter_place(slot: int) -> Place:
    """For a network adapter on the same PCIe switch as the card in this slot."""
    return Place(f"0000:{0x19 + 7 * slot:02x}:00.0", _bridges(slot, port=2 + slot % 2), slot // 4)


def add_card(tree: Tree, card: SimulatedCard, device_id: int | None) -> None:
    if card.model == RECORDED or "vgpu" in MODELS[card.model].features:
        tree.add_device(card.address, device_id, GPU_CLASS)  # Nothing is known of what is above it.
        return
    model = MODELS[card.model]
    if card.fixed_address:
        domain = card.address.partition(":")[0]
        bridges: tuple[str, ...] = (f"{domain}:00:00.0",)
    else:
        bridges = _bridges(card.slot, port=card.slot % 2)
    link = PcieLink(model.pcie_generation, model.pcie_width)
    tree.add_device(card.address, device_id, GPU_CLASS, bridges=bridges, link=link, numa_node=card.slot // 4)
    tree.join_iommu_group(card.address, str(card.slot))


def train_link(tree: Tree, address: str, generation: int, width: int) -> None:
    """Both ends of the link above this device show it."""
    device = _device(tree, address)
    if device.is_gpu:
        raise SimulationError("a GPU's own link is read through NVML: use `fault SLOT pcie_width` or `pcie_generation`")
    if len(device.parents) % 2 == 0 and device.pci_class == BRIDGE_CLASS >> 8:
        raise SimulationError(f"{address} is the upper end of a link: give the device below it")
    if not 1 <= generation <= len(GIGATRANSFERS) or width not in pci_links.WIDTHS:
        raise SimulationError(
            f"there is no link of Gen{generation} x{width}: give Gen1 to Gen6, and x1, x2, x4 ... x32"
        )
    for end in (address, *device.parents[:1]):
        tree.write_link_state(f"{DEVICES}/{end}", PcieLink(generation, width))


def count_errors(tree: Tree, address: str, severity: str, kind: str | None, count: int) -> None:
    """Add to what this device or port has counted."""
    if severity not in AER_FILES:
        raise SimulationError(f"{severity!r} is not one of {', '.join(AER_FILES)}")
    _, kinds = AER_FILES[severity]
    kind = kind or kinds[1]
    if kind not in kinds:
        raise SimulationError(f"{kind!r} is not a kind of {severity} error: give one of {', '.join(kinds)}")
    file = f"{_device(tree, address).path}/aer_dev_{severity}"
    lines = read_text(file).splitlines() if os.path.exists(file) else []
    counts = {name: int(number) for name, number in (line.rsplit(maxsplit=1) for line in lines) if name in kinds}
    counts[kind] = counts.get(kind, 0) + count
    tree.write_errors(f"{DEVICES}/{address}", severity, counts)


def line_for_fatal_error(tree: Tree, address: str) -> str | None:
    """At the lower end of a link, Linux logs a fatal error and counts nothing. None for an upper end."""
    device = _device(tree, address)
    is_bridge = device.pci_class == BRIDGE_CLASS >> 8
    if is_bridge and len(device.parents) % 2 == 0:
        return None
    driver = "pcieport" if is_bridge else pci_bus.driver_of(device) or "pci"
    return f"{driver} {address}: AER: PCIe Bus Error: severity=Uncorrected (Fatal), type=Inaccessible"


def set_acs(tree: Tree, is_redirecting: bool) -> None:
    """At the downstream ports of every PCIe switch."""
    for device in pci_bus.devices(tree.root):
        if device.pci_class == BRIDGE_CLASS >> 8 and device.parents and len(device.parents) % 2 == 0:
            tree.write_acs(f"{DEVICES}/{device.address}", is_redirecting)


def _device(tree: Tree, address: str) -> pci_bus.Device:
    for device in pci_bus.devices(tree.root):
        if device.address == address:
            return device
    raise SimulationError(f"there is no PCI device {address!r}: `dcgmi_py entities` lists the links, as pci:ADDRESS")


def _bridges(slot: int, port: int) -> tuple[str, ...]:
    """The root port, and the switch's upstream and downstream ports."""
    bus = 0x15 + 14 * (slot // 2)
    return (f"0000:{bus:02x}:01.0", f"0000:{bus + 1:02x}:00.0", f"0000:{bus + 2:02x}:{port:02x}.0")
