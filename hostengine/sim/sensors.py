"""What a simulated card measures. Its load is a slow wave, so every process computes the same at the same time."""

import math
import time

from hostengine.sim.presets import MODELS
from hostengine.sim.world import Card

RESERVED_MIB = 480
MEAN_LOAD, SWING = 0.52, 0.45


class Sensors:
    def __init__(self, card: Card, loaded_at: float) -> None:
        self.card, self.model = card, MODELS[card.model]
        self.uptime_s = max(0, time.time() - loaded_at)
        speed, phase = 2 * math.pi / (45 + 7 * card.slot), card.slot
        self.load = MEAN_LOAD + SWING * math.sin(speed * self.uptime_s + phase)
        # The integral of the load, which is what running totals follow.
        self.busy_s = (
            MEAN_LOAD * self.uptime_s + SWING * (math.cos(phase) - math.cos(speed * self.uptime_s + phase)) / speed
        )

    def has(self, feature: str) -> bool:
        return feature in self.model.features

    def between(self, idle: float, busy: float) -> int:
        return round(idle + (busy - idle) * self.load)

    @property
    def power_mw(self) -> int:
        return self.between(1000 * self.model.idle_w, 1000 * self.model.limit_w)

    @property
    def energy_mj(self) -> int:
        return round(
            1000 * (self.model.idle_w * self.uptime_s + (self.model.limit_w - self.model.idle_w) * self.busy_s)
        )

    @property
    def temperature_c(self) -> int:
        return self.between(32, 78)

    @property
    def used_mib(self) -> int:
        return self.between(0, 0.9 * self.model.memory_mib)

    @property
    def clock_events(self) -> int:
        idle, power_cap = 0x1, 0x4
        return idle if self.load < 0.1 else power_cap if self.load > 0.93 else 0
