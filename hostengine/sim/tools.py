"""The simulated host's systemctl and nvidia-smi: `ROOT PROGRAM [ARGUMENT...]`. They refuse what the real ones do."""

import sys
from collections.abc import Sequence
from pathlib import Path

from hostengine.core.host import parse_bus_id
from hostengine.hotplug.daemons import DAEMONS, MANAGER, PERSISTENCED
from hostengine.sim import SimulationError
from hostengine.sim.daemons import SimulatedDaemons
from hostengine.sim.fabric import SimulatedFabric
from hostengine.sim.machine import Machine
from hostengine.sim.presets import MODELS
from hostengine.sim.vfio import SimulatedVfio
from hostengine.sim.world import COMMAND_LOG, SimulatedCard

AWAITS_RESET = "fabric-awaits-reset"  # Fabric Manager has stopped on Hopper or later, and no reset has followed.
UNHEALTHY = 2
INACTIVE = 3
NO_SUCH_UNIT = 5


class Tools:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._machine = Machine(root)
        self._daemons = SimulatedDaemons(root)
        self._fabric = SimulatedFabric(root)
        self._cards = [card for card in self._machine.world.cards if card.minor is not None]

    def systemctl(self, words: Sequence[str]) -> int:
        verb, unit = (word for word in words if word != "--quiet")
        if (verb, unit) == ("start", "modprobe@vfio_pci.service"):
            SimulatedVfio(self._root).load()
            return 0
        name = next((name for name, daemon in DAEMONS.items() if daemon.unit == unit.removesuffix(".service")), None)
        if self._daemons.mode == "operator" or (name == MANAGER.name and not self._fabric.has_manager()):
            name = None
        is_active = name in self._daemons.running
        if verb == "is-active":
            return 0 if is_active else INACTIVE
        if not name:
            print(f"Failed to {verb} {unit}: Unit {unit} not found.")
            return NO_SUCH_UNIT
        if verb not in ("stop", "start"):
            raise SimulationError("this systemctl knows is-active, stop and start")
        if verb == "stop" and is_active:
            self._daemons.stop(name)
            if name == MANAGER.name and any(_is_hopper_or_later(card) for card in self._cards):
                (self._root / AWAITS_RESET).touch()
        elif verb == "start" and not is_active:
            if name == MANAGER.name:
                self._prepare_manager()
            self._daemons.start(name)
        return 0

    def nvidia_smi(self, words: Sequence[str]) -> int:
        match words:
            case ["-r"]:
                self._reset(self._cards)
                (self._root / AWAITS_RESET).unlink(missing_ok=True)
            case ["-r", "-i", names]:
                self._reset(self._find(names))
            case ["-pm", "0" | "1" as mode, "-i", names]:
                for card in self._find(names):
                    if card.fault:
                        raise SimulationError(f"Unable to determine the device handle for GPU {card.address}")
                    self._machine.set_card_persistent(card.slot, mode == "1")
                self._daemons.open_gpus(PERSISTENCED.name)
            case _:
                raise SimulationError("this nvidia-smi knows `-r [-i GPUS]` and `-pm 0|1 -i GPUS`")
        print("All done.")
        return 0

    def _prepare_manager(self) -> None:
        if self._fabric.manager_version() != self._machine.world.module:
            raise SimulationError("Job for nvidia-fabricmanager.service failed: it is not the loaded driver's version")
        if (self._root / AWAITS_RESET).exists():
            for card in self._cards:
                self._machine.set_value(card.slot, "fabric_summary", UNHEALTHY)

    def _reset(self, cards: Sequence[SimulatedCard]) -> None:
        is_all = len(cards) == len(self._cards)
        has_manager = MANAGER.name in self._daemons.running
        for card in cards:
            is_ampere = card.model in MODELS and MODELS[card.model].architecture == "AMPERE"
            if card.faults.get("unlicensed") or card.model == "vgpu" or (is_ampere and card.faults.get("guest")):
                raise SimulationError(f"Resetting GPU {card.address} is not supported in a virtual machine")
            if is_ampere and self._fabric.has_manager() and not has_manager and not is_all:
                raise SimulationError("Without Fabric Manager, all GPUs with NVLinks must be reset in one command")
            daemons = set(self._daemons.holding(card.node)) - {MANAGER.name}  # That one lets go when it is asked to.
            if daemons or self._machine.is_held(card.node):
                raise SimulationError(
                    f"The following GPUs could not be reset: {card.address}: In use by another client"
                )
            if card.faults.get("reset_fails"):
                raise SimulationError("the card does not take a reset")
        for card in cards:
            self._machine.reset(card.slot)
            if is_all and (self._root / AWAITS_RESET).exists():
                self._machine.set_value(card.slot, "fabric_summary", 0)

    def _find(self, names: str) -> list[SimulatedCard]:
        wanted = {parse_bus_id(name) or name for name in names.split(",")}
        found = [card for card in self._cards if wanted & {parse_bus_id(card.address), card.uuid}]
        if len(found) < len(wanted):
            raise SimulationError("No devices were found")
        return found


def _is_hopper_or_later(card: SimulatedCard) -> bool:
    return card.model in MODELS and MODELS[card.model].capability >= (9, 0)


def main(root: str, program: str, *words: str) -> int:
    with open(Path(root, COMMAND_LOG), "a") as log:
        print(program, *words, file=log)
    tools = Tools(Path(root))
    try:
        return tools.systemctl(words) if program == "systemctl" else tools.nvidia_smi(words)
    except SimulationError as error:
        print(f"simulated: {error}")
        return 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
