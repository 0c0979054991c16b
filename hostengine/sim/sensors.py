"""What a simulated card measures. Its load is a slow wave, so every process computes the same at the same time."""

import math
import os
import time

from hostengine.sim.mig import MigDevice
from hostengine.sim.presets import MODELS
from hostengine.sim.world import Card, World

RESERVED_MIB = 480
MEAN_LOAD, SWING = 0.52, 0.45


class Sensors:
    def __init__(self, world: World, card: Card, index: int, part: MigDevice | None = None) -> None:
        self.world, self.index, self.part = world, index, part
        self.card, self.model = card, MODELS[card.model]
        self.uptime_s = max(0, time.monotonic() - world.loaded_at)
        speed, phase = 2 * math.pi / (45 + 7 * card.slot), card.slot
        self.load = MEAN_LOAD + SWING * math.sin(speed * self.uptime_s + phase)
        if card.heavy_pid and card.heavy_pid in self.pids:
            self.load = 1
        self.load *= min(1, (self.fault("slow_gpu") or 100) / 100)
        # The integral of the load, which is what running totals follow.
        self.busy_s = (
            MEAN_LOAD * self.uptime_s + SWING * (math.cos(phase) - math.cos(speed * self.uptime_s + phase)) / speed
        )

    def has(self, feature: str) -> bool:
        return feature in self.model.features

    def fault(self, name: str) -> int:
        return self.card.faults.get(name, 0)

    def between(self, idle: float, busy: float) -> int:
        return round(idle + (busy - idle) * self.load)

    @property
    def power_mw(self) -> int:
        return min(self.limit_mw, self.between(1000 * self.model.idle_w, 1000 * self.model.limit_w))

    @property
    def energy_mj(self) -> int:
        return round(
            1000 * (self.model.idle_w * self.uptime_s + (self.model.limit_w - self.model.idle_w) * self.busy_s)
        )

    @property
    def temperature_c(self) -> int:
        return self.fault("temperature") or self.between(32, 78)

    @property
    def used_mib(self) -> int:
        return self.between(0, 0.9 * self.memory_mib)

    @property
    def clock_events(self) -> int:
        idle, power_cap = 0x1, 0x4
        return self.fault("clock_events") or (idle if self.load < 0.1 else power_cap if self.load > 0.93 else 0)

    @property
    def limit_mw(self) -> int:
        return self.card.settings.get("power_limit_mw", self.model.limit_w * 1000)

    @property
    def memory_mib(self) -> int:
        return self.part.memory_mib if self.part else self.model.memory_mib

    @property
    def pids(self) -> list[int]:
        return [pid for pid in self.card.pids if os.path.exists(f"/proc/{pid}")]

    @property
    def links(self) -> int:
        return 18 if self.has("nvlink") else 4 if self.has("unbridged") else 0

    def is_link_up(self, link: int) -> bool:
        return self.has("nvlink") and self.card.mig is None and link >= self.fault("links_down")
