"""Who has been on each GPU lately, since a fault often ends a process before the engine hears of it."""

from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from hostengine.core.entity import Entity
from hostengine.core.tenant import Tenant

KEEP_S = 120
LIMIT = 256  # Of those that have left one GPU.


class Presence(NamedTuple):
    tenant: Tenant
    instance: int | None  # NVML's id of the GPU instance.


class Stay(NamedTuple):
    presence: Presence
    arrived: float
    left: float


class History:
    def __init__(self) -> None:
        self._arrivals: dict[Entity, dict[Presence, float]] = {}
        self._ended: dict[Entity, list[Stay]] = {}

    def note(self, gpu: Entity, present: Iterable[Presence], time: float) -> None:
        """Given all that are on it now."""
        before = self._arrivals.get(gpu, {})
        after = {each: before.get(each, time) for each in present}
        ended = [stay for stay in self._ended.get(gpu, ()) if stay.left > time - KEEP_S]
        ended += [Stay(each, arrived, time) for each, arrived in before.items() if each not in after]
        self._arrivals[gpu] = after
        self._ended[gpu] = ended[-LIMIT:]

    def between(self, gpu: Entity, start: float, end: float, instance: int | None = None) -> list[Tenant]:
        stays = [Stay(each, arrived, inf) for each, arrived in self._arrivals.get(gpu, {}).items()]
        stays += self._ended.get(gpu, ())
        found = (stay.presence for stay in stays if stay.arrived <= end and stay.left >= start)
        return [each.tenant for each in found if instance is None or each.instance in (None, instance)]
