"""How far a repair may go, and what the site has chosen."""

from dataclasses import dataclass
from enum import StrEnum

MOST_REPAIRS = 50  # For `max_repairs`.


class Level(StrEnum):
    """Each includes those before it."""

    OFF = "off"
    DRY_RUN = "dry-run"
    DRAIN = "drain"
    RESET = "reset"
    REBOOT = "reboot"

    def includes(self, other: "Level") -> bool:
        order = list(Level)
        return order.index(self) >= order.index(other)


@dataclass(frozen=True)
class RepairSettings:
    evict_after_s: float | None = None  # From the drain. None lets running work end by itself.
    isolate_gpus: bool = False
    repair_warnings: bool = False
    diagnostic_level: int = 2
    max_repairs: int = 2  # Within the window. The next one waits for a person.
    window_days: float = 7
    breaker_percent: float = 25
    reboot_timeout_s: float = 6 * 3600  # kured looks once an hour, and reboots one node at a time.
    settle_s: float = 10  # How long the node must have been free of its faults before it returns.
    recovery_timeout_s: float = 600  # How long the faults may take to go, after a remedy.
