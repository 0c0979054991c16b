"""The GPUs that are held and not used. Only readings of zero count: any gap starts the time again."""

from collections.abc import Iterable
from typing import NamedTuple

from hostengine.core.cache import MIN_FRESH_S
from hostengine.core.entity import Entity
from hostengine.core.fields import Missing, named
from hostengine.core.node import Node
from hostengine.core.records import PROCESSES
from hostengine.core.tenant import Tenant

LOAD = named("GPU_UTIL")
VIDEO = (named("ENC_UTIL"), named("DEC_UTIL"))  # Transcoding does not show in the load.
LOADS = (LOAD, *VIDEO)


class IdleGpu(NamedTuple):
    gpu: Entity
    tenants: dict[Tenant, float]  # Since when each has held it without any work on it.

    @property
    def since(self) -> float:
        return min(self.tenants.values())


class Idleness:
    def __init__(self, node: Node) -> None:
        self.holders: dict[Entity, dict[Tenant, float]] = {}  # Since when. Only GPUs that have some.
        self._node = node
        self._quiet_since: dict[Entity, float] = {}
        self._evaluated_at = 0.0

    def set_holders(self, gpu: Entity, tenants: Iterable[Tenant], now: float) -> None:
        before = self.holders.pop(gpu, {})
        after = {tenant: before.get(tenant, now) for tenant in tenants}
        if after:
            self.holders[gpu] = after
        if bool(before) != bool(after):
            self._node.refresh()  # The load is sampled only on a GPU that is held.

    def evaluate(self, now: float) -> None:
        before = self._quiet_since if now - self._evaluated_at < MIN_FRESH_S else {}
        self._evaluated_at = now
        self._quiet_since = {gpu: before.get(gpu, now) for gpu in self.holders if self._is_quiet(gpu, now)}

    def for_longer_than(self, seconds: float, now: float) -> list[IdleGpu]:
        found = []
        for gpu, quiet_since in sorted(self._quiet_since.items()):
            starts = {tenant: max(arrived, quiet_since) for tenant, arrived in self.holders.get(gpu, {}).items()}
            long = {tenant: start for tenant, start in starts.items() if now - start >= seconds}
            if long and self._is_quiet(gpu, now):
                found.append(IdleGpu(gpu, long))
        return found

    def _is_quiet(self, gpu: Entity, now: float) -> bool:
        node = self._node
        if node.latest(gpu, LOAD, now) != 0:
            return False
        processes = node.record(gpu, PROCESSES, now)
        if isinstance(processes, Missing) or any(process.sm_percent for process in processes):
            return False
        return all(node.latest(gpu, field, now) in (0, Missing.NOT_SUPPORTED) for field in VIDEO)
