"""The rules on NVLinks and their fabric."""

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from hostengine.core.fields import Missing, named
from hostengine.core.records import LINKS, Link
from hostengine.core.remedy import Remedy
from hostengine.rules.declaration import (
    AFTER_HOLD,
    FAILURE,
    WARNING,
    WHEN_GONE,
    Advice,
    Clearing,
    Severity,
    Violation,
    rule,
)
from hostengine.rules.evidence import Evidence, NoValue
from hostengine.rules.gpu import IF_INTENDED

MIG = named("MIG_MODE")
CAPABILITY = named("CUDA_COMPUTE_CAPABILITY")
VIRTUAL_MODE = named("VIRTUAL_MODE")
FABRIC_STATE = named("FABRIC_MANAGER_STATUS")
FABRIC_HEALTH = named("FABRIC_HEALTH_MASK")
FABRIC_SUMMARY = named("FABRIC_HEALTH_SUMMARY")
EFFECTIVE_BER = named("NVLINK_EFFECTIVE_BER_RATIO")
SYMBOL_BER = named("NVLINK_SYMBOL_BER_RATIO")
LINK_CRC = (
    named("NVLINK_CRC_FLIT_ERROR_TOTAL"),
    named("NVLINK_CRC_DATA_ERROR_TOTAL"),
    named("NVLINK_CRC_ERROR_TOTAL"),
)
LINK_RECOVERIES = (
    named("NVLINK_RECOVERY_SUCCESSFUL_TOTAL"),
    named("NVLINK_RECOVERY_EVENT_TOTAL"),
)
LINK_ERRORS = (
    named("NVLINK_REPLAY_ERROR_TOTAL"),
    named("NVLINK_RECOVERY_ERROR_TOTAL"),
    named("NVLINK_REPLAY_TOTAL"),
    named("NVLINK_RECOVERY_TOTAL"),
    named("NVLINK_RECOVERY_FAILED_TOTAL"),
    named("NVLINK_ECC_ERROR_TOTAL"),
    named("NVLINK_RX_PACKET_MALFORMED_TOTAL"),
    named("NVLINK_RX_PACKET_DROPPED_TOTAL"),
    named("NVLINK_RX_ERROR_TOTAL"),
    named("NVLINK_RX_REMOTE_ERROR_TOTAL"),
    named("NVLINK_RX_GENERAL_ERROR_TOTAL"),
    named("NVLINK_RX_SYMBOL_ERROR_TOTAL"),
    named("NVLINK_INTEGRITY_ERROR_TOTAL"),
    named("NVLINK_EFFECTIVE_ERROR_TOTAL"),
)

# What a broken switch or a stopped Fabric Manager shows as on the GPUs.
FABRIC_EFFECTS = ("nvlink_down", "nvlink_fabric", "nvlink_errors", "nvlink_crc", "nvlink_recoveries", "xid_74")

HOPPER = 9 << 16  # As a compute capability.
GUEST_MODES = (1, 2)  # Pass-through and vGPU.
GPUS_ON_A_BOARD = 8
LINKS_ON_A_BRIDGE = 4

# The values of FABRIC_STATE. Any other is a failed registration.
NO_FABRIC = 0
NOT_STARTED = 1
UNDER_WAY = 2
REGISTERED = 3

CHECK_LINKS = Advice(
    Remedy.RESET, "`dcgmi_py nvlink -e` shows the link. Reset the GPU, and have the link serviced if this returns"
)
RETRAIN = Advice(
    Remedy.RESET, "Reset the GPU. If the link stays down, check its bridge or the baseboard, and Fabric Manager's log"
)
CHECK_FABRIC = Advice(
    Remedy.RESTART_SERVICE, "Check that Fabric Manager runs at the driver's version, and read its log"
)


@rule("nvlink", (), AFTER_HOLD, counters=LINK_CRC, code="NVLINK_ERROR_THRESHOLD")
def nvlink_crc(e: Evidence) -> Violation | None:
    """A warning if CRC errors rise, and a failure from 100 a second."""
    errors = e.rise(LINK_CRC)
    if not errors:
        return None
    severity = FAILURE if errors / e.history.window_s >= 100 else WARNING
    return Violation(severity, e.describe_rise(errors, "NVLink CRC errors"), CHECK_LINKS)


@rule("nvlink", (), AFTER_HOLD, counters=LINK_ERRORS, code="NVLINK_ERROR_CRITICAL")
def nvlink_errors(e: Evidence) -> Violation | None:
    """A failure if replays or other errors rise."""
    errors = e.rise(LINK_ERRORS)
    if not errors:
        return None
    return Violation(FAILURE, e.describe_rise(errors, "NVLink errors"), CHECK_LINKS)


@rule("nvlink", (), AFTER_HOLD, counters=LINK_RECOVERIES, code="NVLINK_ERROR_CRITICAL")
def nvlink_recoveries(e: Evidence) -> Violation | None:
    """A warning if a link was recovered."""
    if e.rise(LINK_RECOVERIES):
        return Violation(WARNING, "an NVLink had to be recovered", CHECK_LINKS)
    return None


@rule("nvlink", (EFFECTIVE_BER, SYMBOL_BER), WHEN_GONE, reopens_on_change=False, code="NVLINK_EFFECTIVE_BER_THRESHOLD")
def nvlink_error_ratio(e: Evidence) -> Violation | None:
    """A failure if the symbol or the effective error ratio is over 1e-12."""
    ratio = e.highest([EFFECTIVE_BER, SYMBOL_BER])
    if ratio > 1e-12:
        return Violation(FAILURE, f"the NVLink error ratio is {ratio:.1e}, over 1e-12", CHECK_LINKS)
    return None


@rule(
    "nvlink",
    (LINKS.id, MIG, CAPABILITY, VIRTUAL_MODE),
    Clearing("when the links are up again"),
    fails_diagnostic=True,
    code="NVLINK_DOWN",
    error_id=14,
)
def nvlink_down(e: Evidence) -> Violation | None:
    """A failure if a link is down that this slot has had, or that goes to an NVSwitch.

    A warning if the GPU has an odd number of direct links up, or a part of a bridge fewer than another of its model.
    """
    remembered = e.slot.remembered_links
    links = _listed_links(e)
    up = _count_up(links)
    are_all_up = 0 < up == len(links) and remembered.keys() <= {link.number for link in links}
    if are_all_up and e.values[MIG] != 1:
        return None
    around = e.surroundings
    is_switched = around.is_on_switches or any(link.is_switched for link in links)
    has_no_bridge = not (is_switched or remembered or up)  # Then every link is down for good.
    is_outside_partitions = is_switched and not up and e.node.is_fabric_shared
    if has_no_bridge or is_outside_partitions or _is_unlinked_by_mig(e, is_switched):
        e.gaps.setdefault(LINKS.id, Missing.NOT_SUPPORTED)
        raise NoValue

    states = dict.fromkeys(remembered, False) | {link.number: link.is_up for link in links}
    down = sorted(number for number, is_up in states.items() if is_up is False)
    if not down:
        return None
    fewer_than_others = max([up, *map(_count_up, around.links_of_model)]) - up
    if is_switched and (fewer_than_others or not _may_have_part_of_the_board(e)):
        return _links_down(e, down, _failure_unless_starting(e), RETRAIN)

    lost = [number for number in down if number in remembered and not around.is_peer_absent(remembered[number])]
    if lost:
        severity = _failure_unless_starting(e) if is_switched else FAILURE
        return _links_down(e, lost, severity, Advice(RETRAIN.remedy, f"{RETRAIN.text}. {IF_INTENDED}"))

    # Some links have no connector, and a card may have fewer bridges than another. The rest come in pairs.
    is_whole_node = not around.has_absent_peers and e.values[VIRTUAL_MODE] not in GUEST_MODES
    is_uneven = up % 2 or fewer_than_others % LINKS_ON_A_BRIDGE
    if not is_switched and is_whole_node and is_uneven:
        return _links_down(e, down, WARNING, RETRAIN)
    return None


def _listed_links(e: Evidence) -> Sequence[Link]:
    # The driver may no longer list links once none has come up.
    if e.slot.remembered_links and e.values[LINKS.id] is Missing.NOT_SUPPORTED:
        return ()
    links = e.record(LINKS)
    if any(link.is_up is None for link in links):
        e.gaps[LINKS.id] = Missing.FAILED
    return links


def _count_up(links: Iterable[Link]) -> int:
    return sum(link.is_up is True for link in links)


def _is_unlinked_by_mig(e: Evidence, is_switched: bool) -> bool:
    """From Hopper on, the links to a switch stay up."""
    capability = e.values[CAPABILITY]
    stays_up = is_switched and not isinstance(capability, str) and capability >= HOPPER
    return e.values[MIG] == 1 and not stays_up


def _may_have_part_of_the_board(e: Evidence) -> bool:
    return e.values[VIRTUAL_MODE] in GUEST_MODES and len(e.surroundings.links_of_model) < GPUS_ON_A_BOARD


def _failure_unless_starting(e: Evidence) -> Severity:
    return WARNING if e.awaits_services else FAILURE


def _links_down(e: Evidence, numbers: Sequence[int], severity: Severity, advice: Advice) -> Violation:
    listed = ", ".join(map(str, numbers))
    e.note("links_down", listed)
    return Violation(severity, f"these NVLinks are down: {listed}", advice)


class _MaskPart(NamedTuple):
    """A part of the fabric's health mask, as in nvml.h."""

    lowest_bit: int
    bits: int
    bad_values: Container[int]
    severity: Severity
    text: str


_MASK_PARTS = (
    _MaskPart(0, 2, (1,), FAILURE, "reduced bandwidth"),
    _MaskPart(2, 2, (1,), FAILURE, "a route in recovery"),
    _MaskPart(4, 2, (1,), FAILURE, "an unhealthy route"),
    _MaskPart(6, 2, (1,), FAILURE, "a timeout in recovery"),
    _MaskPart(8, 4, range(2, 16), FAILURE, "a wrong configuration"),
    _MaskPart(12, 2, (2,), FAILURE, "no partition for this GPU"),
    _MaskPart(14, 2, (2,), WARNING, "no connection to the global Fabric Manager"),
    _MaskPart(18, 3, (2, 3), WARNING, "limited capacity"),
)
_BAD_SUMMARIES = {2: (FAILURE, "that it is unhealthy"), 3: (WARNING, "limited capacity")}


@rule(
    "nvlink",
    (FABRIC_STATE, FABRIC_HEALTH, FABRIC_SUMMARY),
    WHEN_GONE,
    fails_diagnostic=True,
    code="FABRIC_PROBE_STATE",
    error_id=112,
    limits={"registration_seconds": 90},
)
def nvlink_fabric(e: Evidence) -> Violation | None:
    """A failure if the GPU is not registered with the fabric, or that reports a fault.

    A warning while it registers, for 90 s or the first 5 minutes after a boot. Likewise if the fabric has limited
    capacity, or is cut off from the global Fabric Manager.
    """
    state = int(e[FABRIC_STATE])
    is_under_way = state == UNDER_WAY and not e.node.is_fabric_shared
    is_stuck = e.is_overdue("registering", is_under_way, e.limits["registration_seconds"])
    if state == NOT_STARTED:
        return _unregistered(_failure_unless_starting(e), "has not started")
    if is_under_way:
        return _unregistered(FAILURE if is_stuck else WARNING, "is still under way")
    if state == UNDER_WAY:  # With shared switches, it stays so until the GPU's partition is activated.
        return None
    if state not in (NO_FABRIC, REGISTERED):
        return _unregistered(FAILURE, "has failed")

    faults = _fabric_faults(e)
    if not faults:
        return None
    is_failure = any(severity is FAILURE for severity, _ in faults)
    texts = dict.fromkeys(text for _, text in faults)  # The mask and the summary may say the same.
    message = f"the NVLink fabric reports {' and '.join(texts)}"
    return Violation(FAILURE if is_failure else WARNING, message, CHECK_FABRIC)


def _unregistered(severity: Severity, outcome: str) -> Violation:
    message = f"the GPU's registration with the NVLink fabric {outcome}"
    return Violation(severity, message, CHECK_FABRIC, blocks_work=True)


def _fabric_faults(e: Evidence) -> list[tuple[Severity, str]]:
    mask = e.get(FABRIC_HEALTH)
    summary = e.get(FABRIC_SUMMARY)
    if mask is None and summary is None:
        raise NoValue
    faults = []
    for part in _MASK_PARTS:
        value = (int(mask or 0) >> part.lowest_bit) % 2**part.bits
        if value in part.bad_values:
            faults.append((part.severity, part.text))
    if summary in _BAD_SUMMARIES:
        faults.append(_BAD_SUMMARIES[int(summary)])
    return faults
