"""The ways in which a GPU can lack a declared setting, and the incident for each."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from hostengine.core.entity import Entity
from hostengine.core.fields import Missing, named
from hostengine.core.messages import SettingValue
from hostengine.core.site import SETTING_AWAITS_RESET, SETTING_DRIFT, SETTING_REFUSED, SETTING_UNREAD, SETTINGS_PENDING
from hostengine.modules.config.settings import DEFAULT_CLOCKS, ECC, SETTINGS, agrees, as_text, current
from hostengine.rules import FAILURE, WARNING, Extent, Incident, Remedy

SM_CLOCK = named("SM_CLOCK")
CLOCK_SLACK_MHZ = 50  # The driver rounds a lock to one of the card's own steps.
_PASSING = (Missing.NO_SAMPLE, Missing.STALE)

_ACTIONS = {
    SETTING_DRIFT: "Find what changes it. `dcgmi_py config --enforce` makes it again, and so does `on_drift: undo`",
    SETTING_REFUSED: "Mend the cause that is named, or change `settings` in the configuration file, and reload it",
    SETTING_AWAITS_RESET: "Reset the GPU when it is idle, or reboot",
    SETTING_UNREAD: "`dcgmi_py config --get -v` shows what can be read. If this lasts, read the kernel log",
}


class Unmet(NamedTuple):
    rule: str
    detail: str  # What the GPU shows, or why it has refused.


def fields_to_watch(name: str) -> tuple[int, ...]:
    if name == "locked_clocks_mhz":
        return (SM_CLOCK,)
    return (*SETTINGS[name], ECC) if name == "ecc_mode" else SETTINGS[name]


def judge(name: str, wanted: Any, values: Mapping[int, Any], before: Unmet | None) -> Unmet | None:
    """A value that cannot be read clears nothing, and a refusal stands until the GPU has the setting."""
    if wanted == DEFAULT_CLOCKS:
        return before
    if name == "locked_clocks_mhz":
        return before or _above_lock(values[SM_CLOCK], wanted[1])
    found = current(name, values)
    if isinstance(found, Missing):
        return before or _unread(found)
    if not agrees(found, wanted):
        return before if before and before.rule == SETTING_REFUSED else Unmet(SETTING_DRIFT, as_text(found))
    if name == "ecc_mode" and isinstance(values[ECC], Missing):
        return before or _unread(values[ECC])
    if name == "ecc_mode" and values[ECC] != wanted:
        return Unmet(SETTING_AWAITS_RESET, as_text(bool(values[ECC])))
    return None


def _unread(reason: Missing) -> Unmet | None:
    return None if reason in _PASSING else Unmet(SETTING_UNREAD, reason)


def _above_lock(clock: int | Missing, highest: int) -> Unmet | None:
    """NVML cannot read a lock. Heat and power can hold a clock below one, but only its loss lets it rise above."""
    if isinstance(clock, Missing) or clock <= highest + CLOCK_SLACK_MHZ:
        return None
    return Unmet(SETTING_DRIFT, f"lost (the clock was at {clock} MHz)")


def incident_of(gpu: Entity, name: str, wanted: SettingValue, unmet: Unmet, is_failure: bool) -> Incident:
    declared = as_text(wanted)
    messages = {
        SETTING_DRIFT: f"{name} is {unmet.detail}, where {declared} is declared",
        SETTING_REFUSED: f"the declared {name} {declared} is not in force: {unmet.detail}",
        SETTING_AWAITS_RESET: f"{name} is {unmet.detail} until the next reset, where {declared} is declared",
        SETTING_UNREAD: f"the declared {name} {declared} cannot be checked: {unmet.detail}",
    }
    severity = FAILURE if is_failure else WARNING
    return Incident(
        entity=gpu,
        name=unmet.rule,
        subject=name,
        system="driver",
        severity=severity,
        remedy=Remedy.RESET if unmet.rule == SETTING_AWAITS_RESET else Remedy.NONE,
        evidence={"setting": name, "declared": declared},
        extent=Extent(severity, {"declared": declared}),
        message=messages[unmet.rule],
        action=_ACTIONS[unmet.rule],
        clears="when the GPU has what is declared",
    )


def pending_incident(gpu: Entity | None) -> Incident:
    """It is the node's while the driver is being attached."""
    return Incident(
        entity=gpu,
        name=SETTINGS_PENDING,
        system="driver",
        severity=WARNING,
        remedy=Remedy.NONE,
        evidence={},
        extent=Extent(WARNING, {}),
        is_quiet=True,
        message="the declared settings are not yet made",
        action="Wait a moment",
        clears="when each has been tried",
    )
