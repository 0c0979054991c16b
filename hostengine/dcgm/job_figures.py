"""A job's or a process's figures, in the members that DCGM's structs for both have. What is missing is a blank."""

from collections.abc import Sequence

from dcgmi_py import types
from hostengine.dcgm.incidents import RESULTS, SYSTEMS
from hostengine.dcgm.layouts import Struct
from hostengine.dcgm.members import fill
from hostengine.dcgm.values import FP64_BLANK, INT32_BLANK, INT64_BLANK, blank_of, microseconds

RANGES = {
    "power_w": ("powerUsage", FP64_BLANK),
    "pcie_rx_bytes_s": ("pcieRxBandwidth", INT64_BLANK),
    "pcie_tx_bytes_s": ("pcieTxBandwidth", INT64_BLANK),
    "sm_percent": ("smUtilization", INT32_BLANK),
    "memory_percent": ("memoryUtilization", INT32_BLANK),
    "sm_clock_mhz": ("smClock", INT32_BLANK),
    "memory_clock_mhz": ("memoryClock", INT32_BLANK),
}
ERRORS = {
    "single_bit_ecc": ("eccSingleBit", INT32_BLANK),
    "double_bit_ecc": ("eccDoubleBit", INT32_BLANK),
    "pcie_replays": ("pcieReplays", INT64_BLANK),
}
THROTTLES = {
    "power": "powerViolationTime",
    "thermal": "thermalViolationTime",
    "reliability": "reliabilityViolationTime",
    "board_limit": "boardLimitViolationTime",
    "low_util": "lowUtilizationTime",
    "sync_boost": "syncBoostTime",
}
MIB = 2**20


def write_figures(info: Struct, job: types.Job, figures: types.Figures, xids: Sequence[types.JobXid]) -> None:
    missing = figures["missing"]
    info.startTime = microseconds(job["start"])
    info.endTime = microseconds(job["start"] + job["duration_s"])
    info.energyConsumed = or_blank(figures["energy_j"], INT64_BLANK, missing.get("energy_j"), scale=1000)
    memory = figures["gauges"]["memory_used_mib"]
    peak_mib = memory["max"] if memory else None
    info.maxGpuMemoryUsed = or_blank(peak_mib, INT64_BLANK, missing.get("memory_used_mib"), scale=MIB)
    for name, (member, blank) in RANGES.items():
        found = figures["gauges"][name]
        parts = (found["min"], found["max"], found["mean"]) if found else (None, None, None)
        if hasattr(info, member):  # A process has no power.
            setattr(info, member, tuple(or_blank(part, blank, missing.get(name)) for part in parts))
    for name, (member, blank) in ERRORS.items():
        setattr(info, member, or_blank(figures["errors"][name], blank, missing.get(name)))
    one_percent_us = microseconds(job["duration_s"]) / 100
    for name, member in THROTTLES.items():
        reason = missing.get(f"throttled_percent.{name}")
        setattr(info, member, or_blank(figures["throttled_percent"][name], INT64_BLANK, reason, one_percent_us))
    _write_xids(info, sum(figures["xids"].values()), xids)
    _write_health(info, figures["health"])


def or_blank(value: float | None, blank: float, reason: str | None = None, scale: float = 1) -> float:
    """The type of `blank` is that of the result. A value that is too large stays just under the blanks."""
    if value is None:
        return blank + blank_of(reason)
    scaled = value * scale
    return min(round(scaled) if isinstance(blank, int) else scaled, blank - 1)


def _write_xids(info: Struct, count: int, first: Sequence[types.JobXid]) -> None:
    """Clients read a time for each that is counted, so the count ends where the room for times does."""
    times = sorted(microseconds(xid["time"]) for xid in first)
    times += times[-1:] * min(count - len(times), len(info.xidCriticalErrorsTs))  # One entry can stand for a burst.
    info.numXidCriticalErrors = fill(info.xidCriticalErrorsTs, times[: len(info.xidCriticalErrorsTs)])


def _write_health(info: Struct, health: dict[str, str] | None) -> None:
    if health is None:  # Nothing was judged, which is no pass.
        info.overallHealth = INT32_BLANK
        return
    info.overallHealth = max((RESULTS[severity] for severity in health.values()), default=RESULTS["healthy"])
    systems = [(SYSTEMS[system], RESULTS[severity]) for system, severity in health.items() if system in SYSTEMS]
    info.incidentCount = fill(info.systems, systems)
