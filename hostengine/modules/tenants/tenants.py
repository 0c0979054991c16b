"""Who is on each GPU: NVML's processes, their owners in /proc, and what the schedulers have allocated."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from hostengine.core.entity import Entity
from hostengine.core.fields import Missing
from hostengine.core.module import Module
from hostengine.core.plan import LiveWatch
from hostengine.core.records import PROCESSES, NvmlProcess
from hostengine.core.tenant import Allocation, Occupant, Tenant
from hostengine.engine import Engine
from hostengine.modules.tenants import matching
from hostengine.modules.tenants.lookups import Lookups
from hostengine.modules.tenants.settings import TenantSettings

SAMPLE_S = 2  # As the basic watch, so that it wakes nothing.
WATCH = LiveWatch((PROCESSES.id,), SAMPLE_S)

Allocator = Callable[[Entity], Iterable[Allocation]]  # Given a GPU or a GPU instance.


class Tenants(Module):
    def __init__(self, engine: Engine) -> None:
        self.settings = TenantSettings()
        self.allocators: list[Allocator] = []
        self._engine = engine
        self._node = engine.node
        self._lookups = Lookups(engine, self.part, self._answered)

    def on(self, gpu: Entity, now: float) -> list[Occupant] | Missing:
        """Who is on a GPU and its instances, or why its processes are unknown."""
        processes = self._node.record(gpu, PROCESSES, now)
        return processes if isinstance(processes, Missing) else self.occupants(gpu, processes)

    def occupants(self, gpu: Entity, processes: Sequence[NvmlProcess]) -> list[Occupant]:
        """As `on`, for a list of processes that the caller has. With none, the allocations alone."""
        instances = self._node.registry.instances.values()
        parts = {each.nvml_ids[0]: each.entity for each in instances if each.entity.parent == gpu}
        by_entity: dict[Entity, list[NvmlProcess]] = {entity: [] for entity in (gpu, *parts.values())}
        for process in processes:
            by_entity[gpu if process.instance is None else parts.get(process.instance, gpu)].append(process)
        known = self._lookups.answer.processes
        found = []
        for entity, own in by_entity.items():
            found += matching.occupants(entity, own, known, self._allocations(entity))
        return found

    def pod_uid_of(self, pid: int) -> str | None:
        known = self._lookups.answer.processes.get(pid)
        return known.pod_uid if known else None

    def for_metrics(self, tenant: Tenant) -> Tenant:
        """The names that the metrics port may show."""
        return tenant if self.settings.names_on_metrics else tenant.as_schedulers_name_it()

    @property
    def blind_spot(self) -> str | None:
        """Why processes may have no names."""
        return self._lookups.blind_spot(time.monotonic())

    def required_watches(self) -> Iterator[LiveWatch]:
        yield WATCH

    def evaluate(self, now: float) -> None:
        pids: set[int] = set()
        for gpu in self._node.inventory.attached:
            processes = self._node.record(gpu.entity, PROCESSES, now)
            if not isinstance(processes, Missing):
                pids.update(process.pid for process in processes)
        self._lookups.want(frozenset(pids), frozenset(), now)

    def _answered(self) -> None:
        self._node.revision += 1

    def _allocations(self, entity: Entity) -> list[Allocation]:
        """Each once. Of a job that two sources know, the one that has its user counts."""
        found: dict[object, Allocation] = {}
        for allocator in self.allocators:
            for allocation in allocator(entity):
                tenant = allocation.tenant
                if tenant.uid is None:
                    found.setdefault(tenant.job or tenant, allocation)
                else:
                    user = self._lookups.answer.users.get(tenant.uid, str(tenant.uid))
                    found[tenant.job or tenant] = Allocation(tenant._replace(user=user))
        return list(found.values())
