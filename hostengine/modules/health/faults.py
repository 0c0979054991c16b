"""The stored faults: what keeps an XID raised through a restart, and shows that a fault has returned."""

from collections.abc import Callable
from dataclasses import replace

from hostengine.core.declared import Fault
from hostengine.modules.health.rules import FAILURE

REMEMBERED_S = 30 * 86_400
RETURNS_TO_ESCALATE = 2
MAX_FAULTS = 1000

Faults = tuple[Fault, ...]


def find_open(faults: Faults, uuid: str | None, rule: str) -> Fault | None:
    return next((fault for fault in faults if fault.stay and (fault.uuid, fault.rule) == (uuid, rule)), None)


def add(faults: Faults, new: Fault) -> Faults:
    """A fault that is still open has happened again, which is not the same as returning."""
    old = find_open(faults, new.uuid, new.rule)
    if old and old.stay == new.stay:
        severity = FAILURE if FAILURE in (old.severity, new.severity) else new.severity
        new = replace(new, severity=severity, since=old.since, count=old.count + 1)
        return tuple(new if fault is old else fault for fault in faults)
    return (*close(faults, lambda fault: fault is old, new.last), new)[-MAX_FAULTS:]


def close(faults: Faults, is_over: Callable[[Fault], bool], time: float) -> Faults:
    closed = (replace(fault, stay=None) if fault.stay and is_over(fault) else fault for fault in faults)
    return tuple(f for f in closed if f.stay or (f.severity == FAILURE and time - f.last < REMEMBERED_S))


def returns(faults: Faults, uuid: str | None, rule: str) -> int:
    return sum(not fault.stay and (fault.uuid, fault.rule) == (uuid, rule) for fault in faults)
