"""What is stored of the operations that are not over, so that the next engine can finish them."""

from dataclasses import dataclass

from hostengine.core.definitions import Definitions
from hostengine.core.documents import Document, Table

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
# Each is put back when its member returns.
AWAITED_MEMBERSHIPS = Document[frozenset[Membership]]("awaited_memberships", frozenset(), ends_with_boot=True)


def is_persistence_paused(definitions: Definitions, bus_id: str) -> bool:
    """The engine has turned persistence mode off, and will turn it on again."""
    return bus_id in definitions.value(STOPPED).persistent


def is_resetting(definitions: Definitions, bus_id: str) -> bool:
    return bus_id in definitions.rows(RESETS)
