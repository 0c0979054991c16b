"""What the configuration file says of health: what the node should have, and what is to be ignored."""

from collections.abc import Mapping
from typing import NamedTuple

# The incidents of declared settings. All but the first have the setting as their subject.
SETTINGS_PENDING = "settings_pending"
SETTING_DRIFT = "setting_drift"
SETTING_REFUSED = "setting_refused"
SETTING_AWAITS_RESET = "setting_awaits_reset"
SETTING_UNREAD = "setting_unread"
UNMET_SETTINGS = (SETTING_DRIFT, SETTING_REFUSED, SETTING_AWAITS_RESET, SETTING_UNREAD)
SETTING_NAMES = (
    "persistence_mode", "ecc_mode", "power_limit_w", "application_clocks_mhz", "compute_mode", "locked_clocks_mhz",
)  # fmt: skip

Wanted = float | tuple[str, ...]  # The least number, or the texts of which one will do.


class Expected(NamedTuple):
    """Of one kind of entity."""

    at_least: int
    values: Mapping[str, Wanted]
    named: Mapping[str, Mapping[str, Wanted]]  # By the key of each that must be there: its values, where they differ.


class Ignored(NamedTuple):
    rule: str
    entities: tuple[str, ...] | None = None  # Their names. None for everywhere.


class ConfigStatus(NamedTuple):
    """Of the latest reload."""

    was_refused: bool = False
    needs_restart: tuple[str, ...] = ()  # The keys of the file.
