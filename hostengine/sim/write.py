"""What the simulated kernel does with the writes of `hostengine.hotplug.write`."""

import sys
from math import inf
from pathlib import Path

from hostengine.hotplug.write import GROUP_IS_OPEN
from hostengine.sim import SimulationError
from hostengine.sim.machine import Machine
from hostengine.sim.vfio import SimulatedVfio


def write(root: str, verb: str, address: str) -> None:
    machine = Machine(Path(root))
    vfio = SimulatedVfio(Path(root))
    moves = {"to-vfio": vfio.to_vfio, "from-vfio": vfio.from_vfio, "probe": vfio.probe}
    try:
        if verb in moves:
            moves[verb](address)
            return
        if verb == "check-group":
            if vfio.is_open(address):
                print("simulated: a virtual machine has the IOMMU group open", file=sys.stderr)
                sys.exit(GROUP_IS_OPEN)
            return
        card = next(card for card in machine.world.cards if card.address == address)
        if verb == "unbind":
            machine.unbind(card.slot, inf)
        elif verb == "bind":
            machine.bind(card.slot)
        elif card.faults.get("reset_fails"):
            raise SimulationError("the card does not take a reset")
    except SimulationError as error:
        sys.exit(f"simulated: {error}")


if __name__ == "__main__":
    write(*sys.argv[1:])
