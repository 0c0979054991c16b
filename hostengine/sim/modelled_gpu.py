"""What a modelled card measures. Its load is a slow wave, so every process computes the same at the same time."""

import math
import time

from hostengine.sim.gpu import SimulatedGpu
from hostengine.sim.presets import MODELS, Links
from hostengine.sim.world import SimulatedCard, World

MEAN_LOAD = 0.52
SWING = 0.45
# For a card with "brief_slowdowns".
SLOWDOWN_EVERY_S = 30
SLOWDOWN_S = 0.5
# Clock events.
IDLE = 0x1
POWER_CAP = 0x4
SOFTWARE_THERMAL = 0x20


class ModelledGpu(SimulatedGpu):
    def __init__(self, world: World, card: SimulatedCard, index: int) -> None:
        super().__init__(world, card, index)
        self.model = MODELS[card.model]
        self.uptime_s = max(0, time.monotonic() - world.loaded_at)
        self._speed = 2 * math.pi / (45 + 7 * card.slot)
        self._share = 0 if self.fault("idle") else min(1, (self.fault("slow_gpu") or 100) / 100)
        self.load = MEAN_LOAD + SWING * math.sin(self._speed * self.uptime_s + card.slot)
        if self.fault("hot_clock") or (card.heavy_pid and card.heavy_pid in self.pids):
            self.load = 1
        self.load *= self._share
        self.busy_s = self._busy_until(self.uptime_s)
        if self.fault("stalled"):
            self.load = 0
            self.busy_s = self._busy_until(max(0, card.stalled_at - world.loaded_at))

    def has(self, feature: str) -> bool:
        return feature in self.model.features

    def between(self, idle: float, busy: float) -> int:
        """The value at the present load, given those at no load and at full load."""
        return round(idle + (busy - idle) * self.load)

    @property
    def links(self) -> Links:
        return self.model.links

    @property
    def power_mw(self) -> int:
        return self.between(self._idle_mw, self._limit_mw)

    @property
    def energy_mj(self) -> int:
        since_s, before_mj = self.card.energy
        busy_s = (self.busy_s - self._busy_until(since_s)) * self._share
        return round(before_mj + self._idle_mw * (self.uptime_s - since_s) + (self._limit_mw - self._idle_mw) * busy_s)

    @property
    def temperature_c(self) -> int:
        return self.between(32, 78)

    @property
    def memory_mib(self) -> int:
        return self.part.memory_mib if self.part else self.model.memory_mib

    @property
    def held_mib(self) -> int:
        """The memory that processes hold. With MIG on, they are all on the first GPU instance."""
        if not self.pids or (self.part and self.part.gpu_instance != 1):
            return 0
        return self.between(0.1 * self.memory_mib, 0.9 * self.memory_mib)

    @property
    def clock_events(self) -> int:
        if self.has("brief_slowdowns") and self.uptime_s % SLOWDOWN_EVERY_S > SLOWDOWN_EVERY_S - SLOWDOWN_S:
            return SOFTWARE_THERMAL
        if 0 < self.fault("hot_clock") < 100:
            return SOFTWARE_THERMAL
        if self.load < 0.1 and not self.fault("stalled"):
            return IDLE
        return POWER_CAP if self.load > 0.93 else 0

    @property
    def slowed_s(self) -> float:
        return self.uptime_s // SLOWDOWN_EVERY_S * SLOWDOWN_S if self.has("brief_slowdowns") else 0

    @property
    def _limit_mw(self) -> int:
        return self.card.settings.get("power_limit_mw", self.model.limit_w * 1000)

    @property
    def _idle_mw(self) -> int:
        return min(1000 * self.model.idle_w, self._limit_mw)

    def _busy_until(self, uptime_s: float) -> float:
        """The integral of the load, which is what running totals follow."""
        phase = self.card.slot
        return MEAN_LOAD * uptime_s + SWING * (math.cos(phase) - math.cos(self._speed * uptime_s + phase)) / self._speed
