"""The DCGM_FI_* series: whose they are, and their labels."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from math import inf

from hostengine.core.entity import GPU, Entity
from hostengine.core.fields import XID, Field, Missing, named
from hostengine.core.node import Node
from hostengine.core.records import PROCESSES
from hostengine.core.xids import meaning
from hostengine.export.counters import Counters
from hostengine.export.fabric_metrics import switch_label
from hostengine.export.pods import Holder, Pods
from hostengine.export.settings import ExportSettings
from hostengine.export.slurm import JobLabels
from hostengine.export.text import Samples, labels, true_if

UTILISATION = named("GPU_UTIL")
MEMORY_USED = named("FB_USED")


class Series:
    """For one scrape."""

    def __init__(
        self,
        node: Node,
        settings: ExportSettings,
        counters: Counters,
        hostname: str,
        pods: Pods,
        jobs: JobLabels,
        now: float,
        pod_uid_of: Callable[[int], str | None],
    ) -> None:
        self._node = node
        self._settings = settings
        self._counters = counters
        self._now = now
        self._hostname = hostname
        self._pods = pods
        self._jobs = jobs
        self._pod_uid_of = pod_uid_of
        self._tenants: dict[Entity, dict[str, float]] = {}
        self.gpus = [gpu.entity for gpu in node.inventory.attached if gpu.identity]
        self._entities = {is_per_instance: list(self._chosen(is_per_instance)) for is_per_instance in (False, True)}

    def of_field(self, field: Field) -> Samples:
        if GPU not in field.kinds:
            yield from self._of_other_kind(field)
            return
        is_shared = field.id in (UTILISATION, MEMORY_USED) and self._pods.shares_gpus
        for entity in self.entities(field.is_per_instance):
            value, is_injected = self._node.shown(entity, field.id, self._now)
            if isinstance(value, str):
                continue
            more = f",{_xid_labels(int(value))}" if field is XID else ""
            more += ',injected="true"' if is_injected else ""
            if is_shared:
                yield from ((text + more, value) for text in self._with_jobs(entity, [Holder({})]))
                yield from self._shares(entity, field.id)
            elif field is XID and value and not is_injected:
                raised_at = self._raised_at(entity, int(value))
                yield from ((text + more, value) for text in self.label_sets_at(entity, raised_at))
            else:
                for text in self.tenants(entity):
                    yield text + more, value

    def entities(self, is_per_instance: bool) -> list[Entity]:
        return self._entities[is_per_instance]

    def _chosen(self, is_per_instance: bool) -> Iterator[Entity]:
        """With -d f, instances stand in for their GPU in their own fields, so that a sum counts nothing twice."""
        devices = self._settings.devices
        registry = self._node.registry
        for gpu in self.gpus:
            parts = [part for part in registry.instances.values() if part.entity.parent == gpu]
            if devices.is_flexible:
                yield from (part.entity for part in parts) if is_per_instance and parts else [gpu]
            if devices.has_gpu(registry.gpus[gpu].id):
                yield gpu
            yield from (part.entity for part in parts if devices.has_instance(part.id))

    def label_sets(self, entity: Entity) -> list[str]:
        """One for each pod and job that the entity has."""
        return list(self.tenants(entity))

    def label_sets_at(self, entity: Entity, time: float) -> list[str]:
        """For something that happened then: those of the pods and jobs that were already there, or else none's."""
        return [text for text, arrived in self.tenants(entity).items() if arrived <= time] or [self.untenanted(entity)]

    def tenants(self, entity: Entity) -> dict[str, float]:
        """Each set of labels, and since when it holds."""
        if entity not in self._tenants:
            self._tenants[entity] = self._with_jobs(entity, self._pods.holders(entity) or [Holder({})])
        return self._tenants[entity]

    def untenanted(self, entity: Entity) -> str:
        return labels(self._own_labels(entity).items())

    def _of_other_kind(self, field: Field) -> Samples:
        """Such an entity has no pod and no job."""
        hostname = dict.fromkeys(self._settings.hostname_labels, self._hostname)
        for entity in self._node.present:
            if entity.kind in field.kinds:
                value, is_injected = self._node.shown(entity, field.id, self._now)
                if not isinstance(value, str):
                    own = {"entity": entity.path, "nvswitch": switch_label(self._node, entity)}
                    if entity.kind == "cpu":  # As dcgm-exporter names a socket.
                        own["cpu"] = entity.key
                    yield labels({**own, **hostname, "injected": true_if(is_injected)}.items()), value

    def _raised_at(self, entity: Entity, code: int) -> float:
        node = self._node
        gpu = node.registry.gpus[entity.root]
        latest = node.xids.latest.get(gpu)
        if latest and latest.code == code:
            return latest.time
        times = (fault.last - node.clock_offset for fault in node.faults_on(gpu.binding) if fault.xid == code)
        return max(times, default=-inf)

    def _with_jobs(self, entity: Entity, holders: list[Holder]) -> dict[str, float]:
        own = self._own_labels(entity)
        jobs: Sequence[str | None] = self._jobs.of(entity) or (None,)
        found = {}
        for holder, job in product(holders, jobs):
            first = own | holder.labels | {"hpc_job": job}
            others = [(key, text) for key, text in holder.pod_labels.items() if key not in first]
            job_arrived = self._jobs.arrival(entity.root, job) if job else -inf
            found[labels([*first.items(), *others])] = max(holder.arrived, job_arrived)
        return found

    def _own_labels(self, entity: Entity) -> dict[str, object]:
        settings = self._settings
        gpu = self._node.registry.gpus[entity.root]
        minor, model = (gpu.identity.minor, gpu.identity.name) if gpu.identity else (None, None)
        own: dict[str, object] = {
            "gpu": gpu.id,
            "uuid" if settings.has_old_labels else "UUID": gpu.uuid,
            "pci_bus_id": gpu.binding.bus_id,
            "device": None if minor is None else f"nvidia{minor}",
            "modelName": "-".join(model.split()) if model and settings.has_dashed_model else model,
        }
        if instance := self._node.registry.instances.get(entity):
            own |= {"GPU_I_PROFILE": instance.profile, "GPU_I_ID": instance.nvml_ids[0]}
        own |= dict.fromkeys(settings.hostname_labels, self._hostname)
        facts = {
            row.name: self._node.latest(entity, row.field.id, self._now) for row in self._counters.labels if row.field
        }
        return own | {name: None if isinstance(value, Missing) else value for name, value in facts.items()}

    def _shares(self, entity: Entity, field: int) -> Samples:
        """What each pod's own processes take of a GPU that is shared. It stands once, however many replicas that is."""
        processes = self._node.record(entity.root, PROCESSES, self._now)
        if isinstance(processes, Missing):
            return
        instance = self._node.registry.instances.get(entity)
        if instance:
            processes = tuple(process for process in processes if process.instance == instance.nvml_ids[0])
        for holder in {each.uid: each for each in reversed(self._pods.holders(entity)) if each.uid}.values():
            own = [p for p in processes if self._pod_uid_of(p.pid) == holder.uid]
            parts = [process.sm_percent if field == UTILISATION else process.memory_bytes for process in own]
            if None not in parts:
                total = sum(part or 0 for part in parts) // (1 if field == UTILISATION else 2**20)
                named_fully = holder._replace(labels=holder.labels | {"pod_uid": holder.uid})
                yield from ((text, total) for text in self._with_jobs(entity, [named_fully]))


def _xid_labels(code: int) -> str:
    return labels([("err_code", code), ("err_msg", meaning(code).name if code else "No Error")])
