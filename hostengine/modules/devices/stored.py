"""What is stored of the operations that are not over, so that the next engine can finish them."""

from dataclasses import dataclass, replace

from hostengine.core.definitions import Definitions
from hostengine.core.documents import Document, Table
from hostengine.core.errors import Code
from hostengine.workflows.stored import Workflow

Membership = tuple[int, str]  # A group, and one of its members.


@dataclass(frozen=True)
class Reset:
    """A card whose reset has begun. It has yet to be bound, and to rejoin these groups."""

    uuid: str | None
    groups: tuple[int, ...]
    is_overdue: bool = False  # The reset has failed, or its engine has ended.

    @property
    def memberships(self) -> list[Membership]:
        return [(group, self.uuid) for group in self.groups if self.uuid]


@dataclass(frozen=True)
class HandedOver:
    """A card that was given to vfio-pci, until it is attached again: also by another program, or by a reboot."""

    uuid: str | None
    groups: tuple[int, ...]
    functions: tuple[str, ...] = ()  # The bus ids of its other functions that went with it.
    daemons: frozenset[str] = frozenset()  # These held it, and see it again only after a restart.
    had_pods: bool = False  # Likewise the GPU Operator's.
    links_up: int = 0

    @property
    def memberships(self) -> list[Membership]:
        return [(group, self.uuid) for group in self.groups if self.uuid]


@dataclass(frozen=True)
class Handover:
    """A request to move a card to vfio-pci, or back."""

    bus_id: str
    to_guest: bool
    wait_s: float  # For its holders.
    timeout_s: float  # For the move, and again for undoing it.
    force: bool
    driver_before: str | None = None
    functions: tuple[str, ...] = ()
    failure: str = ""  # Why it is being undone.
    refused_with: Code | None = None  # It ended before anything was changed.

    @property
    def title(self) -> str:
        return f"the {'hand-over' if self.to_guest else 'taking back'} of {self.bus_id}"


@dataclass(frozen=True)
class Stopped:
    """What the engine has stopped, or is about to, and has yet to start again."""

    services: frozenset[str] = frozenset()  # The names of daemons.
    persistent: frozenset[str] = frozenset()  # The bus ids of the GPUs that were in persistence mode.
    owes_reset: bool = False  # Once Fabric Manager has stopped, all GPUs must be reset before it starts.
    lasts_for_detach: bool = False  # Nothing starts by itself while the driver is detached.
    has_manager_stopped: bool = False  # If it runs after that, someone else has started it.


STOPPED = Document[Stopped]("stopped_daemons", Stopped(), ends_with_boot=True)
PODS_PAUSED = Document[bool]("paused_pods", False)  # The node's labels do that, and they outlast a reboot.
FABRIC_LACKS_RESET = Document[bool]("fabric_lacks_reset", False, ends_with_boot=True)  # The owed one has failed.
RESETS = Table[str, Reset]("reset", format_1_key="resets")  # By bus id.
HANDED_OVER = Table[str, HandedOver]("handed_over")  # By bus id.
HANDOVERS = Table[int, Workflow[Handover]]("handover", has_ids=True)
# Each is put back when its member returns.
AWAITED_MEMBERSHIPS = Document[frozenset[Membership]]("awaited_memberships", frozenset(), ends_with_boot=True)


def is_persistence_paused(definitions: Definitions, bus_id: str) -> bool:
    """The engine has turned persistence mode off, and will turn it on again."""
    return bus_id in definitions.value(STOPPED).persistent


def is_resetting(definitions: Definitions, bus_id: str) -> bool:
    """Or is handed over, which the card returns from in the same way."""
    return bus_id in definitions.rows(RESETS) or bus_id in definitions.rows(HANDED_OVER)


def with_stopped(old: Definitions, more: Stopped) -> Definitions:
    """Always a new object. That is written, which shows that the disk takes writes."""
    stopped = old.value(STOPPED)
    both = Stopped(
        stopped.services | more.services,
        stopped.persistent | more.persistent,
        stopped.owes_reset or more.owes_reset,
        stopped.lasts_for_detach or more.lasts_for_detach,
        stopped.has_manager_stopped,
    )
    return replace(old.with_value(STOPPED, both))
