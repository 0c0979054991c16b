"""A card at the moment of one NVML call: the base of `ModelledGpu` and `ReplayedGpu`."""

import os

from hostengine.sim import mig
from hostengine.sim.mig import MigDevice
from hostengine.sim.presets import Links
from hostengine.sim.world import SimulatedCard, World

MAX_PID = 2**22  # The kernel's. A process with a higher one is only in the simulated /proc.


class SimulatedGpu:
    def __init__(self, world: World, card: SimulatedCard, index: int) -> None:
        self.world = world
        self.card = card
        self.index = index
        self.part: MigDevice | None = None  # Set if the call is on one MIG device.

    def fault(self, name: str) -> int:
        return self.card.faults.get(name, 0)

    def has(self, feature: str) -> bool:
        return False

    @property
    def pids(self) -> list[int]:
        return [pid for pid in self.card.pids if pid > MAX_PID or os.path.exists(f"/proc/{pid}")]

    @property
    def mig_devices(self) -> list[MigDevice]:
        return mig.devices(self.card)

    @property
    def links(self) -> Links:
        return Links()
