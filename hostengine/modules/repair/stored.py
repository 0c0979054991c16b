"""What a repair stores, beside its steps."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import NamedTuple

from hostengine.core.documents import Document, Table
from hostengine.core.entity import GPU, Entity
from hostengine.core.messages import SettingValue
from hostengine.core.remedy import Remedy
from hostengine.schedulers.scheduler import Card, DrainedBy
from hostengine.workflows.stored import Progress, Workflow

OWNER = "repair"  # Of the drain.
WHOLE_NODE = "node"  # As the target of a remedy.

GpuSettings = Mapping[str, Mapping[str, SettingValue]]  # By UUID.


class Stage(StrEnum):
    """The steps' names."""

    ISOLATE = auto()
    DRAIN = auto()
    BACK_OUT = auto()
    WAIT = auto()
    RESTART_SERVICE = auto()
    RESET = auto()
    REBOOT = auto()
    DIAGNOSE = auto()
    RESUME = auto()
    STOP = auto()


class Hindrance(StrEnum):
    """Why a repair needs a person."""

    BREAKER = auto()
    LIMIT = auto()
    OPERATOR = auto()  # Someone else has drained the node.
    LEVEL = auto()
    SERVICE = auto()

    @property
    def can_be_approved(self) -> bool:
        return self in (Hindrance.BREAKER, Hindrance.LIMIT, Hindrance.OPERATOR)


class Signature(NamedTuple):
    """An incident that comes to need another remedy counts as a new one."""

    entity: Entity | None
    rule: str
    remedy: Remedy


class Cure(NamedTuple):
    remedy: Remedy
    target: str  # A GPU's bus id, a service's name or WHOLE_NODE.


@dataclass(frozen=True)
class Fault:
    """An incident that calls for a repair."""

    id: str
    entity: Entity | None
    rule: str
    cure: Cure
    message: str  # It names the entity.
    is_check: bool = False
    is_effect: bool = False  # Another incident explains it.

    @property
    def signature(self) -> Signature:
        return Signature(self.entity, self.rule, self.cure.remedy)

    @property
    def bus_id(self) -> str | None:
        return self.entity.key if self.entity and self.entity.kind == GPU else None


@dataclass(frozen=True)
class Attempt:
    """A remedy. It is stored before it is applied."""

    remedy: Remedy
    targets: tuple[str, ...]
    cures: tuple[Cure, ...]  # What it stands for. A reboot also stands for the lesser ones.
    boot_id: str
    is_over: bool = False
    error: str | None = None


class Drained(NamedTuple):
    """What the scheduler last took or showed."""

    boot_id: str
    reason: str
    by: DrainedBy


@dataclass(frozen=True)
class Repair:
    is_dry_run: bool
    faults: tuple[Fault, ...]  # All that it has met, as each was at first.
    is_retry: bool = False  # It has taken over from one that left the node out.
    is_over_limit: bool = False
    approved: frozenset[Hindrance] = frozenset()
    hindrance: Hindrance | None = None
    cards: tuple[Card, ...] = ()  # Kept from new work.
    is_of_node: bool = True  # False while only the cards are out.
    out_since: float | None = None
    drained: Drained | None = None
    is_counted: bool = False  # The breaker has let it pass, after the drain.
    attempts: tuple[Attempt, ...] = ()
    reboot_since: float = 0
    is_reboot_asked: bool = False
    gpu_settings: GpuSettings = field(default_factory=dict)  # To be put back after the reboot.
    tests: int = 0  # How many diagnostics it has started.
    diagnostic: int | None = None
    is_tested: bool = False
    ending: tuple[Progress, str] | None = None  # For the step `stop`.
    returns_at_stop: bool = False

    @property
    def reboot(self) -> Attempt | None:
        return next((each for each in self.attempts if each.remedy is Remedy.REBOOT), None)

    @property
    def is_of_checks(self) -> bool:
        return all(fault.is_check for fault in self.faults)


class Dismissal(NamedTuple):
    signature: Signature
    is_dry_run: bool


REPAIRS = Table[int, Workflow[Repair]]("repair", has_ids=True)
# The faults that a repair has ended on. They start no other until they have been seen gone.
DISMISSED = Document[frozenset[Dismissal]]("repair_dismissed", frozenset())
