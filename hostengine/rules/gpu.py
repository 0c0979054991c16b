"""The rules on a GPU itself. Their limits are DCGM's, where it has the rule."""

from contextlib import suppress
from math import ceil

from hostengine.core.entity import GPU
from hostengine.core.fields import FIELDS, Missing, named
from hostengine.core.records import CC_READY, LICENSED, REPAIRS_PENDING, THERMAL_LIMITS, ThermalLimits
from hostengine.core.remedy import Remedy
from hostengine.core.view import DRIVER_VERSION
from hostengine.core.xids import recovery
from hostengine.rules.declaration import (
    AFTER_A_MINUTE,
    AFTER_HOLD,
    FAILURE,
    WARNING,
    WHEN_GONE,
    WHEN_QUIET,
    Advice,
    Clearing,
    Severity,
    Violation,
    rule,
)
from hostengine.rules.evidence import Evidence, NoValue
from hostengine.rules.expectable import AT_LEAST, ONE_OF, expect_count, expect_field
from hostengine.rules.history import WINDOW_S

RESET = Advice(Remedy.RESET, "Drain the GPU and reset it")
IDLE_RESET = Advice(Remedy.RESET, "Reset the GPU when it is next idle")
SERVICE = Advice(Remedy.SERVICE, "Take the GPU out of use and have it serviced")
COOLING = Advice(Remedy.SERVICE, "Check the fans, the airflow and the inlet temperature")
IF_INTENDED = "If this is on purpose, run `dcgmi_py set --forget-slot`"

AT_RESET = Clearing("when a reset of the GPU has cleared the value")
NEVER = Clearing("only with another card, as the value lasts for this one's life: acknowledge it to keep using the GPU")

REPLAYS = named("PCIE_REPLAY_TOTAL")
GENERATION = named("PCIE_MAX_LINK_GEN")
WIDTH = named("PCIE_LINK_WIDTH")
CURRENT_GENERATION = named("PCIE_LINK_GEN")
PSTATE = named("GPU_PSTATE")
SINGLE_BIT = named("ECC_SBE_VOL_TOTAL")
DOUBLE_BIT = named("ECC_DBE_VOL_TOTAL")
UNREPAIRABLE = named("MEMORY_UNREPAIRABLE")
SRAM = named("SRAM_EXCEEDED")
RETIRED_SBE = named("RETIRED_SBE")
RETIRED_DBE = named("RETIRED_DBE")
RETIRING = named("RETIRED_PENDING")
REMAPPED = named("ROW_REMAP_UNCORRECTABLE_TOTAL")
REMAP_FAILED = named("ROW_REMAP_FAILED")
REMAPPING = named("ROW_REMAP_PENDING")
INFOROM = named("INFOROM_VALID")
TEMP = named("GPU_TEMP")
MAX_TEMP = named("GPU_MAX_OP_TEMP")
SLOWDOWN_TEMP = named("SLOWDOWN_TEMP")
MARGIN = named("GPU_TEMP_LIMIT")
MEMORY_TEMP = named("MEMORY_TEMP")
MAX_MEMORY_TEMP = named("MEM_MAX_OP_TEMP")
THROTTLED_NS = named("THERMAL_VIOLATION")
POWER = named("POWER_USAGE")
CLOCK_EVENTS = named("CLOCKS_EVENT_REASONS")
RECOVERY = named("GPU_RECOVERY_ACTION")
UTILISATION = named("GPU_UTIL")
SM_CLOCK = named("SM_CLOCK")
VITALS = (TEMP, UTILISATION, SM_CLOCK, DOUBLE_BIT)

# The bits of CLOCK_EVENTS.
IDLE = 0x1
HW_SLOWDOWN = 0x8
SW_THERMAL = 0x20
HW_THERMAL = 0x40
POWER_BRAKE = 0x80

GIGATRANSFERS = (2.5, 5, 8, 16, 32, 64)  # A second, by PCIe generation.
SLOWEST_WORKING_PSTATE = 2  # CUDA runs at P0 or P2. In slower states a GPU also slows its link, even if it has work.
SLOWED_S = 30  # Far longer than a surge, which is over in less than a second.


@rule("pcie", (GENERATION, WIDTH), WHEN_QUIET, counters=[REPLAYS], code="PCI_REPLAY_RATE")
def pcie_replays(e: Evidence) -> Violation | None:
    """A warning if replays rise by more than 0.06 x GT/s x lanes a minute: 31 at Gen5 x16."""
    # The limit goes by the highest generation. An idle link drops to the lowest, whose limit would be too strict
    # for the busy minute before.
    generation = min(int(e[GENERATION]), len(GIGATRANSFERS))
    limit_a_minute = ceil(0.06 * GIGATRANSFERS[generation - 1] * e[WIDTH])
    limit = limit_a_minute * e.history.window_s / WINDOW_S
    replays = e.rise([REPLAYS])
    if replays <= limit:
        return None
    message = f"{e.describe_rise(replays, 'PCIe replays')}, where {limit:.0f} are tolerated"
    return Violation(WARNING, message, Advice(Remedy.SERVICE, "Reseat the card and check its riser, if this goes on"))


@rule(
    "pcie",
    (WIDTH, UTILISATION, CLOCK_EVENTS),
    Clearing("when the link is as wide as it was"),
    reopens_on_change=False,
    error_id=46,
)
def pcie_narrowed(e: Evidence) -> Violation | None:
    """A failure if the link of a busy GPU is narrower than this slot has been. An idle GPU may narrow it itself."""
    width = e[WIDTH]
    best = e.slot.best_pcie_width
    is_narrow = width < best and (e.was_raised or _is_busy(e))
    if not e.is_confirmed("narrow", is_narrow):
        return None
    advice = Advice(Remedy.SERVICE, f"Reseat the card and check its riser. {IF_INTENDED}")
    return Violation(FAILURE, f"the PCIe link is x{width}, and has been x{best}", advice)


@rule(
    "pcie",
    (CURRENT_GENERATION, WIDTH, PSTATE, UTILISATION, CLOCK_EVENTS),
    Clearing("when the link is as fast as it was"),
    reopens_on_change=False,
)
def pcie_slowed(e: Evidence) -> Violation | None:
    """A warning if the link of a GPU under load is slower than this slot has been. An idle GPU slows it itself."""
    best = e.slot.best_pcie_generation
    is_slow = e[CURRENT_GENERATION] < best
    if is_slow and not e.was_raised:
        is_narrow = e[WIDTH] < e.slot.best_pcie_width  # That is the same fault, and `pcie_narrowed` has it.
        is_slow = e[PSTATE] <= SLOWEST_WORKING_PSTATE and _is_busy(e) and not is_narrow
    if not e.is_confirmed("slow", is_slow):
        return None
    advice = Advice(Remedy.SERVICE, f"Reseat the card, and check its riser and the BIOS. {IF_INTENDED}")
    return Violation(WARNING, f"under load, the PCIe link is slower than the Gen{best} that it has had", advice)


def _is_busy(e: Evidence) -> bool:
    utilisation = e.get(UTILISATION)
    if utilisation is None:  # As with MIG.
        return not int(e[CLOCK_EVENTS]) & IDLE
    return utilisation > 0


@rule(
    "memory",
    (),
    AFTER_HOLD,
    counters=[SINGLE_BIT],
    reopens_on_change=False,
    fails_diagnostic=True,
    error_id=5,
    limits={"warning_per_minute": 1000, "failure_per_minute": 60_000, "warning_total": 1_000_000},
)
def corrected_ecc(e: Evidence) -> Violation | None:
    """A warning from 1,000 corrected ECC errors a minute, or a million since the last reset.

    A failure from 1,000 a second. Once they have come to a million, either stays until a reset.
    """
    errors = e.rise([SINGLE_BIT])
    each_minute = errors * 60 / e.history.window_s
    message = e.describe_rise(errors, "corrected ECC errors")
    if each_minute >= e.limits["failure_per_minute"]:
        return Violation(FAILURE, message, Advice(Remedy.RESET, f"{RESET.text}. If this returns, have it serviced"))
    if each_minute >= e.limits["warning_per_minute"]:
        return Violation(WARNING, message, IDLE_RESET)
    # They only rise under load, so on an idle GPU the total is the only sign.
    if e[SINGLE_BIT] >= e.limits["warning_total"]:
        return Violation(WARNING, f"{e[SINGLE_BIT]} corrected ECC errors since the last reset", IDLE_RESET)
    return None


@rule("memory", [DOUBLE_BIT], AT_RESET, code="VOLATILE_DBE_DETECTED", error_id=4)
def double_bit_ecc(e: Evidence) -> Violation | None:
    """A failure if there is an uncorrected ECC error."""
    if e[DOUBLE_BIT]:
        return Violation(FAILURE, f"uncorrected ECC errors since the last reset: {e[DOUBLE_BIT]}", RESET)
    return None


@rule(
    "memory",
    (RETIRED_SBE, RETIRED_DBE),
    NEVER,
    code="RETIRED_PAGES_LIMIT",
    error_id=7,
    limits={"pages": 63, "uncorrected_pages": 16},
)
def retired_pages(e: Evidence) -> Violation | None:
    """A failure if 63 pages are retired, or 16 after uncorrected errors."""
    pages = e.total([RETIRED_SBE, RETIRED_DBE])
    uncorrected = e[RETIRED_DBE]
    if pages < e.limits["pages"] and uncorrected < e.limits["uncorrected_pages"]:
        return None
    message = f"{pages} memory pages are retired, {uncorrected} of them after uncorrected errors"
    return Violation(FAILURE, message, SERVICE)


@rule(
    "memory",
    (RETIRING, REMAPPING, REPAIRS_PENDING.id),
    AT_RESET,
    fails_diagnostic=True,
    code="PENDING_PAGE_RETIREMENTS",
    error_id=85,
)
def repair_pending(e: Evidence) -> Violation | None:
    """A warning if a page, a row, a memory channel or a compute unit waits to be replaced."""
    with suppress(NoValue):
        channel, unit = e.record(REPAIRS_PENDING)
        if channel or unit:
            e.note("channel_repair_pending", channel)
            e.note("tpc_repair_pending", unit)
            what = "memory channel" if channel else "compute unit"
            return Violation(WARNING, f"a bad {what} waits for a reset to be replaced", IDLE_RESET)
    if e.total([RETIRING, REMAPPING]):
        return Violation(WARNING, "bad memory waits for a reset to be remapped or retired", IDLE_RESET)
    return None


@rule("memory", [REMAP_FAILED], NEVER, code="ROW_REMAP_FAILURE", error_id=80)
def row_remap_failed(e: Evidence) -> Violation | None:
    """A failure if the driver could not remap a row."""
    if e[REMAP_FAILED]:
        return Violation(FAILURE, "a bad row of memory could not be remapped", SERVICE)
    return None


@rule(
    "memory",
    [REMAPPED],
    NEVER,
    fails_diagnostic=True,
    code="UNCORRECTABLE_ROW_REMAP_LIMIT",
    error_id=132,
    limits={"rows": 512},
)
def remapped_rows(e: Evidence) -> Violation | None:
    """A warning if 512 rows are remapped after uncorrected errors."""
    if e[REMAPPED] < e.limits["rows"]:
        return None
    message = f"{e[REMAPPED]} rows of memory were remapped after uncorrected errors"
    return Violation(WARNING, message, Advice(Remedy.SERVICE, "Plan to have the GPU serviced"))


@rule("memory", [UNREPAIRABLE], NEVER, code="FAULTY_MEMORY", error_id=52)
def unrepairable_memory(e: Evidence) -> Violation | None:
    """A failure if the driver says that memory cannot be repaired."""
    if e[UNREPAIRABLE]:
        return Violation(FAILURE, "memory has a fault that cannot be repaired", SERVICE)
    return None


@rule("memory", [SRAM], NEVER, fails_diagnostic=True, code="SRAM_THRESHOLD", error_id=118)
def sram_errors(e: Evidence) -> Violation | None:
    """A warning if SRAM errors are over the driver's threshold."""
    if e[SRAM]:
        return Violation(WARNING, "uncorrected SRAM errors are over the driver's threshold", SERVICE)
    return None


@rule(
    "inforom",
    [INFOROM],
    Clearing("when the InfoROM passes its hourly check"),
    fails_diagnostic=True,
    code="CORRUPT_INFOROM",
    error_id=9,
)
def inforom_corrupt(e: Evidence) -> Violation | None:
    """A warning if the InfoROM fails its checksum."""
    if e[INFOROM]:
        return None
    advice = Advice(Remedy.SERVICE, "Have the vendor flash the InfoROM again")
    return Violation(WARNING, "the InfoROM fails its checksum", advice)


@rule("thermal", (TEMP, MAX_TEMP, MARGIN, THERMAL_LIMITS.id), WHEN_GONE, reopens_on_change=False, code="TEMP_VIOLATION")
def gpu_hot(e: Evidence) -> Violation | None:
    """A warning if the GPU is over its operating temperature, or past that margin."""
    margins = _margin_limits(e)
    limit = _temperature_limit(e, MAX_TEMP, max(margins.gpu_max or 0, margins.memory_max or 0))
    temperature = e[TEMP]
    if temperature <= limit:
        return None
    message = f"the GPU is at {temperature} C, {temperature - limit} C over its operating limit"
    return Violation(WARNING, message, COOLING)


@rule(
    "thermal",
    (TEMP, SLOWDOWN_TEMP, MARGIN, THERMAL_LIMITS.id),
    WHEN_GONE,
    reopens_on_change=False,
    code="TEMP_VIOLATION",
)
def gpu_overheated(e: Evidence) -> Violation | None:
    """A failure if the GPU has reached its slowdown temperature, or that margin."""
    limit = _temperature_limit(e, SLOWDOWN_TEMP, _margin_limits(e).slowdown)
    temperature = e[TEMP]
    if temperature < limit:
        return None
    message = f"the GPU is at {temperature} C, {temperature - limit} C past the point where the hardware slows it"
    return Violation(FAILURE, message, Advice(Remedy.SERVICE, f"Take the load off it. {COOLING.text}"))


def _margin_limits(e: Evidence) -> ThermalLimits:
    try:
        return e.record(THERMAL_LIMITS)
    except NoValue:
        return ThermalLimits(None, None, None, None)


def _temperature_limit(e: Evidence, field: int, least_margin: int | None) -> float:
    """From Ada on, NVML may give only how far the GPU is from its limit. If it gives both, the nearer one counts."""
    limits = []
    stated = e.get(field)
    if stated is not None:
        limits.append(stated)
    if least_margin is not None:
        margin = e.get(MARGIN)
        if margin is not None:
            limits.append(_real_temperature(e) + margin - least_margin)
    if not limits:
        raise NoValue
    return min(limits)


def _real_temperature(e: Evidence) -> float:
    """A drill raises the temperature, and must not raise the limit with it."""
    real = e.values[TEMP]
    return e[TEMP] if isinstance(real, str) else real


@rule("thermal", (MAX_MEMORY_TEMP, MEMORY_TEMP), WHEN_GONE, reopens_on_change=False, code="TEMP_VIOLATION")
def memory_hot(e: Evidence) -> Violation | None:
    """A warning if the memory is over its operating temperature."""
    limit = e[MAX_MEMORY_TEMP]
    temperature = e[MEMORY_TEMP]
    if temperature <= limit:
        return None
    return Violation(WARNING, f"the memory is at {temperature} C, over its operating limit of {limit} C", COOLING)


@rule(
    "thermal",
    (),
    WHEN_QUIET,
    counters=[THROTTLED_NS],
    reopens_on_change=False,
    code="CLOCKS_EVENT_THERMAL",
    limits={"percent": 5},
)
def thermal_throttling(e: Evidence) -> Violation | None:
    """A warning if heat has held the clocks down for 5% of the last minute. A cool GB200 shows brief spells."""
    throttled_s = e.rise([THROTTLED_NS]) / 1e9
    if throttled_s < e.limits["percent"] / 100 * e.history.window_s:
        return None
    return Violation(WARNING, f"heat held the clocks down for {e.describe_rise(throttled_s, 's')}", COOLING)


@rule(
    "thermal",
    [CLOCK_EVENTS],
    AFTER_A_MINUTE,
    reopens_on_change=False,
    code="CLOCKS_EVENT_THERMAL",
    limits={"failure_after_s": SLOWED_S},
)
def thermal_slowdown(e: Evidence) -> Violation | None:
    """A warning if heat holds the clocks down: by software, in two samples. A failure after 30 s by hardware."""
    events = int(e[CLOCK_EVENTS])
    by_software = e.is_confirmed("software", bool(events & SW_THERMAL))
    by_hardware = bool(events & HW_THERMAL)
    is_stuck = e.has_lasted("hardware", by_hardware, e.limits["failure_after_s"])
    if not by_software and not by_hardware:
        return None
    return Violation(FAILURE if is_stuck else WARNING, "heat is holding the clocks down", COOLING)


@rule(
    "power",
    (POWER, CLOCK_EVENTS),
    AFTER_A_MINUTE,
    reopens_on_change=False,
    code="CLOCKS_EVENT_POWER",
    limits={"failure_after_s": SLOWED_S},
)
def power_brake(e: Evidence) -> Violation | None:
    """A warning if the hardware has cut the clocks, and a failure after 30 s of that.

    A brake that is on fails a diagnostic or a choice at once. The power cap is left out: a busy GPU reaches it.
    """
    e.get(POWER)  # So that an unreadable draw is reported as missing data.
    events = int(e[CLOCK_EVENTS])
    is_brake_on = bool(events & POWER_BRAKE)
    is_slowed_for_power = bool(events & HW_SLOWDOWN) and not events & HW_THERMAL
    is_cut = is_brake_on or is_slowed_for_power
    is_stuck = e.has_lasted("brake", is_cut, e.limits["failure_after_s"])
    if not is_cut:
        return None
    severity = FAILURE if is_stuck or (is_brake_on and not e.is_watched) else WARNING
    message = "the hardware has cut the clocks, on a signal from the power supply or for a surge"
    return Violation(severity, message, Advice(Remedy.SERVICE, "Check the power supplies and the power cables"))


@rule("driver", [RECOVERY], Clearing("when the driver no longer asks for it"), fails_diagnostic=True, error_id=125)
def recovery_action(e: Evidence) -> Violation | None:
    """A failure if the driver asks for a reset, a reboot or the like. A warning if only for an end to peer traffic."""
    if not e[RECOVERY]:
        return None
    asked = recovery(int(e[RECOVERY]))
    return Violation(Severity(asked.severity), f"the driver asks for {asked.what}", Advice(asked.remedy, asked.advice))


@rule("driver", VITALS, Clearing("when they can be read again"), reopens_on_change=False)
def unreadable(e: Evidence) -> Violation | None:
    """A failure if NVML gives an error for two of the temperature, the load, the clock and the ECC count."""
    failed = [field for field in VITALS if e.values[field] in (Missing.FAILED, Missing.TIMED_OUT)]
    if not e.is_confirmed("unreadable", len(failed) >= 2):
        return None
    for field in failed:
        e.note(FIELDS[field].metric, e.values[field])
    message = f"the GPU answers with an error for {', '.join(FIELDS[field].metric for field in failed)}"
    return Violation(FAILURE, message, Advice(Remedy.RESET, f"{RESET.text}, and read the kernel log"))


@rule("driver", [CC_READY.id], WHEN_GONE)
def not_ready(e: Evidence) -> Violation | None:
    """A failure if confidential computing is on and the GPUs are not set ready."""
    if e.record(CC_READY):
        return None
    e.note("is_ready", 0)
    message = "confidential computing is on and the GPUs are not set ready, so CUDA cannot start"
    advice = Advice(Remedy.SERVICE, "Attest them, and run `nvidia-smi conf-compute -srs 1`")
    return Violation(FAILURE, message, advice, blocks_work=True)


@rule("driver", [LICENSED.id], WHEN_GONE, fails_diagnostic=True)
def unlicensed(e: Evidence) -> Violation | None:
    """A failure if a vGPU has no licence. A warning for 5 minutes after a boot, and 90 s after a load or an attach."""
    if e.record(LICENSED):
        return None
    e.note("is_licensed", 0)
    severity = WARNING if e.awaits_services else FAILURE
    message = "the vGPU has no licence, so the driver slows it down and then stops CUDA"
    advice = Advice(Remedy.RESTART_SERVICE, "Check nvidia-gridd, its token and the licence server")
    return Violation(severity, message, advice)


expect_count(GPU, "GPUs")
expect_field("model", named("NAME"), ONE_OF)
expect_field("driver_version", DRIVER_VERSION, ONE_OF)
expect_field("vbios_version", named("VBIOS_VERSION"), ONE_OF)
expect_field("pcie_generation", GENERATION, AT_LEAST)
expect_field("pcie_width", WIDTH, AT_LEAST, when=_is_busy, reads=(UTILISATION, CLOCK_EVENTS))
