"""Which pods hold a GPU or a MIG instance."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import inf
from typing import Any, NamedTuple

from hostengine.core.entity import Entity
from hostengine.core.node import Node
from hostengine.core.tenant import Allocation, Tenant
from hostengine.export import apiserver, dra, kubelet
from hostengine.export.arrivals import Arrivals
from hostengine.export.counters import COMPUTED
from hostengine.export.polled import Polled
from hostengine.export.settings import ExportSettings

KUBELET_S = 2
API_SERVER_S = 60  # And whenever the kubelet shows a change.
STALE_AFTER_S = 7  # One missed answer does not cost the labels, since that would start new series.
KEYS = ("pod", "namespace", "container")
OLD_KEYS = ("pod_name", "pod_namespace", "container_name")

_REPLICA = re.compile(r"(.*?)(?:(?:::|/vgpu)(\d+))?", re.DOTALL)
# Labels that only some series have, and that a pod's must not take either.
_COMPUTED = "|".join(label for computation in COMPUTED.values() for label in computation.labels)
_RESERVED = re.compile(
    rf"__.*|err_code|err_msg|injected|vgpu|pod_uid|dra_(claim|driver|pool|device|mig)_\w+|GPU_I_\w+|{_COMPUTED}"
)


class Holder(NamedTuple):
    labels: dict[str, Any]
    pod_labels: dict[str, str] = {}  # noqa: RUF012  # Never changed.
    uid: str | None = None
    arrived: float = -inf


class Pods:
    def __init__(self, node: Node, settings: ExportSettings, changed: Callable[[], None]) -> None:
        self.sources: list[Polled[Any]] = []
        self._node = node
        self._kubernetes = settings.kubernetes
        self._keys = OLD_KEYS if settings.has_old_labels else KEYS
        self._changed = changed
        self._arrivals = Arrivals(node, "pod")
        self._metadata = Polled("api_server", apiserver.list_pods, API_SERVER_S, changed)
        self._devices = Polled("resource_slices", self._read_devices, API_SERVER_S, changed)
        self._allocations: Polled[list[kubelet.Allocation | kubelet.Claim]] | None = None
        self._claims: list[kubelet.Claim] = []
        kubernetes = self._kubernetes
        if kubernetes:
            read = partial(kubelet.list_allocations, kubernetes.socket, kubernetes.resources)
            self._allocations = Polled("kubelet", read, KUBELET_S, self._reallocated)
            self.sources.append(self._allocations)
            if kubernetes.pod_labels or kubernetes.pod_uid or kubernetes.virtual_gpus:
                self.sources.append(self._metadata)
            if kubernetes.dra:
                self.sources.append(self._devices)

    @property
    def shares_gpus(self) -> bool:
        return bool(self._kubernetes and self._kubernetes.virtual_gpus)

    def allocations(self, entity: Entity) -> list[Allocation]:
        """Every container that has it, also where only one of them labels its series."""
        found = []
        for holder in self._claimants(entity) or self._allocated(entity):
            pod, namespace, container = (holder.labels[key] for key in self._keys)
            found.append(Allocation(Tenant(container=container, pod=pod, namespace=namespace), holder.uid))
        return found

    def holders(self, entity: Entity) -> list[Holder]:
        found = self._allocated(entity)
        if not self.shares_gpus:
            found = found[-1:]  # As in dcgm-exporter, so that a sum stays right.
        return self._claimants(entity) or found

    def _current(self) -> list[kubelet.Allocation | kubelet.Claim]:
        if not self._allocations or time.monotonic() - self._allocations.read_at > STALE_AFTER_S:
            return []
        return self._allocations.value or []

    def _allocated(self, entity: Entity) -> list[Holder]:
        allocations = self._current()
        names = self._names(entity) if allocations else set()
        found = []
        for allocation in allocations:
            match = _REPLICA.fullmatch(allocation.device)
            if isinstance(allocation, kubelet.Allocation) and match and match[1] in names:
                found.append(self._holder(allocation, match[2]))
        return found

    def _claimants(self, entity: Entity) -> list[Holder]:
        """As in dcgm-exporter, one for each container that shares the device."""
        found = {}
        for claim in self._claims if self._current() else ():
            device = (self._devices.value or {}).get((claim.pool, claim.device))
            if device and dra.is_device_of(self._node, entity, device):
                holder = self._holder(claim, None)
                holder.labels.update(dra.claim_labels(claim, device))
                found[claim.namespace, claim.pod, claim.container] = holder
        return list(found.values())

    def _read_devices(self) -> dict[tuple[str, str], dra.Device]:
        return dra.list_devices() if self._claims else {}

    def _reallocated(self) -> None:
        if self._allocations and self._allocations.value is not None:
            self._arrivals.note(self._allocations.value, time.monotonic())
            self._claims = [each for each in self._allocations.value if isinstance(each, kubelet.Claim)]
        self._metadata.hurry()
        self._devices.hurry()
        self._changed()

    def _names(self, entity: Entity) -> set[str | None]:
        """What the device plugins of NVIDIA and of GKE call it."""
        gpu = self._node.registry.gpus[entity.root]
        device = f"nvidia{gpu.identity.minor if gpu.identity else None}"
        instance = self._node.registry.instances.get(entity)
        if not instance:
            return {gpu.uuid, device}
        parts = [part for part in self._node.instances.of[gpu] if part.parent == instance]
        by_ids = (f"MIG-{gpu.uuid}/{part.nvml_ids[0]}/{part.nvml_ids[1]}" for part in parts)
        return {f"{device}/gi{instance.nvml_ids[0]}", *by_ids, *(part.uuid for part in parts)}

    def _holder(self, allocation: kubelet.Allocation | kubelet.Claim, replica: str | None) -> Holder:
        namespace, pod, container = allocation[:3]
        labels: dict[str, Any] = dict(zip(self._keys, (pod, namespace, container), strict=True))
        labels["vgpu"] = replica if self.shares_gpus else None
        arrived = self._arrivals.of(allocation)
        kubernetes = self._kubernetes
        metadata = (self._metadata.value or {}).get((namespace, pod))
        if not (kubernetes and metadata):
            return Holder(labels, arrived=arrived)
        labels["pod_uid"] = metadata.uid if kubernetes.pod_uid else None
        pod_labels = _as_labels(metadata.labels, kubernetes.label_patterns) if kubernetes.pod_labels else {}
        return Holder(labels, pod_labels, metadata.uid, arrived)


def _as_labels(given: Mapping[str, str], patterns: Sequence[re.Pattern[str]]) -> dict[str, str]:
    """Those of a pod's labels that are asked for, under names that Prometheus takes."""
    labels = {}
    for key in sorted(given):
        if patterns and not any(pattern.search(key) for pattern in patterns):
            continue
        name = re.sub(r"^(?=\d)|[^A-Za-z0-9_]", "_", key)
        if name and not _RESERVED.fullmatch(name):
            labels[name] = given[key]
    return labels
