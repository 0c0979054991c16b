"""The stored faults: what keeps an XID raised through a restart, and shows that a fault has returned."""

from collections.abc import Iterator
from dataclasses import replace

from hostengine.core.declared import Fault
from hostengine.core.inventory import Gpu
from hostengine.core.node import Node
from hostengine.core.xids import Raised, meaning
from hostengine.modules.health.incidents import XID_WARNING_S, Incident, of_xid
from hostengine.modules.health.rules import DOUBLE_BIT, FAILURE, RECOVERY, WARNING

REMEMBERED_S = 30 * 86_400
RETURNS_TO_ESCALATE = 2
MAX_FAULTS = 1000
CURABLE = {"double_bit_ecc": DOUBLE_BIT, "recovery_action": RECOVERY}  # By a reset, as XIDs are. With their fields.
INSPECT = "Take the GPU out of use and inspect the hardware: resets have not cured this"


class Faults:
    """An XID is open for one stay of its card. A curable value is, until it reads 0 or the node reboots."""

    def __init__(self, node: Node, started: float) -> None:
        self._node, self._started = node, started
        self._all = list(node.definitions.faults)
        self._was_latched = node.definitions.is_latched  # As of the last update.

    def add_xid(self, raised: Raised) -> None:
        node, sighting = self._node, raised.sighting
        severity, time = meaning(sighting.code, sighting.is_fatal).severity, sighting.time + node.clock_offset
        binding = next((binding for binding in node.host.bound if binding.bus_id == sighting.bus_id), None)
        if not binding or raised.is_outdated or severity == "application" or sighting.source == "injected":
            return
        was_unseen = time < self._started or not (raised.gpu and raised.gpu.is_attached)
        uuid, rule = node.occupant(binding.bus_id) or "", f"xid_{sighting.code}"
        new = Fault(uuid, rule, severity, node.stay(binding), time, time, raised.times, was_unseen)
        if old := self._find(new.stay, rule):
            self._all.remove(old)
            severity = FAILURE if FAILURE in (old.severity, severity) else severity
            new = replace(new, severity=severity, since=old.since, count=old.count + new.count)
        self._all.append(new)

    def close_xids(self, gpu: Gpu) -> None:
        """A detach counts as a reset, unless it only takes back a requested attach that has failed."""
        if not self._was_latched:
            self._all = [replace(f, stay=None) if f.stay == self._node.stay(gpu.binding) else f for f in self._all]

    def xids_of(self, gpu: Gpu, now: float) -> Iterator[Incident]:
        stay = self._node.stay(gpu.binding)
        for fault in self._all:
            if fault.stay == stay:
                yield of_xid(gpu, fault, fault.is_doubtful and self._node.latest(gpu, RECOVERY, now) == 0)

    def update(self, now: float) -> None:
        node, time = self._node, now + self._node.clock_offset
        self._was_latched = node.definitions.is_latched
        if not self._all:
            return
        gpus = {stay: gpu for gpu in node.inventory.attached for stay in (node.stay(gpu.binding), self._boot_of(gpu))}
        stays = {node.stay(binding) for binding in node.host.bound}

        def updated(fault: Fault) -> Fault:
            gpu = gpus.get(fault.stay or "")
            if fault.rule in CURABLE:
                is_rebooted = not (fault.stay or "").startswith(f"{node.boot_id}/")
                is_over = is_rebooted or (gpu is not None and node.latest(gpu, CURABLE[fault.rule], now) == 0)
            else:
                is_over = fault.stay not in stays or (fault.severity == WARNING and time - fault.last > XID_WARNING_S)
            if is_over or not gpu:
                return replace(fault, stay=None) if is_over else fault
            is_asked_for = not isinstance(recovery := node.latest(gpu, RECOVERY, now), str) and recovery > 0
            return replace(fault, uuid=gpu.uuid or fault.uuid, is_doubtful=fault.is_doubtful or is_asked_for)

        found = (updated(fault) if fault.stay else fault for fault in self._all)
        self._all = [f for f in found if f.stay or (f.severity == FAILURE and time - f.last < REMEMBERED_S)]

    def escalate(self, incident: Incident, time: float) -> None:
        if not incident.gpu or incident.severity != FAILURE or incident.is_injected:
            return
        uuid, stay = self._node.occupant(incident.gpu.binding.bus_id) or "", self._boot_of(incident.gpu)
        if incident.rule in CURABLE:
            if not (fault := self._find(stay, incident.rule)):
                self._all.append(fault := Fault(uuid, incident.rule, FAILURE, stay, time, time))
            incident.since = fault.since
        returns = sum(not fault.stay and (fault.uuid, fault.rule) == (uuid, incident.rule) for fault in self._all)
        if returns >= RETURNS_TO_ESCALATE:
            incident.action, incident.evidence = INSPECT, {**incident.evidence, "returns": returns}

    def store(self) -> None:
        del self._all[:-MAX_FAULTS]
        if (stored := tuple(self._all)) != self._node.definitions.faults:
            self._node.amend(lambda definitions: replace(definitions, faults=stored))

    def _boot_of(self, gpu: Gpu) -> str:
        return f"{self._node.boot_id}/{self._node.occupant(gpu.binding.bus_id)}"

    def _find(self, stay: str | None, rule: str) -> Fault | None:
        return next((fault for fault in self._all if (fault.stay, fault.rule) == (stay, rule)), None)
