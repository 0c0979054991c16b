"""Who uses a GPU."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from hostengine.core.entity import Entity
from hostengine.core.records import NvmlProcess

NAMED = 16  # In one event or incident.
MPS_SERVER = "nvidia-cuda-mps"  # As the kernel cuts its name.


class Tenant(NamedTuple):
    """A name is None where it does not apply, is not known, or is hidden."""

    uid: int | None = None
    user: str | None = None  # The uid's digits, if it has no name.
    program: str | None = None  # Its arguments may hold secrets, and are never read.
    job: str | None = None
    container: str | None = None  # Its name in its pod, or else the first 12 digits of its id.
    pod: str | None = None
    namespace: str | None = None

    @property
    def is_mps_server(self) -> bool:
        """Anyone can give a process this name, so it never counts inside a pod or a job that has the GPU."""
        return self.program == MPS_SERVER and not (self.pod or self.job)

    def as_schedulers_name_it(self) -> "Tenant":
        """What dcgm-exporter's labels tell of it."""
        container = self.container if self.pod else None
        return Tenant(job=self.job, container=container, pod=self.pod, namespace=self.namespace)


UNKNOWN = Tenant()


class Allocation(NamedTuple):
    """A scheduler has given a GPU or an instance to this pod or job."""

    tenant: Tenant
    pod_uid: str | None = None


class Occupant(NamedTuple):
    """One process on a GPU, or an allocation that has no process."""

    tenant: Tenant
    entity: Entity  # The GPU, or its GPU instance.
    process: NvmlProcess | None = None
    is_system: bool = False  # One of the driver's daemons, or a diagnostic of the engine's own.
    is_unmatched: bool = False  # It is of one of the device's allocations, and nothing says of which.


def to_name(tenants: Iterable[Tenant]) -> tuple[Tenant, ...]:
    """Each once. Where they are too many, one user's programs do not push out another's."""
    counts = Counter[Tenant]()
    ranks = {}
    for tenant in dict.fromkeys(tenants):
        if tenant != UNKNOWN:
            owner = tenant._replace(program=None)
            ranks[tenant] = counts[owner]
            counts[owner] += 1
    return tuple(sorted(ranks, key=ranks.__getitem__)[:NAMED])
