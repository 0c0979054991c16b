"""The incidents of the faults that collectors' matchers have found in the kernel log."""

from collections.abc import Container, Iterator
from dataclasses import replace

from hostengine.core.entity import Entity
from hostengine.core.logged_faults import LOGGED_FAULTS, StoredFault
from hostengine.core.node import Node
from hostengine.core.scans import FIRST_SCAN_S
from hostengine.rules import FAILURE, WARNING, Extent, Incident


class LoggedIncidents:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._first_round: float | None = None

    def find(self, devices: Container[Entity], now: float) -> Iterator[Incident]:
        """The fault of an entity that no collector finds is the node's, so that it is not lost."""
        if self._first_round is None:
            self._first_round = now
        for fault in self._node.definitions.rows(LOGGED_FAULTS).values():
            if not fault.is_open(now) or self._has_failure_like(fault):
                continue
            incident = _incident(fault)
            if not fault.entity or fault.entity in devices:
                yield incident
            elif now - self._first_round > FIRST_SCAN_S:
                path = fault.entity.path
                subject = f"{path}:{fault.subject}" if fault.subject else path
                yield replace(incident, entity=None, subject=subject, message=f"{path}: {incident.message}")

    def _has_failure_like(self, fault: StoredFault) -> bool:
        """One code can be logged as fatal and as not. Both would be the same incident, and the graver one counts."""
        path = fault.entity.path if fault.entity else ""
        fatal = self._node.definitions.rows(LOGGED_FAULTS).get((path, fault.name, fault.subject or "", FAILURE.value))
        return fatal is not None and fatal is not fault and fatal.is_failure


def _incident(fault: StoredFault) -> Incident:
    severity = FAILURE if fault.is_failure else WARNING
    message = fault.message
    if fault.count > 1:
        message += f", {fault.count} times"
    if fault.doubt:
        message += f". {fault.doubt}"
    return Incident(
        entity=fault.entity,
        name=fault.name,
        subject=fault.subject,
        system=fault.system,
        severity=severity,
        remedy=fault.remedy,
        evidence={**fault.evidence, "count": fault.count},
        extent=Extent(severity, {"count": fault.count}),
        message=message,
        action=fault.advice,
        clears=_clears(fault),
    )


def _clears(fault: StoredFault) -> str:
    if not fault.is_failure:
        return "an hour after the last"
    cure = "`dcgmi_py set --reset --whole-node` or a reboot" if fault.ends_with_reset else "a reboot"
    return f"with {cure}. After another repair, acknowledge it"
