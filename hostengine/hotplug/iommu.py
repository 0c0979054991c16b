"""What must go to a virtual machine with a card. The kernel gives a whole IOMMU group to one owner."""

import os
from pathlib import Path

from hostengine.core.errors import Code, Refusal
from hostengine.hotplug import pci_bus
from hostengine.hotplug.write import VFIO, driver_of, group_of

BRIDGES = (0x0600, 0x0604)  # vfio-pci takes none, and the kernel lets them stay in a guest's group.
SET_ASIDE = (VFIO, "pci-stub")  # The host has given these up already.
GRACE_GPUS = (0x2342, 0x2345, 0x2348, 0x2941, 0x31C2)  # GH200, GB200 and GB300.
KINDS = {0x01: "a disk controller", 0x02: "a network controller", 0x03: "a GPU", 0x04: "a sound or video device"}


def is_vfio_loaded(root: Path) -> bool:
    return (root / "sys/bus/pci/drivers" / VFIO).exists()


def functions_to_hand_over(root: Path, address: str) -> list[str]:
    """The card's other functions that the host has, such as audio and USB. Raises a Refusal if the card cannot go."""
    card = _card(root, address)
    if not group_of(card.path):
        advice = "turn it on in the firmware, and on Intel boot with intel_iommu=on"
        raise Refusal(Code.NOT_SUPPORTED, f"the card at {address} is behind no IOMMU: {advice}")
    if card.device_id in GRACE_GPUS:
        raise Refusal(Code.NOT_SUPPORTED, f"a Grace GPU needs nvgrace_gpu_vfio_pci, and only {VFIO} is supported")
    if os.path.lexists(f"{card.path}/virtfn0"):
        raise Refusal(Code.CONFLICT, f"the card at {address} has virtual functions, which guests may be using")
    functions = _other_functions(root, card)
    own = [card, *functions]
    members = {name for each in own if group_of(each.path) for name in os.listdir(f"{each.path}/iommu_group/devices")}
    others = sorted(members - {each.address for each in own})
    named = [text for name in others if (text := _describe_if_in_the_way(root, name))]
    if named:
        advice = f"move the card to another slot, or bind these to {VFIO} yourself"
        shared = f"the card at {address} shares IOMMU group {group_of(card.path)} with {', '.join(named)}"
        raise Refusal(Code.CONFLICT, f"{shared}: {advice}")
    return [each.address for each in functions if driver_of(each.path) not in SET_ASIDE]


def functions_on_vfio(root: Path, address: str) -> list[str]:
    return [each.address for each in _other_functions(root, _card(root, address)) if driver_of(each.path) == VFIO]


def _card(root: Path, address: str) -> pci_bus.Device:
    card = pci_bus.device(root, address)
    if not card:
        raise Refusal(Code.DETACHED, f"the card at {address} has left the bus")
    return card


def _other_functions(root: Path, card: pci_bus.Device) -> list[pci_bus.Device]:
    """In a virtual machine, unrelated devices may share a slot."""
    slot = card.address.rpartition(".")[0]
    in_slot = [each for each in pci_bus.devices(root) if each.address.rpartition(".")[0] == slot]
    return [each for each in in_slot if each.vendor == pci_bus.NVIDIA and each.pci_class not in pci_bus.GPU_CLASSES]


def _describe_if_in_the_way(root: Path, name: str) -> str | None:
    device = pci_bus.device(root, name)
    if not device:
        return f"{name} (not a PCI device)"
    driver = driver_of(device.path)
    if device.pci_class in BRIDGES or driver in SET_ASIDE:
        return None
    kind = KINDS.get(device.pci_class >> 8, f"a device of class {device.pci_class:04x}")
    return f"{name} ({kind}, {driver or 'no driver'})"
