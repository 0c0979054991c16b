"""Which of a device's allocations each of its processes belongs to."""

from collections.abc import Mapping, Sequence

from hostengine.core.entity import Entity
from hostengine.core.records import NvmlProcess
from hostengine.core.tenant import UNKNOWN, Allocation, Occupant, Tenant
from hostengine.modules.tenants.lookups import Known


def occupants(
    entity: Entity, processes: Sequence[NvmlProcess], known: Mapping[int, Known], allocations: Sequence[Allocation]
) -> list[Occupant]:
    """Its processes, and then the allocations that have none."""
    seen = (known[each.pid] for each in processes if each.pid in known)
    pod_uids = {each.pod_uid for each in seen if not (each.is_system or each.tenant.is_mps_server)}
    has_one_pod = len(pod_uids - {None}) == 1
    has_pod_without_uid = any(each.tenant.pod and not each.pod_uid for each in allocations)
    found = []
    for process in processes:
        about = known.get(process.pid)
        if not about:
            found.append(Occupant(_sole_tenant(allocations), entity, process, is_unmatched=len(allocations) > 1))
        elif about.is_system or not allocations:
            found.append(Occupant(about.tenant, entity, process, about.is_system))
        else:
            tenant = _with_pod(_with_job(about.tenant, allocations), about.pod_uid, allocations, has_one_pod)
            is_unmatched = bool(about.pod_uid) and not tenant.pod and has_pod_without_uid
            found.append(Occupant(tenant, entity, process, is_unmatched=is_unmatched))
    jobs = {each.tenant.job for each in found} - {None}
    pods = {(each.tenant.namespace, each.tenant.pod) for each in found if each.tenant.pod}
    for tenant, _ in allocations:
        if tenant.job not in jobs and (tenant.namespace, tenant.pod) not in pods:
            found.append(Occupant(tenant, entity))
    return found


def _sole_tenant(allocations: Sequence[Allocation]) -> Tenant:
    """A process that is out of sight is taken for that of the only pod or job that was given the device."""
    return allocations[0].tenant if len(allocations) == 1 else UNKNOWN


def _with_job(tenant: Tenant, allocations: Sequence[Allocation]) -> Tenant:
    """Without Slurm's cgroups, a process belongs to the one job that may be its user's. A job file names no user."""
    jobs = [each.tenant.job for each in allocations if each.tenant.job and each.tenant.uid in (tenant.uid, None)]
    return tenant._replace(job=jobs[0]) if len(jobs) == 1 and not tenant.job else tenant


def _with_pod(tenant: Tenant, pod_uid: str | None, allocations: Sequence[Allocation], has_one_pod: bool) -> Tenant:
    """The kubelet tells no UID. Without the API server's, a pod is named only where it cannot be another."""
    if not pod_uid:
        return tenant
    matches = [each.tenant for each in allocations if each.pod_uid == pod_uid]
    if not matches and has_one_pod and not any(each.pod_uid for each in allocations):
        matches = [each.tenant for each in allocations if each.tenant.pod]
    if len({(each.namespace, each.pod) for each in matches}) != 1:
        return tenant
    container = matches[0].container if len(matches) == 1 else tenant.container
    return tenant._replace(container=container, pod=matches[0].pod, namespace=matches[0].namespace)
