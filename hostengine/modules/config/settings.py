"""The settings: how each is read, compared and checked."""

from collections.abc import Iterable, Mapping
from typing import Any

from hostengine.core import occupancy
from hostengine.core.errors import Code, Refusal, require_range
from hostengine.core.fields import Missing, Value, named
from hostengine.core.inventory import Gpu
from hostengine.core.messages import SettingValue

Settings = dict[str, SettingValue]

# In the order in which they are applied, with the fields that show them.
# NVML cannot tell whether the clocks are locked.
SETTINGS = {
    "persistence_mode": (named("PERSISTENCE_MODE"),),
    "ecc_mode": (named("ECC_PENDING"),),
    "power_limit_w": (named("POWER_MGMT_LIMIT"),),
    "application_clocks_mhz": (named("APP_MEM_CLOCK"), named("APP_SM_CLOCK")),
    "compute_mode": (named("COMPUTE_MODE"),),
    "locked_clocks_mhz": (),
}
COMPUTE_MODES = ("default", "prohibited", "exclusive_process")
DEFAULT_CLOCKS = (0, 0)
MIN_POWER = named("POWER_MGMT_LIMIT_MIN")
MAX_POWER = named("POWER_MGMT_LIMIT_MAX")
CLOCK_PAIRS = named("SUPPORTED_CLOCKS")
MAX_CLOCK = named("MAX_SM_CLOCK")
# The fields that a new value is checked against.
LIMITS = {
    "power_limit_w": (MIN_POWER, MAX_POWER),
    "locked_clocks_mhz": (MAX_CLOCK,),
    "application_clocks_mhz": (CLOCK_PAIRS,),
}
ECC = named("ECC_MODE")
PERSISTENCE = named("PERSISTENCE_MODE")
SHOWN = (*(field for fields in SETTINGS.values() for field in fields), ECC)
DRIFT_INTERVAL_S = 2

CODES = {Missing.NO_PERMISSION: Code.NO_PERMISSION, Missing.NOT_SUPPORTED: Code.NOT_SUPPORTED}


def current(name: str, values: Mapping[int, Value]) -> SettingValue | Missing:
    if not SETTINGS[name]:
        return Missing.NOT_SUPPORTED
    if reason := _first_missing(SETTINGS[name], values):
        return reason
    found: list[Any] = [values[field] for field in SETTINGS[name]]
    if name == "compute_mode":
        return COMPUTE_MODES[int(found[0])]
    if name in ("ecc_mode", "persistence_mode"):
        return bool(found[0])
    return (found[0], found[1]) if len(found) == 2 else float(found[0])


def agrees(found: SettingValue, wanted: SettingValue) -> bool:
    if isinstance(found, float) and isinstance(wanted, int | float):
        return abs(found - wanted) < 0.5
    return found == wanted


def as_text(value: SettingValue) -> str:
    if isinstance(value, tuple):
        return f"{value[0]},{value[1]}"
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value:g}" if isinstance(value, float) else str(value)


def fields_to_check(settings: Settings) -> list[int]:
    """The pairs of clocks take many calls, so they are read only if they are needed."""
    fields = [*SHOWN, MIN_POWER, MAX_POWER, MAX_CLOCK]
    if settings.keys() & {"application_clocks_mhz", "locked_clocks_mhz"}:
        fields.append(CLOCK_PAIRS)
    if "persistence_mode" in settings:
        fields += [occupancy.CPU_LINKS, occupancy.SHARED]
    return fields


def check(gpu: Gpu, name: str, value: Any, values: Mapping[int, Any]) -> None:
    if name == "persistence_mode":
        _check_persistence(gpu, value, values)
    if reason := _first_missing((*SETTINGS[name], *LIMITS.get(name, ())), values):
        message = f"cannot set {name} on GPU {gpu.id}: {reason.replace('_', ' ')}"
        raise Refusal(CODES.get(reason, Code.CONFIG_FAILED), message)
    what = f"{name} on GPU {gpu.id}"
    if name == "power_limit_w":
        require_range(what, value, values[MIN_POWER], values[MAX_POWER])
    elif name == "locked_clocks_mhz" and value != DEFAULT_CLOCKS:
        lowest = min((sm for _, sm in _pairs(values)), default=1)
        require_range(f"the highest of {what}", value[1], lowest, values[MAX_CLOCK])
        if value[0] > value[1]:
            raise Refusal(Code.INVALID, f"{name} must have the lowest clock first, not {as_text(value)}")
    elif name == "application_clocks_mhz" and value != DEFAULT_CLOCKS:
        pairs = _pairs(values)
        if value not in pairs:
            nearest = sorted(pairs, key=lambda pair: (abs(pair[0] - value[0]), abs(pair[1] - value[1])))[:3]
            examples = " or ".join(f"{memory},{sm}" for memory, sm in nearest)
            offer = f"such as {examples}, or 0,0 for the default"
            raise Refusal(Code.INVALID, f"{what} must be a pair that `dcgmi_py discovery -i c` lists, {offer}")


def _check_persistence(gpu: Gpu, is_on: bool, values: Mapping[int, Value]) -> None:
    what = f"cannot set persistence_mode on GPU {gpu.id}"
    if values[PERSISTENCE] is Missing.NO_PERMISSION:
        cause = "the engine cannot reach nvidia-persistenced's socket: it must run as root, and see the host's /run"
        raise Refusal(Code.NO_PERMISSION, f"{what}: {cause}")
    if not is_on and occupancy.is_joined_to_cpu(values):  # NVML's handle of such a GPU would no longer be valid.
        raise Refusal(Code.NOT_SUPPORTED, f"{what}: it must stay on, as the host uses this GPU's memory")


def _first_missing(fields: Iterable[int], values: Mapping[int, Value]) -> Missing | None:
    for field in fields:
        value = values[field]
        if isinstance(value, Missing):
            return value
    return None


def _pairs(values: Mapping[int, Any]) -> list[tuple[int, ...]]:
    listed = "" if isinstance(values[CLOCK_PAIRS], Missing) else values[CLOCK_PAIRS]
    return [tuple(map(int, pair.split(","))) for pair in listed.split()]
