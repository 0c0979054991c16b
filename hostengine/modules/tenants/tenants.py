"""Who is on each GPU: NVML's processes, their owners in /proc, and what the schedulers have allocated."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import cast

from hostengine.core.entity import GPU, GPU_INSTANCE, Entity
from hostengine.core.fields import Missing
from hostengine.core.module import Module
from hostengine.core.notices import Notice
from hostengine.core.plan import LiveWatch
from hostengine.core.records import PROCESSES, NvmlProcess
from hostengine.core.tenant import Allocation, Occupant, Tenant, to_name
from hostengine.engine import Engine
from hostengine.hotplug.users import printable
from hostengine.modules.tenants import matching
from hostengine.modules.tenants.history import History, Presence
from hostengine.modules.tenants.idle import LOADS, IdleGpu, Idleness
from hostengine.modules.tenants.lookups import Lookups
from hostengine.modules.tenants.settings import TenantSettings

SAMPLE_S = 4  # As the ledger samples the same, so that an idle engine reads no more.
WATCH = LiveWatch((PROCESSES.id,), SAMPLE_S)
NAMES_S = 1.5  # How long an answer waits for the names of new processes.
# How long before a fault a tenant may have left. The kernel logs one at once, and a rule finds one in its next round.
BEFORE_LOGGED_S = 2
BEFORE_FOUND_S = 10
LOGGED = ("xid", "xid_repeated", "kernel_error", "kernel_fault")
FOUND = ("gpu_lost", "gpu_hung", "gpu_detached", "policy_violation")

Allocator = Callable[[Entity], Iterable[Allocation]]  # Given a GPU or a GPU instance.


class Tenants(Module):
    def __init__(self, engine: Engine) -> None:
        self.settings = TenantSettings()
        self.allocators: list[Allocator] = []
        self.reservers: list[Callable[[Entity], Iterable[Tenant]]] = []  # They hold a GPU, but are not on it.
        self._engine = engine
        self._node = engine.node
        self._lookups = Lookups(engine, self.part, self._answered)
        self._history = History()
        self._idleness = Idleness(self._node)
        self._listed: dict[Entity, Sequence[NvmlProcess]] = {}  # The last list that could be read, of each GPU.
        self._updated_from: object = None
        self._noted_from: dict[Entity, object] = {}

    def on(self, gpu: Entity, now: float) -> list[Occupant] | Missing:
        """Who is on a GPU and its instances, or why its processes are unknown."""
        processes = self._node.record(gpu, PROCESSES, now)
        return processes if isinstance(processes, Missing) else self.occupants(gpu, processes)

    def occupants(self, gpu: Entity, processes: Sequence[NvmlProcess]) -> list[Occupant]:
        """As `on`, for a list of processes that the caller has. With none, the allocations alone."""
        parts = self._instances_of(gpu)
        by_entity: dict[Entity, list[NvmlProcess]] = {entity: [] for entity in (gpu, *parts.values())}
        for process in processes:
            by_entity[gpu if process.instance is None else parts.get(process.instance, gpu)].append(process)
        known = self._lookups.answer.processes
        found = []
        for entity, own in by_entity.items():
            found += matching.occupants(entity, own, known, self._allocations(entity))
        return found

    def state_of(self, gpu: Entity) -> object:
        """Cheap to compare, and different whenever someone has come or gone."""
        return self._noted_from.get(gpu)

    async def catch_up(self) -> None:
        """Wait, briefly, for the names of the processes that were listed last."""
        with self._node.parts.running(self.part):
            self.evaluate(time.monotonic())
        await self._engine.until(lambda: not self._lookups.is_behind, NAMES_S)

    def at(self, gpus: Sequence[Entity], when: float, is_logged: bool) -> tuple[Tenant, ...]:
        """Who was on these GPUs at a fault."""
        start = when - (BEFORE_LOGGED_S if is_logged else BEFORE_FOUND_S)
        return to_name(tenant for gpu in gpus for tenant in self._history.between(gpu, start, when))

    def idle(self, now: float) -> list[IdleGpu]:
        found = self._idleness.for_longer_than(self.settings.idle_after_s, now)
        return [each for each in found if self._node.gpu_of(each.gpu)]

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
        if self._idleness.holders:
            yield LiveWatch(LOADS, SAMPLE_S, entities=tuple(self._idleness.holders))

    def jobs_on(self, gpu: Entity) -> Iterator[str]:
        return (each.tenant.job for each in self._allocations(gpu) if each.tenant.job)

    def affected_by(self, notice: Notice, now: float) -> tuple[Tenant, ...]:
        data = notice.data
        gpu = Entity(GPU, str(data["pci_bus_id"])) if data.get("pci_bus_id") else notice.entity
        if not gpu or notice.kind not in (*LOGGED, *FOUND):
            return ()
        age_s = data.get("age_s")
        when = now - age_s if isinstance(age_s, float) else now
        if notice.kind != "xid":
            return self.at([gpu.root], when, notice.kind in LOGGED)
        instance = data.get("gpu_instance")
        is_contained = isinstance(instance, int) and data.get("severity") != "failure"
        only = cast(int, instance) if is_contained else None
        present = self._history.between(gpu, when - BEFORE_LOGGED_S, when, only)
        return to_name([*self._culprit(notice, present), *present])

    def evaluate(self, now: float) -> None:
        node = self._node
        listed = {gpu.entity: self._processes_of(gpu.entity, now) for gpu in node.inventory.attached}
        entities = [*listed, *(each for each in node.registry.instances if each.kind == GPU_INSTANCE)]
        allocated = [list(allocator(entity)) for allocator in self.allocators for entity in entities]
        facts = (listed, allocated, node.definitions, node.known, self._lookups.answer, self._lookups.asked)
        if facts != self._updated_from:
            self._update(listed, now)
            self._updated_from = facts
        self._lookups.start_if_due(now)
        self._idleness.evaluate(now)

    def _update(self, listed: dict[Entity, Sequence[NvmlProcess]], now: float) -> None:
        for gone in self._listed.keys() - listed.keys():
            self._note(gone, [], [], now)
            self._noted_from.pop(gone, None)
        self._listed = listed
        allocated = {gpu: self._allocated_on(gpu) for gpu in listed}
        pids = frozenset(process.pid for processes in listed.values() for process in processes)
        uids = frozenset(each.tenant.uid for own in allocated.values() for each in own if each.tenant.uid is not None)
        self._lookups.want(pids, uids, now)
        for gpu, processes in listed.items():
            reserved = [tenant for reserver in self.reservers for tenant in reserver(gpu)]
            facts = ([process.pid for process in processes], allocated[gpu], reserved, self._lookups.answer)
            if facts != self._noted_from.get(gpu):
                self._noted_from[gpu] = facts
                looked_up = [process for process in processes if process.pid in self._lookups.asked]
                self._note(gpu, self.occupants(gpu, looked_up), reserved, now)

    def _answered(self) -> None:
        self._node.revision += 1
        self.evaluate(time.monotonic())

    def _processes_of(self, gpu: Entity, now: float) -> Sequence[NvmlProcess]:
        """A lost or hung GPU lists none, so it keeps those that it had for as long as they run."""
        processes = self._node.record(gpu, PROCESSES, now)
        if isinstance(processes, Missing):
            return [each for each in self._listed.get(gpu, ()) if not self._lookups.has_ended(each.pid)]
        return processes

    def _note(self, gpu: Entity, occupants: Sequence[Occupant], reserved: Sequence[Tenant], now: float) -> None:
        users = [each for each in occupants if not each.is_system]
        numbers = {entity: number for number, entity in self._instances_of(gpu).items()}
        sampled_at = max(self._node.sampled_at(gpu, PROCESSES.id), now - SAMPLE_S)
        self._history.note(gpu, (Presence(each.tenant, numbers.get(each.entity)) for each in users), sampled_at)
        # A desktop does not keep a job off its GPU.
        holders = [each.tenant for each in users if not (each.process and each.process.is_graphics_only)]
        uids = {tenant.uid for tenant in holders}
        self._idleness.set_holders(gpu, [*holders, *(each for each in reserved if each.uid not in uids)], now)

    def _culprit(self, xid: Notice, present: Sequence[Tenant]) -> list[Tenant]:
        """The process in the kernel's line, which may have come and gone between two samples."""
        uid = cast(int | None, xid.data.get("uid"))
        program = cast(str | None, xid.data.get("program"))
        is_known = any(each.program == program and uid in (None, each.uid) for each in present)
        if is_known or not program:
            return []
        user = None if uid is None else self._lookups.user(uid)
        return [Tenant(uid, user, printable(program), cast(str | None, xid.data.get("job")))]

    def _instances_of(self, gpu: Entity) -> dict[int, Entity]:
        """By NVML's id."""
        instances = self._node.registry.instances.values()
        return {each.nvml_ids[0]: each.entity for each in instances if each.entity.parent == gpu}

    def _allocated_on(self, gpu: Entity) -> list[Allocation]:
        return [each for entity in (gpu, *self._instances_of(gpu).values()) for each in self._allocations(entity)]

    def _allocations(self, entity: Entity) -> list[Allocation]:
        """Each once. Of a job that two sources know, the one that has its user counts."""
        found: dict[object, Allocation] = {}
        for allocator in self.allocators:
            for allocation in allocator(entity):
                tenant = allocation.tenant
                if tenant.uid is None:
                    found.setdefault(tenant.job or tenant, allocation)
                else:
                    user = self._lookups.user(tenant.uid)
                    found[tenant.job or tenant] = Allocation(tenant._replace(user=user))
        return list(found.values())
