"""The rules of ports. A port that has never been active is taken to have no cable."""

from typing import NamedTuple

from hostengine.collectors.ports import fields
from hostengine.collectors.ports.adapters import slot_of
from hostengine.collectors.ports.fields import ACTIVE, ERROR_COUNTERS, LINK_DOWNED, PHYSICAL_STATE, PORT, RATE, STATE
from hostengine.collectors.ports.history import CONTEXT, PORTS
from hostengine.core.entity import Entity
from hostengine.core.fields import FIELDS
from hostengine.core.view import NodeView
from hostengine.rules import (
    AT_LEAST,
    FAILURE,
    ONE_OF,
    WARNING,
    WHEN_GONE,
    Advice,
    Clearing,
    Evidence,
    Remedy,
    Severity,
    Violation,
    declare_cause,
    expect_count,
    expect_field,
    rule,
)
from hostengine.rules.causes import same_entity
from hostengine.rules.declaration import HOLD_S

SYSTEM = "network"
PCI = "pci"  # The kind of an adapter's PCI function, and of the switches above it.
PHYSICAL_STATES = {2: "polling", 3: "disabled", 4: "training", 6: "recovering from an error"}

_CHECK_CABLE = Advice(Remedy.SERVICE, "Check the cable, its transceivers and the switch's port, as with `mlxlink`")
_CHECK_MANAGER = Advice(Remedy.SERVICE, "The cable is good. Check that the fabric's subnet manager runs, with `sminfo`")
_WAIT = Advice(Remedy.NONE, "Wait: the node has just booted")


class Errors(NamedTuple):
    counter: int
    what: str
    severity: Severity
    per_hour: int  # More than this is an incident.


ERRORS = {  # By the name of the limit.
    "symbol_errors": Errors(fields.SYMBOL_ERRORS, "symbol errors", FAILURE, 120),  # A bit error rate of 1e-12.
    "integrity_errors": Errors(fields.INTEGRITY_ERRORS, "link integrity errors", FAILURE, 0),
    "buffer_overruns": Errors(fields.OVERRUNS, "buffer overruns", FAILURE, 0),
    "recoveries": Errors(fields.RECOVERIES, "link recoveries", WARNING, 5),
    "receive_errors": Errors(fields.RECEIVE_ERRORS, "bad packets", WARNING, 120),
    # A program that posts its buffers late causes these on a good link, so they never fail the node.
    "rnr_naks": Errors(fields.NOT_READY, "answers that a receiver was not ready", WARNING, 0),
}


def _drilled_rise(e: Evidence, counter: int, total: float) -> float:
    """What an injected total is above the real one."""
    real = e.values[counter]
    return total if isinstance(real, str) else max(0, total - real)


@rule(
    SYSTEM,
    [CONTEXT.id, STATE, PHYSICAL_STATE],
    WHEN_GONE,
    kind=PORT,
    reopens_on_change=False,
    fails_diagnostic=True,
    limits={"failure_after_s": 240},
)
def port_down(e: Evidence) -> Violation | None:
    """A warning if a port that has been active is not, and a failure after 4 minutes, but not within 5 of a boot.

    A port that has a link and has never had a subnet manager is a warning.
    """
    history = e.record(CONTEXT).history
    if history and history.boot.awaits_driver:
        return Violation(WARNING, "the adapter's driver has not started since the boot", _WAIT)
    state = e[STATE]
    has_link = state in (fields.INIT, fields.ARMED)
    if state == ACTIVE or not (history or has_link):
        return None
    is_booting = e.node.is_booting(e.now)
    if has_link:
        message = "the link is up, but no subnet manager has made the port active"
        advice = _CHECK_MANAGER
    else:
        physical = PHYSICAL_STATES.get(int(e.get(PHYSICAL_STATE) or 0))
        message = f"the port is down ({physical})" if physical else "the port is down"
        advice = _CHECK_CABLE
    if not history:
        return None if is_booting else Violation(WARNING, message, advice)
    if is_booting:
        return Violation(WARNING, message, _WAIT)
    since = history.boot.down_since
    has_lasted = since is not None and e.now - since >= e.limits["failure_after_s"]
    return Violation(FAILURE if has_lasted else WARNING, message, advice)


@rule(
    SYSTEM,
    [CONTEXT.id, LINK_DOWNED],
    Clearing(f"when the drops are old enough: 12 hours for a failure, and {HOLD_S // 60} minutes for a warning"),
    kind=PORT,
    limits={"drops": 3, "window_s": 12 * 3600},
)
def port_flapping(e: Evidence) -> Violation | None:
    """A failure if the link has dropped and come back 3 times in 12 hours, and a warning after a brief drop."""
    history = e.record(CONTEXT).history
    if not history:
        return None
    window_s = e.limits["window_s"]
    drops = _recent(e, history.drops, window_s) if history.drops else []
    total = e.get(LINK_DOWNED)
    drilled = 0 if total is None else int(_drilled_rise(e, LINK_DOWNED, total))
    count = len(drops) + drilled
    if drops:
        e.note("latest_drop", round(drops[-1]))
    if count >= max(1, e.limits["drops"]):
        message = f"the link has dropped and come back {count} times in {window_s / 3600:g} hours"
        return Violation(FAILURE, message, _CHECK_CABLE)
    brief_drop_at = history.boot.brief_drop_at
    if drilled or (brief_drop_at is not None and e.now - brief_drop_at < HOLD_S):
        return Violation(WARNING, "the link dropped briefly, which ends the connections over it", _CHECK_CABLE)
    return None


def _recent(e: Evidence, drops: tuple[float, ...], window_s: float) -> list[float]:
    window_end = max(e.now + e.node.clock_offset, drops[-1])  # The clock may have been set back since.
    return [time for time in drops if abs(window_end - time) < window_s]


@rule(SYSTEM, [CONTEXT.id, STATE, RATE], WHEN_GONE, kind=PORT)
def port_slow(e: Evidence) -> Violation | None:
    """A failure if the link is slower than it has been. A warning if it alone is slower than others of its model."""
    if e[STATE] != ACTIVE:
        return None
    rate = e[RATE]
    best = e.best(RATE)
    if best is not None and rate < best:
        action = "Reseat or replace the cable. If it is meant to be slower, run `dcgmi_py set --forget`"
        message = f"the link runs at {rate:g} Gb/s, and has run at {best:g}"
        return Violation(FAILURE, message, Advice(Remedy.SERVICE, action))
    # Ports of one model may serve two networks. Two at the same rate are taken for such a network.
    slowest = e.record(CONTEXT).slowest_sibling
    if slowest is None or rate >= slowest:
        return None
    action = "Check the cable and the switch's port. If it is on a slower network, acknowledge this"
    message = f"the link runs at {rate:g} Gb/s, and the other ports of its model at {slowest:g} or more"
    return Violation(WARNING, message, Advice(Remedy.SERVICE, action))


@rule(
    SYSTEM,
    [CONTEXT.id, STATE, *(errors.counter for errors in ERRORS.values())],
    Clearing("when the errors of the last hour are within their limits"),
    kind=PORT,
    limits={f"{name}_per_hour": errors.per_hour for name, errors in ERRORS.items()},
)
def port_errors(e: Evidence) -> Violation | None:
    """A failure for over 120 symbol errors in an hour, or any integrity error or overrun. A warning for other errors.

    Those are over 5 link recoveries, over 120 bad packets, and any answer that a receiver was not ready. Errors that
    came with a drop of the link do not count.
    """
    history = e.record(CONTEXT).history
    if not history:
        return None
    counts = {errors.counter: 0.0 for errors in ERRORS.values()}
    if history.boot.rises:  # A rule that asks for the time runs at every scan.
        counts = {counter: float(history.errors(counter, e.now)) for counter in counts}
    if e[STATE] == ACTIVE:
        for counter in counts:
            total = e.get(counter)
            counts[counter] += 0 if total is None else _drilled_rise(e, counter, total)
    over = [errors for name, errors in ERRORS.items() if counts[errors.counter] > e.limits[f"{name}_per_hour"]]
    if not over:
        if e[STATE] == ACTIVE:
            e.highest(counts)  # With no counter at all, the port is unchecked.
        return None
    # Only these counters are the evidence, so that an acknowledgement outlasts a harmless change in another.
    names = {FIELDS[errors.counter].metric for errors in over}
    e.read = {name: total for name, total in e.read.items() if name in names}
    severity = FAILURE if any(errors.severity is FAILURE for errors in over) else WARNING
    listed = ", ".join(f"{counts[errors.counter]:.0f} {errors.what}" for errors in over)
    return Violation(severity, f"{listed} in the last hour", _CHECK_CABLE)


@rule(SYSTEM, [CONTEXT.id, *ERROR_COUNTERS], WHEN_GONE, kind=PORT)
def port_counter_saturated(e: Evidence) -> Violation | None:
    """A warning if an error counter has stopped at its maximum, so that new errors do not show."""
    history = e.record(CONTEXT).history
    if not history:
        return None
    full = [counter for counter, most in ERROR_COUNTERS.items() if most and e.values[counter] == most]
    if not full:
        if e.was_raised:
            e.highest(ERROR_COUNTERS)  # A counter that cannot be read may still be full.
        return None
    e.highest(full)  # They are the evidence.
    names = ", ".join(FIELDS[counter].metric for counter in full)
    action = f"Reset the counters with `perfquery -R -C {history.place.device} -P {history.place.number}`"
    return Violation(WARNING, f"stopped at the maximum, and so unchecked: {names}", Advice(Remedy.NONE, action))


def _card_of(node: NodeView, entity: Entity) -> str | None:
    """The slot of a port's adapter, or of a PCI function."""
    if entity.kind == PCI:
        return slot_of(entity.key)
    history = node.definitions.rows(PORTS).get(entity.path)
    return slot_of(history.place.address) if history else None


def _port_of_same_card(node: NodeView, first: Entity, second: Entity) -> bool:
    if second.kind != PORT:
        return False
    card = _card_of(node, first)
    return first == second or (card is not None and card == _card_of(node, second))


def _was_below(node: NodeView, switch: Entity, port: Entity) -> bool:
    history = node.definitions.rows(PORTS).get(port.path)
    remembered = node.definitions.remembered.get(switch.path)
    return history is not None and remembered is not None and history.place.address in remembered.below


declare_cause(PCI, "missing", where=_was_below)
declare_cause(PORT, "missing", where=_port_of_same_card)
declare_cause(PORT, "no_answer", where=_port_of_same_card)
declare_cause(PCI, "pcie_fatal_errors", ["missing", "no_answer", "port_down"], where=_port_of_same_card)
declare_cause(PORT, "port_flapping", ["port_down", "port_errors"], where=same_entity)
declare_cause(PORT, "port_down", ["port_errors", f"no_{SYSTEM}_data"], where=same_entity)

expect_count(PORT, "active ports", counts=lambda e: e[STATE] == ACTIVE, reads=[STATE])
expect_field("rate_gbps", RATE, AT_LEAST)
expect_field("firmware_version", fields.FIRMWARE, ONE_OF)
