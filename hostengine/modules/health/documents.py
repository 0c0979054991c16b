"""What health stores. A new attribute needs a default, and any other change an upgrade in its table."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from hostengine.core.documents import AnyTable, Table
from hostengine.core.entity import Entity
from hostengine.core.tenant import Tenant
from hostengine.modules.health import upgrades
from hostengine.rules import Extent, Incident, IncidentKey, Severity, all_systems

MIN_INTERVAL_S = 1
MAX_INTERVAL_S = 3600


@dataclass(frozen=True)
class HealthWatch:
    named_systems: tuple[str, ...] | None  # None for all, also those that a later release adds.
    interval_s: float
    expires: float | None = None  # Set if it was made without the token.

    @property
    def systems(self) -> tuple[str, ...]:
        return all_systems() if self.named_systems is None else self.named_systems


@dataclass(frozen=True)
class OpenIncident:
    binding_id: str  # Of its entity. For an incident of the node, the boot's id.
    incident: Incident
    collector: str | None = None  # The one that lists its entity. None for a GPU and for the node.


@dataclass(frozen=True)
class Acknowledgement:
    entity: Entity | None
    binding_id: str | None  # None for the node, whose acknowledgements outlast a reboot.
    extent: Extent
    time: float
    note: str
    is_partial: bool = False  # Release 0.1.0 read fewer fields for some rules, so only those can be compared.


@dataclass(frozen=True)
class Fault:
    """One occurrence of a GPU's fault. It is stored to keep it raised, and to recognise it when it returns."""

    uuid: str
    name: str  # As in its incident.
    xid: int | None
    severity: Severity
    # The binding that a logged fault is open for, or the boot that a rule's is. None once it is over.
    open_during: str | None
    since: float  # In Unix seconds, as is the next.
    last: float
    count: int = 1
    is_doubtful: bool = False  # No engine was attached at the time, or for long after, so a reset may have followed.
    is_old: bool = False  # It came long before the first engine on this node started.
    was_asked_for: bool = False  # The driver has asked for a reset since. When it stops asking, there has been one.
    heard_at: float | None = None  # `last`, in the monotonic seconds of its boot.
    recovery: int | None = None  # What the kernel's line asked for, where that overrides the table of XIDs.


@dataclass(frozen=True)
class Baseline:
    """The best that a slot has had with this model of card."""

    model: str | None
    pcie_width: int = 0
    links: Mapping[int, str] = field(default_factory=dict)  # The far end of each NVLink: a bus id, "switch" or "".
    pcie_generation: int = 0


@dataclass(frozen=True)
class CountersAtStop:
    """Of one entity, so that the next engine can count the errors in between."""

    binding_id: str
    totals: Mapping[int, float]
    time: float  # In monotonic seconds.
    is_running: bool = False  # The engine ran on after `time`. If it was killed, nobody knows for how long.


def _check_watch(group: int, watch: HealthWatch) -> None:
    if not MIN_INTERVAL_S <= watch.interval_s <= MAX_INTERVAL_S:
        raise ValueError(f"its interval of {watch.interval_s:g} s is not from {MIN_INTERVAL_S} to {MAX_INTERVAL_S} s")
    if not watch.systems:
        raise ValueError("it has no system")
    for system in watch.systems:
        if system not in all_systems():
            raise ValueError(f"this release has no system {system!r}")


def _check_fault(number: int, fault: Fault) -> None:
    if (fault.name == "xid") != (fault.xid is not None):
        raise ValueError("its name and its XID do not go together")


WATCHES = Table[int, HealthWatch](
    "health_watch",
    check=_check_watch,
    group_of=lambda group, _: group,
    expires=lambda watch: watch.expires,
    upgrades=[upgrades.watch],
    format_1_key="health",
)
INCIDENTS = Table[IncidentKey, OpenIncident]("incident", ends_with_boot=True)
ACKNOWLEDGEMENTS = Table[IncidentKey, Acknowledgement](
    "acknowledgement",
    entity_of=lambda _, given: given.entity,
    renamed=lambda key, given, entity: (key._replace(path=entity.path), replace(given, entity=entity)),
    upgrades=[upgrades.acknowledgement],
    format_1_key="acknowledgements",
)
FAULTS = Table[int, Fault]("fault", check=_check_fault, has_ids=True, upgrades=[upgrades.fault], format_1_key="faults")
BASELINES = Table[str, Baseline]("baseline", slot_of=lambda bus_id, _: bus_id)
COUNTERS = Table[str, CountersAtStop]("health_counters", ends_with_boot=True)  # By the entity's path.
AFFECTED = Table[IncidentKey, tuple[Tenant, ...]]("affected")

TABLES: tuple[AnyTable, ...] = (WATCHES, INCIDENTS, ACKNOWLEDGEMENTS, FAULTS, BASELINES, COUNTERS, AFFECTED)
