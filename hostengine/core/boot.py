"""What the core stores for one boot, so that a restart of the engine keeps the GPUs' ids and what the kernel said."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from hostengine.core.messages import Identity


@dataclass(frozen=True)
class KnownGpu:
    id: int
    bus_id: str
    inode: int
    identity: Identity | None
    reason: str | None  # Why it is detached. None if it is attached.
    is_sick: bool = False


@dataclass(frozen=True)
class Ids:
    gpus: tuple[KnownGpu, ...] = ()
    reserved: Mapping[str, int] = field(default_factory=dict)  # By bus id, for the next card in that slot.
    given: int = 0  # No id under this one is given to another.


@dataclass(frozen=True)
class Boot:
    id: str = ""
    ids: Ids = Ids()
    taken: frozenset[str] = frozenset()  # The bus ids of the cards that have had a driver since the module was loaded.
    released: frozenset[str] = frozenset()  # The bus ids of the cards that a client has had unbound, until they bind.
    changing_driver: frozenset[str] = frozenset()  # Those of the cards on their way to vfio-pci, or back.
    fatal_line: str | None = None
    problems: frozenset[tuple[str, str | None]] = frozenset()  # Those open in the journal, by kind and slot.
    log_gaps: int = 0  # How often records of the kernel log were overwritten before they were read.
    log_gap_at: float | None = None  # The latest, in monotonic seconds.
    driver_new_at: float | None = None  # When it was last loaded, or attached on request. Likewise.
