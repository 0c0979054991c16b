"""Who is charged, and with what."""

from dataclasses import dataclass
from hashlib import sha256
from typing import NamedTuple

KEYS = ("user", "job", "container", "pod", "namespace")  # What a report can go by.
NO_UID = -1
NAME_BYTES = 160

# The rows that stand for no one name. No name starts with a bracket: see `stored_name`.
IDLE = "(idle)"
SYSTEM = "(system)"  # The engine's diagnostics.
UNKNOWN = "(unknown)"  # Processes that cannot be seen.
NONE = "(none)"  # Tenants without such a name, as a process outside any job.
OTHER = "(other)"  # Names that were merged, or that the reader may not see.
GAP = "(gap"  # The start of its key, which goes on with the reason.


class Account(NamedTuple):
    """Processes that agree in all of this are one tenant."""

    user: str = NONE
    job: str = NONE
    container: str = NONE
    pod: str = NONE
    namespace: str = NONE
    uid: int = NO_UID


@dataclass(slots=True)
class Usage:
    """A figure that could not be measured adds nothing, and the seconds that lack it are counted instead."""

    seconds: float = 0
    busy_seconds: float = 0
    energy_j: float = 0
    seconds_without_busy: float = 0
    seconds_without_energy: float = 0
    busy_reason: str = ""
    energy_reason: str = ""

    @property
    def measured_busy_seconds(self) -> float | None:
        return _measured(self.busy_seconds, self.seconds - self.seconds_without_busy)

    @property
    def measured_energy_j(self) -> float | None:
        return _measured(self.energy_j, self.seconds - self.seconds_without_energy)

    def add(self, other: "Usage", share: float = 1) -> None:
        self.seconds += other.seconds * share
        self.busy_seconds += other.busy_seconds * share
        self.energy_j += other.energy_j * share
        self.seconds_without_busy += other.seconds_without_busy * share
        self.seconds_without_energy += other.seconds_without_energy * share
        self.busy_reason = other.busy_reason or self.busy_reason
        self.energy_reason = other.energy_reason or self.energy_reason


@dataclass(slots=True)
class Entry:
    """Usage between two Unix times."""

    first: float
    last: float
    usage: Usage

    def add(self, other: "Entry") -> None:
        self.first = min(self.first, other.first)
        self.last = max(self.last, other.last)
        self.usage.add(other.usage)


def nobody(key: str) -> Account:
    """An account that has the same key in every report."""
    return Account(key, key, key, key, key)


def gap(reason: str) -> Account:
    return nobody(f"{GAP}: {reason})")


def kind_of(key: str) -> str:
    if key.startswith(GAP):
        return "gap"
    return key.strip("()") if key.startswith("(") else "tenant"


def stored_name(name: str | None) -> str:
    """Printable, bounded, and unlike the keys above. Names that differ stay different."""
    if not name:
        return NONE
    if not name.isprintable() or "\\" in name:
        name = name.encode("unicode_escape").decode()
    if name.startswith("("):
        name = f"\\{name}"
    encoded = name.encode()
    if len(encoded) <= NAME_BYTES:
        return name
    digest = sha256(encoded).hexdigest()[:12]
    return f"{encoded[: NAME_BYTES - 13].decode(errors='ignore')}~{digest}"


def _measured(value: float, measured_s: float) -> float | None:
    return round(value, 3) if value or measured_s > 1e-6 else None
