"""The rules. Each is one function, with what to do about it and when it clears. The limits are DCGM's."""

from collections.abc import Callable, Collection, Iterable
from math import ceil
from typing import NamedTuple

from hostengine.core.fields import Missing, named
from hostengine.core.records import LINKS
from hostengine.modules.health.evidence import WINDOW_S, Evidence, NoValue

SYSTEMS = ("pcie", "nvlink", "memory", "inforom", "thermal", "power", "driver")
WARNING, FAILURE = "warning", "failure"
HOLD_S = 600  # A burst of link errors must outlast the time between two checks by a scheduler.

RESET = "Drain the GPU and reset it"
IDLE_RESET = "Reset the GPU when it is next idle"
SERVICE = "Take the GPU out of use and have it serviced"
COOLING = "Check the fans, the airflow and the inlet temperature"
AT_RESET = "when a reset of the GPU has cleared the value"
NEVER = "only with another card, as the value lasts for this one's life: acknowledge it to keep using the GPU"
WHEN_QUIET = "when the counter has been quiet for a minute, or for two intervals if that is longer"
AFTER_HOLD = f"{HOLD_S // 60} minutes after the counters have become quiet"
AFTER_A_MINUTE = "a minute after it was last seen"  # For what comes and goes by the second.
WHEN_GONE = "as soon as that is no longer so"


class Verdict(NamedTuple):
    severity: str
    message: str
    action: str


class Rule(NamedTuple):
    name: str
    system: str
    fields: tuple[int, ...]
    judge: Callable[[Evidence], Verdict | None]
    clears: str
    counts: bool  # Other evidence is a new fault, which an acknowledgement does not cover.
    code: str  # DCGM's name for what it finds, after DCGM_FR_.
    error_id: int | None  # DCGM's number for it, in a diagnostic. By default that of the system.

    @property
    def hold_s(self) -> float:
        return {AFTER_HOLD: HOLD_S, AFTER_A_MINUTE: 60}.get(self.clears, 0)


RULES: list[Rule] = []
COUNTERS: dict[str, set[int]] = {}  # By system: the fields that are judged by their rise.
Judge = Callable[[Evidence], Verdict | None]


def rule(
    system: str,
    fields: Iterable[int],
    clears: str,
    *,
    rising: Collection[int] = (),
    counts: bool = True,
    code: str = "UNKNOWN",
    error_id: int | None = None,
) -> Callable[[Judge], Judge]:
    """The function may read `fields`, and the rise of those in `rising`. Its docstring goes into the reference."""

    def register(judge: Judge) -> Judge:
        RULES.append(Rule(judge.__name__, system, (*rising, *fields), judge, clears, counts, code, error_id))
        COUNTERS.setdefault(system, set()).update(rising)
        return judge

    return register


def _all(prefix: str, names: str) -> tuple[int, ...]:
    return tuple(named(prefix + name) for name in names.split())


REPLAYS, GENERATION, WIDTH = _all("PCIE_", "REPLAY_TOTAL MAX_LINK_GEN LINK_WIDTH")
DOUBLE_BIT, UNREPAIRABLE, SRAM, INFOROM = _all("", "ECC_DBE_VOL_TOTAL MEMORY_UNREPAIRABLE SRAM_EXCEEDED INFOROM_VALID")
RETIRED_SBE, RETIRED_DBE, RETIRING = _all("RETIRED_", "SBE DBE PENDING")
REMAPPED, REMAP_FAILED, REMAPPING = _all("ROW_REMAP_", "UNCORRECTABLE_TOTAL FAILED PENDING")
TEMP, MAX_TEMP, SLOWDOWN_TEMP, MARGIN = _all("", "GPU_TEMP GPU_MAX_OP_TEMP SLOWDOWN_TEMP GPU_TEMP_LIMIT")
MEMORY_TEMP, MAX_MEMORY_TEMP, THROTTLED_NS = _all("", "MEMORY_TEMP MEM_MAX_OP_TEMP THERMAL_VIOLATION")
POWER, CLOCK_EVENTS, RECOVERY, MIG = _all("", "POWER_USAGE CLOCKS_EVENT_REASONS GPU_RECOVERY_ACTION MIG_MODE")
FABRIC_STATE, FABRIC_HEALTH = _all("FABRIC_", "MANAGER_STATUS HEALTH_MASK")
EFFECTIVE_BER, SYMBOL_BER = _all("NVLINK_", "EFFECTIVE_BER_RATIO SYMBOL_BER_RATIO")
LINK_CRC = _all("NVLINK_", "CRC_FLIT_ERROR_TOTAL CRC_DATA_ERROR_TOTAL CRC_ERROR_TOTAL")
LINK_RECOVERIES = _all("NVLINK_", "RECOVERY_SUCCESSFUL_TOTAL RECOVERY_EVENT_TOTAL")
LINK_ERRORS = _all(
    "NVLINK_",
    """REPLAY_ERROR_TOTAL RECOVERY_ERROR_TOTAL REPLAY_TOTAL RECOVERY_TOTAL RECOVERY_FAILED_TOTAL ECC_ERROR_TOTAL
    RX_PACKET_MALFORMED_TOTAL RX_PACKET_DROPPED_TOTAL RX_ERROR_TOTAL RX_REMOTE_ERROR_TOTAL RX_GENERAL_ERROR_TOTAL
    RX_SYMBOL_ERROR_TOTAL INTEGRITY_ERROR_TOTAL EFFECTIVE_ERROR_TOTAL""",
)

GIGATRANSFERS = (2.5, 5, 8, 16, 32, 64)  # A second, by PCIe generation.
HW_SLOWDOWN, SW_THERMAL, HW_THERMAL, POWER_BRAKE = 0x8, 0x20, 0x40, 0x80


def _if(condition: object, severity: str, message: str, action: str) -> Verdict | None:
    return Verdict(severity, message, action) if condition else None


def _lately(e: Evidence, amount: float, what: str) -> str:
    return f"{amount:.0f} {what} in the last {e.past.window_s:.0f} s"


@rule("pcie", (GENERATION, WIDTH), WHEN_QUIET, rising=[REPLAYS], code="PCI_REPLAY_RATE")
def pcie_replays(e: Evidence) -> Verdict | None:
    """A warning if replays rise by more than 0.06 x GT/s x lanes a minute: 31 at Gen5 x16."""
    # By the highest generation: an idle link drops to the lowest, where a busy minute's replays would be too many.
    speed = GIGATRANSFERS[min(int(e[GENERATION]), len(GIGATRANSFERS)) - 1]
    limit, replays = ceil(0.06 * speed * e[WIDTH]) * e.past.window_s / WINDOW_S, e.rise([REPLAYS])
    message = f"{_lately(e, replays, 'PCIe replays')}, where {limit:.0f} are tolerated"
    return _if(replays > limit, WARNING, message, "Reseat the card and check its riser, if this goes on")


@rule("memory", [DOUBLE_BIT], AT_RESET, code="VOLATILE_DBE_DETECTED", error_id=4)
def double_bit_ecc(e: Evidence) -> Verdict | None:
    """A failure if there is an uncorrected ECC error."""
    return _if(e[DOUBLE_BIT], FAILURE, f"uncorrected ECC errors since the last reset: {e[DOUBLE_BIT]}", RESET)


@rule("memory", (RETIRED_SBE, RETIRED_DBE), NEVER, code="RETIRED_PAGES_LIMIT", error_id=7)
def retired_pages(e: Evidence) -> Verdict | None:
    """A failure if 63 pages are retired, or 16 after uncorrected errors."""
    pages = e.total([RETIRED_SBE, RETIRED_DBE])
    message = f"{pages} memory pages are retired, {e[RETIRED_DBE]} of them after uncorrected errors"
    return _if(pages >= 63 or e[RETIRED_DBE] > 15, FAILURE, message, SERVICE)


@rule("memory", (RETIRING, REMAPPING), AT_RESET, code="PENDING_PAGE_RETIREMENTS", error_id=85)
def repair_pending(e: Evidence) -> Verdict | None:
    """A warning if a page or a row waits to be replaced."""
    message = "bad memory waits for a reset to be remapped or retired"
    return _if(e.total([RETIRING, REMAPPING]), WARNING, message, IDLE_RESET)


@rule("memory", [REMAP_FAILED], NEVER, code="ROW_REMAP_FAILURE", error_id=80)
def row_remap_failed(e: Evidence) -> Verdict | None:
    """A failure if the driver could not remap a row."""
    return _if(e[REMAP_FAILED], FAILURE, "a bad row of memory could not be remapped", SERVICE)


@rule("memory", [REMAPPED], NEVER, code="UNCORRECTABLE_ROW_REMAP_LIMIT", error_id=132)
def remapped_rows(e: Evidence) -> Verdict | None:
    """A warning if 512 rows are remapped after uncorrected errors."""
    message = f"{e[REMAPPED]} rows of memory were remapped after uncorrected errors"
    return _if(e[REMAPPED] >= 512, WARNING, message, "Plan to have the GPU serviced")


@rule("memory", [UNREPAIRABLE], NEVER, code="FAULTY_MEMORY", error_id=52)
def unrepairable_memory(e: Evidence) -> Verdict | None:
    """A failure if the driver says that memory cannot be repaired."""
    return _if(e[UNREPAIRABLE], FAILURE, "memory has a fault that cannot be repaired", SERVICE)


@rule("memory", [SRAM], NEVER, code="SRAM_THRESHOLD", error_id=118)
def sram_errors(e: Evidence) -> Verdict | None:
    """A warning if SRAM errors are over the driver's threshold."""
    return _if(e[SRAM], WARNING, "uncorrected SRAM errors are over the driver's threshold", SERVICE)


@rule("inforom", [INFOROM], "when the InfoROM passes its hourly check", code="CORRUPT_INFOROM", error_id=9)
def inforom_corrupt(e: Evidence) -> Verdict | None:
    """A warning if the InfoROM fails its checksum."""
    return _if(not e[INFOROM], WARNING, "the InfoROM fails its checksum", "Have the vendor flash the InfoROM again")


@rule("thermal", (TEMP, MAX_TEMP, MARGIN), WHEN_GONE, counts=False, code="TEMP_VIOLATION")
def gpu_hot(e: Evidence) -> Verdict | None:
    """A warning if the GPU is over its operating temperature."""
    if e.values[MAX_TEMP] is Missing.NOT_SUPPORTED:  # From Ada on, NVML may give only the distance to the limit.
        return _if(e[MARGIN] < 0, WARNING, f"the GPU is {-e[MARGIN]} C over its operating limit", COOLING)
    message = f"the GPU is at {e[TEMP]} C, over its operating limit of {e[MAX_TEMP]} C"
    return _if(e[TEMP] > e[MAX_TEMP], WARNING, message, COOLING)


@rule("thermal", (TEMP, SLOWDOWN_TEMP), WHEN_GONE, counts=False, code="TEMP_VIOLATION")
def gpu_overheated(e: Evidence) -> Verdict | None:
    """A failure if the GPU has reached its slowdown temperature."""
    message = f"the GPU is at {e[TEMP]} C, and the hardware slows it from {e[SLOWDOWN_TEMP]} C on"
    return _if(e[TEMP] >= e[SLOWDOWN_TEMP], FAILURE, message, f"Take the load off it. {COOLING}")


@rule("thermal", (MAX_MEMORY_TEMP, MEMORY_TEMP), WHEN_GONE, counts=False, code="TEMP_VIOLATION")
def memory_hot(e: Evidence) -> Verdict | None:
    """A warning if the memory is over its operating temperature."""
    limit = e[MAX_MEMORY_TEMP]
    message = f"the memory is at {e[MEMORY_TEMP]} C, over its operating limit of {limit} C"
    return _if(e[MEMORY_TEMP] > limit, WARNING, message, COOLING)


@rule("thermal", (), WHEN_QUIET, rising=[THROTTLED_NS], counts=False, code="CLOCKS_EVENT_THERMAL")
def thermal_throttling(e: Evidence) -> Verdict | None:
    """A warning if heat has held the clocks down lately."""
    throttled_ms = e.rise([THROTTLED_NS]) / 1e6
    return _if(throttled_ms, WARNING, f"heat held the clocks down for {_lately(e, ceil(throttled_ms), 'ms')}", COOLING)


@rule("thermal", [CLOCK_EVENTS], AFTER_A_MINUTE, counts=False, code="CLOCKS_EVENT_THERMAL")
def thermal_slowdown(e: Evidence) -> Verdict | None:
    """A warning if heat holds the clocks down now."""
    return _if(int(e[CLOCK_EVENTS]) & (SW_THERMAL | HW_THERMAL), WARNING, "heat is holding the clocks down", COOLING)


@rule("power", (POWER, CLOCK_EVENTS), AFTER_A_MINUTE, counts=False, code="CLOCKS_EVENT_POWER")
def power_brake(e: Evidence) -> Verdict | None:
    """A warning if the hardware has cut the clocks. The power cap is left out: a busy GPU is meant to reach it."""
    events = int(e.total([POWER, CLOCK_EVENTS]) and e[CLOCK_EVENTS])  # An unreadable draw is missing data too.
    is_braked = events & POWER_BRAKE or (events & HW_SLOWDOWN and not events & HW_THERMAL)
    message = "the hardware has cut the clocks, on a signal from the power supply or for a surge"
    return _if(is_braked, WARNING, message, "Check the power supplies and the GPU's power cables")


_RECOVERIES = {
    1: (FAILURE, "a reset of the GPU", RESET),
    2: (FAILURE, "a reboot of the node", "Drain the node and reboot it"),
    3: (WARNING, "an end to peer-to-peer traffic", "Stop the jobs that use this GPU's peers, and check again"),
    4: (FAILURE, "a drain and a reset of the GPU", RESET),
    5: (FAILURE, "a recovery of the IMEX domain", "Drain the node, and restart the domain's IMEX daemons"),
    6: (FAILURE, "a reset of the GPU's PCIe bus", "Drain the GPU and run `nvidia-smi -r bus` on it"),
    7: (FAILURE, "a reboot of the whole system", "Drain the system and reboot it"),
}


@rule("driver", [RECOVERY], "when the driver no longer asks for it", error_id=125)
def recovery_action(e: Evidence) -> Verdict | None:
    """A failure if the driver asks for a reset, a reboot or the like. A warning if only for an end to peer traffic."""
    unknown = (FAILURE, f"recovery action {e[RECOVERY]}", "Drain the GPU, and do what `nvidia-smi -q` names")
    severity, what, action = _RECOVERIES.get(int(e[RECOVERY]), unknown)
    return _if(e[RECOVERY], severity, f"the driver asks for {what}", action)


CHECK_LINKS = "`dcgmi_py nvlink -e` shows the link. Reset the GPU, and have the link serviced if this returns"


@rule("nvlink", (), AFTER_HOLD, rising=LINK_CRC, code="NVLINK_ERROR_THRESHOLD")
def nvlink_crc(e: Evidence) -> Verdict | None:
    """A warning if CRC errors rise, and a failure from 100 a second."""
    errors = e.rise(LINK_CRC)
    severity = FAILURE if errors / e.past.window_s >= 100 else WARNING
    return _if(errors, severity, _lately(e, errors, "NVLink CRC errors"), CHECK_LINKS)


@rule("nvlink", (), AFTER_HOLD, rising=LINK_ERRORS, code="NVLINK_ERROR_CRITICAL")
def nvlink_errors(e: Evidence) -> Verdict | None:
    """A failure if replays or other errors rise."""
    errors = e.rise(LINK_ERRORS)
    return _if(errors, FAILURE, _lately(e, errors, "NVLink errors"), CHECK_LINKS)


@rule("nvlink", (), AFTER_HOLD, rising=LINK_RECOVERIES, code="NVLINK_ERROR_CRITICAL")
def nvlink_recoveries(e: Evidence) -> Verdict | None:
    """A warning if a link was recovered."""
    return _if(e.rise(LINK_RECOVERIES), WARNING, "an NVLink had to be recovered", CHECK_LINKS)


@rule("nvlink", (EFFECTIVE_BER, SYMBOL_BER), WHEN_GONE, counts=False, code="NVLINK_EFFECTIVE_BER_THRESHOLD")
def nvlink_error_ratio(e: Evidence) -> Verdict | None:
    """A failure if the symbol or the effective error ratio is over 1e-12."""
    ratio = e.highest([EFFECTIVE_BER, SYMBOL_BER])
    return _if(ratio > 1e-12, FAILURE, f"the NVLink error ratio is {ratio:.1e}, over 1e-12", CHECK_LINKS)


@rule("nvlink", (LINKS.id, MIG), "when the links are up again", code="NVLINK_DOWN", error_id=14)
def nvlink_down(e: Evidence) -> Verdict | None:
    """A failure if a link is down that was up, or goes to an NVSwitch. A warning beside direct links that are up."""
    links = e.links
    if any(link.is_up is None for link in links):
        e.gaps[LINKS.id] = Missing.FAILED
    # MIG turns the links off, and a card without a bridge has every link down for good.
    if e.values[MIG] == 1 or not (e.past.has_switches or e.past.links_seen_up or any(link.is_up for link in links)):
        e.gaps.setdefault(LINKS.id, Missing.NOT_SUPPORTED)
        raise NoValue
    down = [link.number for link in links if link.is_up is False]
    e.read["links_down"] = numbers = ", ".join(map(str, down))
    is_needed = (
        e.past.links_seen_up.intersection(down) or e.past.has_switches or any(link.is_switched for link in links)
    )
    action = "Reset the GPU. If the link stays down, check its bridge or the baseboard, and Fabric Manager's log"
    return _if(down, FAILURE if is_needed else WARNING, f"these NVLinks are down: {numbers}", action)


CHECK_FABRIC = "Check that Fabric Manager runs at the driver's version, and read its log"
_REGISTRATIONS = {1: (FAILURE, "has not started"), 2: (WARNING, "is still under way")}
_FABRIC_FAULTS = {0: "reduced bandwidth", 2: "a route in recovery", 4: "an unhealthy route", 6: "a timeout in recovery"}


@rule("nvlink", (FABRIC_STATE, FABRIC_HEALTH), WHEN_GONE, code="FABRIC_PROBE_STATE", error_id=112)
def nvlink_fabric(e: Evidence) -> Verdict | None:
    """A failure if the GPU is not registered with the fabric, or that reports a fault. A warning while it registers."""
    if (state := int(e[FABRIC_STATE])) not in (0, 3):
        severity, outcome = _REGISTRATIONS.get(state, (FAILURE, "has failed"))
        return Verdict(severity, f"the GPU's registration with the NVLink fabric {outcome}", CHECK_FABRIC)
    mask = int(e[FABRIC_HEALTH])
    faults = [fault for shift, fault in _FABRIC_FAULTS.items() if mask >> shift & 3 == 1]
    faults += ["a wrong configuration"] if mask >> 8 & 15 > 1 else []
    return _if(faults, FAILURE, f"the NVLink fabric reports {' and '.join(faults)}", CHECK_FABRIC)
