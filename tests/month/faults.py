"""What must drain a node, how soon, and the least that cures it.

This is ground truth. It follows NVIDIA's XID catalogue, Fabric Manager's guide and what other node agents fail, and it
must never be changed to fit the engine. A cause is repeated after each remedy that is too weak for it.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from tests.month.host import MANAGER

RESET_GPU = 1  # NVML's recovery actions.
REBOOT_NODE = 2
POWER_BRAKE = 0x80
UVM_FATAL = "NVRM: nvGpuOpsReportFatalError: uvm encountered global fatal error 0x60, requiring os reboot to recover."


class Cure(IntEnum):
    """Each does all that those before it do."""

    RESTART = 1  # Of Fabric Manager.
    RESET = 2
    RESET_OF_ALL = 3
    REBOOT = 4
    TECHNICIAN = 5


class Fault(NamedTuple):
    name: str
    cure: Cure
    cause: Callable
    mend: Callable
    bound_s: int
    needs_switches: bool  # On the PCI bus, where a B200 board has none.
    is_mended_live: bool  # The technician need not switch the node off.


FAULTS = {}


def fault(cure, mend=lambda host, slot: None, bound_s=30, needs_switches=False, is_mended_live=False):
    """`mend` undoes what the simulated reset or boot does not."""

    def declare(cause):
        FAULTS[cause.__name__] = Fault(cause.__name__, cure, cause, mend, bound_s, needs_switches, is_mended_live)

    return declare


def new_card(host, slot):
    host.swap_card(slot)


@fault(Cure.RESET)
def uncorrectable_ecc(host, slot):
    host.set(slot, dbe=1, remap_pending=1)
    host.xid(slot, 48, RESET_GPU)
    host.xid(slot, 63)
    host.xid(slot, 45)


@fault(Cure.RESET)
def uncontained_ecc(host, slot):
    host.set(slot, dbe=2)
    host.xid(slot, 95, RESET_GPU)


@fault(Cure.RESET)
def other_xid_that_needs_reset(host, slot):
    """With no recovery action, as up to driver 550."""
    host.xid(slot, (46, 62, 109, 110, 120, 140, 156, 158)[slot], only="kernel-log")
    host.xid(slot, 45)


@fault(Cure.RESET)
def hung_gpu(host, slot):
    host.xid(slot, 119, RESET_GPU, only="kernel-log")
    host.machine.set_fault(slot, "hang")


@fault(Cure.RESET)
def silently_hung_gpu(host, slot):
    host.machine.set_fault(slot, "hang")


@fault(Cure.RESET)
def unknown_errors(host, slot):
    host.set(slot, unknown_errors=1)


@fault(Cure.RESET)
def nvlink_fault(host, slot):
    host.set(slot, links_down=2)
    host.xid(slot, 74, RESET_GPU)


@fault(Cure.RESET_OF_ALL, needs_switches=True)
def fatal_switch_error(host, slot):
    for line in host.fabric.sxid_lines(slot % 4, (12020, 22003, 23001, 10003)[slot % 4], "Fatal"):
        host.machine.log(line)


@fault(Cure.RESTART, bound_s=120)
def fabric_manager_down(host, slot):
    host.daemons.stop(MANAGER)


@fault(Cure.REBOOT, mend=lambda host, slot: host.set(slot, reset_fails=0))
def off_the_bus(host, slot):
    host.xid(slot, 79, REBOOT_NODE, only="kernel-log")
    host.machine.set_fault(slot, "lost")
    host.set(slot, reset_fails=1)


@fault(Cure.REBOOT, mend=lambda host, slot: host.set(slot, reset_fails=0))
def off_the_bus_without_xid(host, slot):
    host.machine.log(f"NVRM: GPU {host.card(slot).address}: GPU has fallen off the bus.")
    host.machine.set_fault(slot, "lost")
    host.set(slot, reset_fails=1)


@fault(Cure.REBOOT)
def fatal_driver_error(host, slot):
    host.machine.log(UVM_FATAL)


@fault(Cure.REBOOT, bound_s=120)
def library_replaced(host, slot):
    """A package manager has upgraded the files under the loaded module, so CUDA cannot start."""
    version = f"{host.machine.world.module}1"
    host.machine.install(version)
    host.fabric.upgrade_manager(version)


@fault(Cure.TECHNICIAN, mend=new_card)
def failed_remapping(host, slot):
    host.set(slot, remap_failed=1)
    host.xid(slot, 64, RESET_GPU)


@fault(Cure.TECHNICIAN, mend=new_card)
def recurring_ecc(host, slot):
    host.add(slot, "dbe", 1)
    host.xid(slot, 48, RESET_GPU)


@fault(Cure.TECHNICIAN, mend=new_card)
def dead_nvlinks(host, slot):
    host.set(slot, links_down=4)


@fault(Cure.TECHNICIAN, mend=new_card, bound_s=120)
def narrow_link(host, slot):
    """On a busy GPU."""
    host.set(slot, pcie_width=4)


@fault(Cure.TECHNICIAN, mend=new_card, bound_s=300)
def lasting_power_brake(host, slot):
    host.set(slot, clock_events=POWER_BRAKE)


@fault(Cure.TECHNICIAN, mend=lambda host, slot: host.fabric.change_switch(slot % 4, "add"), needs_switches=True)
def dead_switch(host, slot):
    if (host.root / f"sys/bus/pci/devices/0000:{5 + slot % 4:02x}:00.0").exists():
        host.fabric.change_switch(slot % 4, "remove")


@fault(Cure.TECHNICIAN, mend=lambda host, slot: host.ports[slot].up(), bound_s=300, is_mended_live=True)
def dead_port(host, slot):
    host.ports[slot].down()
