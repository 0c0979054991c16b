"""Who was on the GPU when each incident began or got worse. It is stored, since they may be gone long before it is."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence

from hostengine.core import problems
from hostengine.core.entity import GPU, Entity
from hostengine.core.node import Node
from hostengine.core.tenant import Tenant, to_name
from hostengine.modules.health.documents import AFFECTED
from hostengine.rules import FAILURE, Incident, IncidentKey
from hostengine.rules.causes import is_needed_by

SETTLE_S = 3  # A process that has only just been listed gets its name a moment later.

# Given GPUs, a monotonic time, and whether that is the fault's own and not that of its discovery.
TenantsAt = Callable[[Sequence[Entity], float, bool], tuple[Tenant, ...]]


class Affected:
    def __init__(self, node: Node, tenants_at: TenantsAt) -> None:
        self._node = node
        self._tenants_at = tenants_at
        self._settled: dict[IncidentKey, Incident] = {}

    def of(self, incident: Incident) -> tuple[Tenant, ...]:
        return self._node.definitions.rows(AFFECTED).get(incident.key, ())

    def update(self, current: Mapping[IncidentKey, Incident], dormant: Container[IncidentKey], now: float) -> None:
        old = self._node.definitions.rows(AFFECTED)
        rows = {key: tenants for key, tenants in old.items() if key in current or key in dormant}
        settled = {}
        for key, incident in current.items():
            before = self._settled.get(key)
            began = now if incident.since is None else incident.since - self._node.clock_offset
            if before is None and key not in rows:
                found = self._tenants_at(list(self._gpus_of(incident)), began, incident.xid is not None)
            elif before and before.extent != incident.extent:
                found = self._tenants_at(list(self._gpus_of(incident)), now, incident.xid is not None)
            else:
                found = ()
            if found:
                rows[key] = to_name([*rows.get(key, ()), *found])
            if key in rows or now - began > SETTLE_S:
                settled[key] = incident
        self._settled = settled
        if rows != old:
            self._node.amend(lambda definitions: definitions.with_rows(AFFECTED, rows))

    def _gpus_of(self, incident: Incident) -> Iterator[Entity]:
        """Its own, the one that its slot has lost, those that need its switch or its link, or all of a failed node."""
        entity = incident.entity
        if entity and entity.root.kind == GPU:
            yield entity.root
        elif entity:
            gpus = (each for each in self._node.present if each.kind == GPU)
            yield from (gpu for gpu in gpus if is_needed_by(self._node, entity, gpu))
        elif slot := slot_of(incident):
            yield Entity(GPU, slot)
        elif incident.severity is FAILURE and incident.name != "too_few_gpus":  # The GPUs that are left are well.
            yield from self._node.registry.gpus


def slot_of(incident: Incident) -> str | None:
    """The subjects of other incidents are groups and parts."""
    return incident.subject if incident.name in problems.KINDS else None
