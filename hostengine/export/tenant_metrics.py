"""The hostengine_* series that name tenants. Their labels have a prefix, since `job` and `pod` are the target's."""

from hostengine.core.entity import GPU as GPU_KIND
from hostengine.core.tenant import UNKNOWN, Tenant
from hostengine.export.metrics import GPU, Metrics, of_gpu
from hostengine.export.module_metrics import Scrape
from hostengine.export.text import Rows
from hostengine.modules.health.affected import slot_of

TENANT = tuple(f"tenant_{name}" for name in Tenant._fields if name != "uid")

METRICS = Metrics[Scrape]()


def _labels(tenant: Tenant) -> tuple[str | None, ...]:
    return tenant.user, tenant.program, tenant.job, tenant.container, tenant.pod, tenant.namespace


@METRICS.add("How long a GPU has been held without any work, once that is longer than --idle-after.", *GPU, *TENANT)
def gpu_held_idle_seconds(scrape: Scrape) -> Rows:
    """One series for each holder. Users, programs and plain containers need `--names-on-metrics`."""
    tenants = scrape.modules.tenants
    for idle in tenants.idle(scrape.now):
        starts: dict[tuple[str | None, ...], float] = {}
        for tenant, since in idle.tenants.items():
            labels = _labels(tenants.for_metrics(tenant))
            starts[labels] = min(since, starts.get(labels, since))
        for labels, since in starts.items():
            yield *of_gpu(scrape.node.gpu_of(idle.gpu)), *labels, round(scrape.now - since)


@METRICS.add("1 for each tenant that was on the GPU when an open incident arose.", "pci_bus_id", "entity", *TENANT)
def affected_tenant(scrape: Scrape) -> Rows:
    """The alerts' descriptions name these. Users, programs and plain containers need `--names-on-metrics`."""
    health = scrape.modules.health
    found = {}
    for incident in health.incidents.values():
        if incident.is_injected or incident.is_quiet or health.acknowledgement(incident):
            continue
        place: tuple[str | None, str | None]
        if not incident.entity:
            place = (slot_of(incident), None)
        elif incident.entity.kind == GPU_KIND:
            place = (incident.entity.key, None)
        else:
            place = (None, scrape.node.describe(incident.entity).name)
        for tenant in map(scrape.modules.tenants.for_metrics, health.affected.of(incident)):
            if tenant != UNKNOWN:
                found[*place, *_labels(tenant)] = 1
    return ((*labels, value) for labels, value in found.items())
