"""The simulated NVSwitches, Fabric Manager and IMEX."""

from pathlib import Path

from dcgmi_py import fabric
from dcgmi_py.fabric import IMEX_CONTROL, IMEX_DOMAIN_STATES, IMEX_STATES
from hostengine.hotplug.daemons import MANAGER
from hostengine.sim import SimulationError
from hostengine.sim.daemons import SimulatedDaemons
from hostengine.sim.presets import SWITCHES
from hostengine.sim.tree import DEVICES, SWITCH_CLASS, PcieLink, Tree

FIRST_BUS = 5
SWITCH_LINK = PcieLink(3, 2)
SWITCH_ACTIONS = ("remove", "add", "unbind")
MANAGER_ACTIONS = ("stop", "start", "shared", "bare-metal")
IMEX_ACTIONS = ("stop", *(state.lower() for state in (*IMEX_STATES, *IMEX_DOMAIN_STATES[1:])))
SXID_WORDS = ("Fatal", "Non-fatal", "Correctable")


class SimulatedFabric:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._tree = Tree(root)
        self._daemons = SimulatedDaemons(root)

    def build(self, preset: str, driver_version: str) -> None:
        for number, device_id in enumerate(SWITCHES.get(preset, [])):
            self._add_switch(_address(number), device_id)
        if preset in (*SWITCHES, "b200"):
            self.install_manager(driver_version)
            self._daemons.start(MANAGER.name)
        if preset == "gb200":
            self._tree.write(fabric.IMEX_NODES, "192.0.2.1\n192.0.2.2")
            self._tree.write(fabric.IMEX_AT_BOOT, "")
            self.change_imex("ready")

    def change_switch(self, number: int, action: str) -> None:
        address = _address(number)
        if action == "add":
            others = sorted(self._root.glob(f"sys/bus/pci/drivers/{fabric.SWITCH_DRIVER}/*/device"))
            if (self._root / DEVICES / address).exists() or not others:
                raise SimulationError(f"switch {number} is there already, or this machine has no switch with a driver")
            self._add_switch(address, int(others[0].read_text(), 16))
            return
        self._require_switch(number)
        (self._root / f"sys/bus/pci/drivers/{fabric.SWITCH_DRIVER}/{address}").unlink(missing_ok=True)
        (self._root / DEVICES / address / "driver").unlink(missing_ok=True)
        if action == "remove":
            self._tree.remove_device(address)

    def sxid_lines(self, number: int, code: int, word: str | None) -> list[str]:
        """The error, and the line that follows it."""
        self._require_switch(number)
        start = f"nvidia-nvswitch{number}: SXid (PCI:{_address(number)}): {code:05d},"
        text = f"{word}, Link 30 simulated" if word else "simulated"
        return [f"{start} {text}", f"{start} Severity 1 Engine instance 30 Sub-engine instance 00"]

    def install_manager(self, version: str) -> None:
        self._tree.install(f"usr/bin/{fabric.FABRIC_MANAGER}", f"echo 'Fabric Manager version is : {version}'")

    def upgrade_manager(self, version: str) -> None:
        """With the driver, as a package manager does."""
        if self.has_manager():
            self.install_manager(version)

    def change_manager(self, action: str) -> None:
        if not self.has_manager():
            raise SimulationError("this machine has no Fabric Manager: the presets a100, h100 and b200 do")
        if action == "stop":
            self._daemons.stop(MANAGER.name)
        elif action == "start":
            self._daemons.start(MANAGER.name)
        elif action in MANAGER_ACTIONS:
            self._tree.write(fabric.SETTINGS, f"FABRIC_MODE={int(action == 'shared')}")
            self._daemons.start(MANAGER.name)
        else:
            self.install_manager(action)

    def change_imex(self, action: str) -> None:
        if not fabric.has_imex_domain(self._root):
            raise SimulationError("this machine has no IMEX: the preset gb200 does")
        if action == "stop":
            self._daemons.stop("imex")
            return
        word = action.upper()
        state = word if word in IMEX_STATES else "READY"
        domain = word if word in IMEX_DOMAIN_STATES else "UP"
        self._tree.install(
            f"usr/bin/{IMEX_CONTROL}", f"""[ "$1" = -q ] && echo {state} || echo '{{"status":"{domain}"}}' """
        )
        self._daemons.start("imex")

    def manager_version(self) -> str | None:
        return fabric.fabric_manager_version(self._root)

    def has_manager(self) -> bool:
        return (self._root / "usr/bin" / fabric.FABRIC_MANAGER).exists()

    def _require_switch(self, number: int) -> None:
        kind = self._root / DEVICES / _address(number) / "class"
        if not kind.exists() or int(kind.read_text(), 16) != SWITCH_CLASS:
            raise SimulationError(f"there is no switch {number}: the presets a100 and h100 have some, from 0 on")

    def _add_switch(self, address: str, device_id: int) -> None:
        folder = self._tree.add_device(address, device_id, SWITCH_CLASS, link=SWITCH_LINK)
        self._tree.link(f"sys/bus/pci/drivers/{fabric.SWITCH_DRIVER}/{address}", folder)
        self._tree.link_driver(address, fabric.SWITCH_DRIVER)


def _address(number: int) -> str:
    return f"0000:{FIRST_BUS + number:02x}:00.0"
