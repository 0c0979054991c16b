"""What the simulated kernel does with the writes of `hostengine.hotplug.write`."""

import sys
from math import inf
from pathlib import Path

from hostengine.sim.machine import Machine, SimulationError


def write(root: str, verb: str, address: str) -> None:
    machine = Machine(Path(root))
    try:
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
