"""The fatal PCIe errors that only the kernel's log has.

After one at the lower end of a link, Linux does not read that device's registers, and so its counters stay at 0.
"""

import re

from hostengine.core.entity import Entity
from hostengine.core.kernel_lines import LoggedFault, Weight, kernel_matcher
from hostengine.core.remedy import Remedy

NAME = "pcie_fatal_logged"
SYSTEM = "pcie"
NVIDIA_DRIVERS = ("nvidia ", "nvidia-nvswitch ")
# These recover by themselves, or may have a device that no job needs.
OTHER_DRIVERS = ("mlx5_core ", "pcieport ", "vfio-pci ")

_LINE = re.compile(
    r"\S+ (?P<address>[0-9a-f:.]+): (?:AER: )?PCIe Bus Error: severity=Uncorrect(?:ed|able) \(Fatal\), "
    r"type=Inaccessible"
)


@kernel_matcher(*NVIDIA_DRIVERS, *OTHER_DRIVERS, systems=(SYSTEM,), names=(NAME,))
def read_fatal_error(line: str, time: float) -> LoggedFault | None:
    match = _LINE.match(line)
    if not match:
        return None
    is_failure = line.startswith(NVIDIA_DRIVERS)
    reseat = "If this returns, reseat the card and check its riser"
    return LoggedFault(
        entity=Entity("pci", match["address"]),
        name=NAME,
        system=SYSTEM,
        weight=Weight.FAILURE if is_failure else Weight.WARNING,
        remedy=Remedy.REBOOT if is_failure else Remedy.NONE,
        message="a fatal PCIe error",
        advice=f"Drain the node and reboot it. {reseat}" if is_failure else reseat,
        line=line,
        time=time,
    )
