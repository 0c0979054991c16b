"""The simulated machine's InfiniBand adapters, and their faults."""

import argparse
import os
import uuid
from typing import NamedTuple

from hostengine.sim import SimulationError
from hostengine.sim.pcie import Place, adapter_place
from hostengine.sim.tree import PcieLink, Tree
from hostengine.sim.world import MAX_SLOTS

CLASS = "sys/class/infiniband"
MELLANOX = 0x15B3
INFINIBAND_CLASS = 0x020700
KERNEL = "6.8.0"
ERROR_COUNTERS = (
    "symbol_error",
    "link_downed",
    "link_error_recovery",
    "port_rcv_errors",
    "local_link_integrity_errors",
    "excessive_buffer_overrun_errors",
    "port_xmit_discards",
)
TRAFFIC_COUNTERS = ("port_rcv_data", "port_xmit_data", "port_rcv_packets", "port_xmit_packets", "port_xmit_wait")
RATES = {10: "4X SDR", 25: "1X EDR", 50: "1X HDR", 100: "4X EDR", 200: "4X HDR", 400: "4X NDR"}  # By Gb/s.


class AdapterModel(NamedTuple):
    device_id: int
    board: str
    firmware: str
    gbps: int
    link: PcieLink


CONNECTX_6 = AdapterModel(0x101B, "MT_0000000223", "20.39.1002", 200, PcieLink(4, 16))
CONNECTX_7 = AdapterModel(0x1021, "MT_0000000838", "28.39.1002", 400, PcieLink(5, 16))
BRIDGE = AdapterModel(0x1021, "MT_0000001121", "28.42.1280", 100, PcieLink(3, 2))  # To a B200 board's NVSwitches.

# Each of these presets has an adapter for each GPU.
ADAPTERS = {"a100": [CONNECTX_6] * 8, "h100": [CONNECTX_7] * 8, "b200": [CONNECTX_7] * 8, "gb200": [CONNECTX_7] * 4}

ACTIONS = {
    "down": "pull the cable",
    "no-manager": "keep the link, and leave the port waiting for a subnet manager",
    "drop": "drop the link and bring it back between two readings",
    "hang": "make reads of the port's state block",
    "up": "undo down, no-manager and hang",
    "rate": f"train the link to VALUE Gb/s: {', '.join(map(str, RATES))}",
    "remove": "take the adapter off the bus",
    "add": "plug in a ConnectX-7, beside the GPU in the slot of the same number",
    **dict.fromkeys((*ERROR_COUNTERS, *TRAFFIC_COUNTERS), "add VALUE to this counter"),
}


def add_adapters(tree: Tree, preset: str) -> None:
    models = ADAPTERS.get(preset, [])
    for number, model in enumerate(models):
        place = _grace_place(number) if preset == "gb200" else adapter_place(number)
        SimulatedPort(tree, number).add(model, place)
    if models:
        tree.write("proc/sys/kernel/osrelease", KERNEL)
    if preset == "b200":
        for function in range(4):
            place = Place(f"0000:05:00.{function}", ("0000:00:02.0",), 0)
            device = SimulatedPort(tree, len(models) + function).add(BRIDGE, place)
            tree.write(f"{device}/vpd", "SMDL=SW_MNG" if function < 2 else "")


def _grace_place(number: int) -> Place:
    """A Grace CPU gives each device a root port in a domain of its own."""
    domain = f"{0x10 * (number // 2) + 2 * (number % 2):04x}"
    return Place(f"{domain}:03:00.0", (f"{domain}:00:00.0",), number // 2)


class SimulatedPort:
    """The only port of the adapter mlx5_N."""

    def __init__(self, tree: Tree, number: int) -> None:
        self._tree = tree
        self._name = f"mlx5_{number}"
        self._adapter = f"{CLASS}/{self._name}"
        self._port = f"{self._adapter}/ports/1"

    def add(self, model: AdapterModel, place: Place) -> str:
        """Returns the folder of its PCI function."""
        tree = self._tree
        if (tree.root / self._adapter).exists():
            raise SimulationError(f"there is already an adapter {self._name}")
        device = tree.add_device(
            place.address, model.device_id, INFINIBAND_CLASS, MELLANOX, place.bridges, model.link, place.numa_node
        )
        tree.link_driver(place.address, "mlx5_core")
        guid = uuid.uuid4().hex
        files = {
            "fw_ver": model.firmware,
            "board_id": model.board,
            "hca_type": f"MT{model.device_id}",
            "node_guid": ":".join(guid[start : start + 4] for start in range(0, 16, 4)),
            "ports/1/link_layer": "InfiniBand",
            "ports/1/state": "4: ACTIVE",
            "ports/1/phys_state": "5: LinkUp",
            "ports/1/rate": _rate_text(model.gbps),
            "ports/1/hw_counters/rnr_nak_retry_err": "0",
            **{f"ports/1/counters/{counter}": "0" for counter in (*ERROR_COUNTERS, *TRAFFIC_COUNTERS)},
        }
        folder = f"{device}/infiniband/{self._name}"
        for name, text in files.items():
            tree.write(f"{folder}/{name}", text)
        tree.link(f"{folder}/device", device)
        tree.link(self._adapter, folder)
        return device

    def remove(self) -> None:
        link = self._tree.root / self._adapter
        address = (link / "device").resolve(strict=True).name
        self._release()
        # In sysfs an adapter that returns has a new inode. A disk would reuse the old one, unless that is kept.
        kept = self._tree.root / f"removed-devices/{uuid.uuid4()}"
        kept.parent.mkdir(exist_ok=True)
        link.rename(kept)
        self._tree.remove_device(address)

    def up(self) -> None:
        self._set_state("4: ACTIVE", "5: LinkUp")

    def down(self) -> None:
        self._set_state("1: DOWN", "2: Polling")
        self.count("link_downed", 1)

    def lose_manager(self) -> None:
        self._set_state("2: INIT", "5: LinkUp")

    def train(self, gbps: int) -> None:
        if gbps not in RATES:
            raise SimulationError(f"{gbps} Gb/s is not a rate: give one of {', '.join(map(str, RATES))}")
        self._tree.write(f"{self._port}/rate", _rate_text(gbps))

    def count(self, counter: str, amount: int) -> None:
        name = f"{self._port}/counters/{counter}"
        self._tree.write(name, str(int((self._tree.root / name).read_text()) + amount))

    def hang(self) -> None:
        """To open a FIFO that has no writer blocks."""
        state = self._tree.root / self._port / "state"
        if not state.is_fifo():
            draft = state.with_name("draft")
            os.mkfifo(draft)
            draft.replace(state)

    def require(self) -> None:
        if not (self._tree.root / self._adapter).exists():
            names = ", ".join(sorted(path.name for path in self._tree.root.glob(f"{CLASS}/*"))) or "none"
            raise SimulationError(f"there is no adapter {self._name}: this machine has {names}")

    def _set_state(self, state: str, physical: str) -> None:
        self._tree.write(f"{self._port}/phys_state", physical)
        self._release(state)

    def _release(self, state: str = "1: DOWN") -> None:
        """Write the state, and give it also to a reader that `hang` has blocked."""
        path = self._tree.root / self._port / "state"
        fifo = os.open(path, os.O_RDWR) if path.is_fifo() else None
        self._tree.write(f"{self._port}/state", state)
        if fifo is not None:
            os.write(fifo, state.encode())
            os.close(fifo)


def _rate_text(gbps: int) -> str:
    return f"{gbps} Gb/sec ({RATES[gbps]})"


def configure(command: argparse.ArgumentParser) -> None:
    command.add_argument("action", metavar="ACTION", choices=ACTIONS)
    command.add_argument("value", metavar="VALUE", type=int, nargs="?")
    command.epilog = "\n".join(f"{name:<33}{meaning}" for name, meaning in ACTIONS.items())
    command.formatter_class = argparse.RawDescriptionHelpFormatter


def run(tree: Tree, number: int, action: str, value: int | None) -> None:
    port = SimulatedPort(tree, number)
    plain = {
        "down": port.down,
        "no-manager": port.lose_manager,
        "drop": lambda: port.count("link_downed", 1),
        "hang": port.hang,
        "up": port.up,
        "remove": port.remove,
    }
    takes_value = action not in ("add", *plain)
    if takes_value != (value is not None) or (value or 0) < 0:
        raise SimulationError(f"{action} takes {'a VALUE of 0 or more' if takes_value else 'no VALUE'}")
    if action == "add":
        if number >= MAX_SLOTS:
            raise SimulationError(f"there are slots 0 to {MAX_SLOTS - 1}")
        port.add(CONNECTX_7, adapter_place(number))
        return
    port.require()
    if value is None:
        plain[action]()
    elif action == "rate":
        port.train(value)
    else:
        port.count(action, value)
