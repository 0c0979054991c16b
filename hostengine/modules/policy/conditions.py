"""The conditions that a policy can have. Their fields come from the rules, so that health and policies agree."""

from dataclasses import dataclass
from typing import NamedTuple

from hostengine.core.entity import Entity
from hostengine.core.fields import FIELDS, XID
from hostengine.rules import counters_of, gpu


class NamedLimit(NamedTuple):
    fields: tuple[int, ...]  # Their sum is held against the limit.
    lowest: int  # That a client can set.
    highest: int
    is_count: bool = False


LIMITS = {
    "max_temperature_c": NamedLimit((gpu.TEMP,), 1, 150),
    "max_power_w": NamedLimit((gpu.POWER,), 1, 10_000),
    "max_retired_pages": NamedLimit((gpu.RETIRED_SBE, gpu.RETIRED_DBE), 0, 10_000, is_count=True),
}
DOUBLE_BIT_ECC = "double_bit_ecc"
# Any rise violates these.
COUNTERS = {
    DOUBLE_BIT_ECC: (gpu.DOUBLE_BIT,),
    "pcie_replays": (gpu.REPLAYS,),
    "nvlink_errors": counters_of("nvlink"),
}
ANY_XID = "xid"
# These are on or off, and have no limit. What violates them is over as soon as it happens.
EVENTS = {**COUNTERS, ANY_XID: (XID.id,)}
THRESHOLD = "threshold"
HEALTH = "health"  # Any incident of at least a severity.
INCIDENT = "incident"  # Likewise, of one system or rule.
REPAIR = "repair_needs_person"


@dataclass(frozen=True)
class Condition:
    """This is stored. Only a threshold has its field in it, so the others gain what a later release adds to them."""

    name: str
    above: float | None = None
    below: float | None = None
    field: int | None = None
    # An XID counts if it is in either of these, or if both are empty.
    xid_numbers: tuple[int, ...] = ()
    xid_classes: tuple[str, ...] = ()
    # An incident counts if it meets all of these that are given.
    severity: str | None = None
    system: str | None = None
    rule: str | None = None

    @property
    def fields(self) -> tuple[int, ...]:
        if self.field is not None:
            return (self.field,)
        if self.name in LIMITS:
            return LIMITS[self.name].fields
        if not self.is_on_fields:
            return ()
        return EVENTS[self.name]

    @property
    def label(self) -> str:
        """What events and metrics call it."""
        return self.name if self.field is None else FIELDS[self.field].metric

    @property
    def is_event(self) -> bool:
        return self.name in EVENTS

    @property
    def is_on_incidents(self) -> bool:
        return self.name in (HEALTH, INCIDENT)

    @property
    def is_on_fields(self) -> bool:
        return not self.is_on_incidents and self.name != REPAIR

    def counts_xid(self, code: int, xid_class: str) -> bool:
        is_filtered = bool(self.xid_numbers or self.xid_classes)
        return not is_filtered or code in self.xid_numbers or xid_class in self.xid_classes

    def applies_to(self, entity: Entity) -> bool:
        return any(entity.kind in FIELDS[field].kinds for field in self.fields)

    def check(self) -> None:
        """Raises ValueError for a stored condition that this release cannot evaluate."""
        if not self.is_on_fields:
            return
        if self.name == THRESHOLD:
            if self.field not in FIELDS or not FIELDS[self.field].is_numeric:
                raise ValueError(f"it has a threshold on field {self.field}, which this release lacks")
        elif self.field is not None or (self.name not in LIMITS and self.name not in EVENTS):
            raise ValueError(f"it has the condition {self.name}, which this release lacks")
        if not self.is_event and (self.above is None) == (self.below is None):
            raise ValueError(f"its condition {self.label} needs one limit")
