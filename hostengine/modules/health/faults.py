"""The GPUs' stored faults: what keeps an XID raised until a repair, and shows that a fault has returned."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from hostengine.core.entity import GPU, Entity
from hostengine.core.fields import XID, Value
from hostengine.core.host import Binding
from hostengine.core.inventory import Gpu
from hostengine.core.kernel_lines import ErrorLine, Trouble
from hostengine.core.node import Node
from hostengine.core.plan import LiveWatch
from hostengine.core.xids import ENDS, RECOVERY_CHANGED, OpenFault, Raised, meaning, overridden_meaning, recovery
from hostengine.modules.health.documents import FAULTS, Fault
from hostengine.modules.health.incidents import as_drill
from hostengine.rules import FAILURE, WARNING, Advice, Extent, Incident, Remedy, Severity
from hostengine.rules.gpu import DOUBLE_BIT, RECOVERY

XID_FAULT = "xid"  # The name of each fault and incident that is an XID.
XID_WARNING_S = 3600
REMEMBERED_S = 30 * 86_400
RETURNS_TO_ESCALATE = 2
MAX_FAULTS = 1000
OLD_S = 600  # A fault from this long before the engine's start has left time for a reset.
# The rules whose faults a reset cures, as it does an XID's. Each has the field that then reads 0.
CURABLE = {"double_bit_ecc": DOUBLE_BIT, "recovery_action": RECOVERY}
INSPECT = Advice(Remedy.SERVICE, "Take the GPU out of use and inspect the hardware: resets have not cured this")


class FatalKernelError(NamedTuple):
    """One that has no XID."""

    system: str
    message: str
    xid: int  # It says the same, where it was logged too.


KERNEL_ERRORS: dict[str, FatalKernelError] = {
    Trouble.OFF_THE_BUS: FatalKernelError("pcie", "the kernel log says that the GPU has fallen off the bus", 79),
    Trouble.GSP_SILENT: FatalKernelError(
        "driver", "the kernel log says that the GSP firmware keeps failing to answer", 119
    ),
}


class Faults:
    """A logged fault is open for one binding of its card.

    A rule's is until the node reboots, or its field reads 0 and its incident has gone. That lags, as during a reset.
    """

    def __init__(self, node: Node, started: float) -> None:
        self._node = node
        self._started = started
        self._faults = dict(node.definitions.rows(FAULTS))
        self._new_ids = count(node.definitions.next_id(FAULTS))
        known = node.definitions.boot.ids.gpus
        self._earlier_bindings = {gpu.bus_id: node.binding_id(Binding(gpu.bus_id, gpu.inode)) for gpu in known}
        self._is_first_start = not node.definitions.slots
        self._standing: set[tuple[str, str]] = set()  # The UUID and the rule of each curable incident since `update`.
        self._tell_core()
        node.xids.restore(node.open_faults)

    @property
    def has_any(self) -> bool:
        return bool(self._faults)

    def add_xid(self, raised: Raised) -> None:
        sighting = raised.sighting
        bus_id = sighting.bus_id
        binding_id = self._binding_in(bus_id)
        if not binding_id or raised.is_outdated or sighting.source == "injected":
            return
        if sighting.code in ENDS:
            ended = self._find(binding_id, XID_FAULT, ENDS[sighting.code])
            if ended is not None:
                self._faults[ended] = replace(self._faults[ended], open_during=None)
        if sighting.code == RECOVERY_CHANGED and sighting.line:
            superseded = self._find(binding_id, XID_FAULT, RECOVERY_CHANGED)
            if superseded is not None:  # What the driver asks for now replaces what it asked for.
                del self._faults[superseded]
        if sighting.meaning.is_incident:
            fault = self._new(bus_id, XID_FAULT, sighting.code, Severity(sighting.meaning.severity), sighting.time)
            self._add(replace(fault, count=raised.times, recovery=sighting.recovery))
        cause = sighting.cause
        # The line of the cause itself may be lost.
        if cause and meaning(cause).is_incident and self._find(binding_id, XID_FAULT, cause) is None:
            self._add(self._new(bus_id, XID_FAULT, cause, Severity(meaning(cause).severity), sighting.time))

    def add_kernel_error(self, error: ErrorLine) -> None:
        """The driver repeats these at each try, which is no new fault."""
        if not error.bus_id or error.trouble not in KERNEL_ERRORS:
            return
        binding_id = self._binding_in(error.bus_id)
        if not binding_id:
            return
        old = self._find(binding_id, error.trouble)
        if old is None or self._faults[old].is_doubtful:
            self._add(self._new(error.bus_id, error.trouble.value, None, FAILURE, error.time))

    def end_logged(self, entity: Entity) -> None:
        """The GPU has been reset."""
        binding_id = self._node.describe(entity).binding_id
        for number, fault in self._faults.items():
            if fault.open_during == binding_id:
                self._faults[number] = replace(fault, open_during=None)

    def required_watches(self, interval_s: float) -> Iterator[LiveWatch]:
        """The driver's own word is the one sign of a reset that came without a rebind."""
        faulty = tuple(gpu.entity for gpu in self._node.inventory.attached if self._open_on(gpu.entity))
        if faulty:
            yield LiveWatch((RECOVERY,), interval_s, entities=faulty)

    def incidents_of(self, entity: Entity, now: float) -> Iterator[Incident]:
        faults = self._open_on(entity)
        codes = {fault.xid for fault in faults}
        for fault in faults:
            has_xid_too = fault.name in KERNEL_ERRORS and KERNEL_ERRORS[fault.name].xid in codes
            if not has_xid_too:
                yield _incident(entity, fault, self._doubt(entity, fault, now))

    def drills_on(self, entity: Entity, now: float) -> Iterator[Incident]:
        code = self._node.injected(entity, now).get(XID.id)
        if code is None or not meaning(int(code)).is_incident:
            return
        time = now + self._node.clock_offset
        severity = Severity(meaning(int(code)).severity)
        yield as_drill(_incident(entity, Fault("", XID_FAULT, int(code), severity, None, time, time)))

    def ahead_of_attach(self) -> Iterator[Incident]:
        """What was logged while no engine ran is counted at the attach, and must show before that."""
        node = self._node
        for gpu in node.inventory.awaited:
            if gpu.binding not in node.host.bound:
                continue
            for sighting in node.xids.fatal_waiting(gpu.binding.bus_id):
                time = sighting.time + node.clock_offset
                fault = Fault("", XID_FAULT, sighting.code, FAILURE, None, time, time, recovery=sighting.recovery)
                yield _incident(gpu.entity, fault)

    def update(self, now: float) -> None:
        """Close what is over. Only a failure is remembered after that."""
        for number, fault in list(self._faults.items()):
            if fault.open_during is not None:
                fault = self._updated(fault, now)
            if fault.open_during is None and fault.severity is WARNING:
                del self._faults[number]
            else:
                self._faults[number] = fault
        self._standing.clear()

    def escalate(self, incident: Incident, time: float) -> Incident:
        """Remember a curable failure, and ask for service if a failure keeps returning."""
        entity = incident.entity
        if not entity or entity.kind != GPU or incident.severity is not FAILURE or incident.is_injected:
            return incident
        uuid = self._node.occupant(entity.key) or ""
        same = [f for f in self._faults.values() if (f.uuid, f.name, f.xid) == (uuid, incident.name, incident.xid)]
        if incident.name in CURABLE:
            self._standing.add((uuid, incident.name))
            fault = next((fault for fault in same if fault.open_during == self._node.boot_id), None)
            if not fault:
                fault = Fault(uuid, incident.name, None, FAILURE, self._node.boot_id, time, time)
                self._faults[next(self._new_ids)] = fault
            incident = replace(incident, since=fault.since)
        # Old ones are kept and not counted, so that a wrong clock erases none.
        returns = sum(fault.open_during is None and time - fault.last < REMEMBERED_S for fault in same)
        if returns < RETURNS_TO_ESCALATE:
            return incident
        evidence = {**incident.evidence, "returns": returns}
        return replace(incident, remedy=INSPECT.remedy, action=INSPECT.text, evidence=evidence)

    def store(self) -> None:
        if len(self._faults) > MAX_FAULTS:
            by_importance = sorted(self._faults, key=lambda number: _importance(self._faults[number]))
            for number in by_importance[:-MAX_FAULTS]:
                del self._faults[number]
        if self._faults != self._node.definitions.rows(FAULTS):
            rows = dict(self._faults)
            self._node.amend(lambda definitions: definitions.with_rows(FAULTS, rows))
            self._tell_core()

    def _tell_core(self) -> None:
        self._node.open_faults = [
            OpenFault(fault.open_during, fault.xid, fault.severity is FAILURE, fault.is_old, fault.count, fault.last)
            for fault in self._faults.values()
            if fault.open_during is not None and fault.name not in CURABLE
        ]

    def _new(self, bus_id: str, name: str, xid: int | None, severity: Severity, heard_at: float) -> Fault:
        node = self._node
        binding_id = self._binding_in(bus_id)
        time = heard_at + node.clock_offset
        is_long_ago = time < self._started - OLD_S
        was_rebound = time < self._started and self._earlier_bindings.get(bus_id, binding_id) != binding_id
        return Fault(
            uuid=node.occupant(bus_id) or "",
            name=name,
            xid=xid,
            severity=severity,
            open_during=binding_id,
            since=time,
            last=time,
            is_doubtful=is_long_ago or was_rebound or node.is_detach_requested,
            is_old=is_long_ago and self._is_first_start,
            heard_at=heard_at,
        )

    def _add(self, new: Fault) -> None:
        number = self._find(new.open_during, new.name, new.xid)
        if number is None:
            self._faults[next(self._new_ids)] = replace(new, count=max(1, new.count))
        else:
            self._faults[number] = _repeated(self._faults[number], new)

    def _updated(self, fault: Fault, now: float) -> Fault:
        gpu = self._gpu_with(fault)
        if self._is_over(fault, gpu, now):
            return replace(fault, open_during=None)
        if not gpu:
            return fault
        asked = self._node.latest(gpu.entity, RECOVERY, now)
        wants_reset = isinstance(asked, int) and recovery(asked).remedy in (Remedy.RESET, Remedy.REBOOT)
        return replace(fault, uuid=gpu.uuid or fault.uuid, was_asked_for=fault.was_asked_for or wants_reset)

    def _gpu_with(self, fault: Fault) -> Gpu | None:
        node = self._node
        for gpu in node.inventory.attached:
            if fault.name in CURABLE:
                has_it = node.occupant(gpu.binding.bus_id) == fault.uuid
            else:
                has_it = node.binding_id(gpu.binding) == fault.open_during
            if has_it:
                return gpu
        return None

    def _is_over(self, fault: Fault, gpu: Gpu | None, now: float) -> bool:
        node = self._node

        def reads_zero(field: int) -> bool:
            return gpu is not None and node.latest(gpu.entity, field, now) == 0

        if fault.name in CURABLE:
            is_cured = reads_zero(CURABLE[fault.name]) and (fault.uuid, fault.name) not in self._standing
            return is_cured or fault.open_during != node.boot_id
        if fault.open_during not in [node.binding_id(binding) for binding in node.host.bound]:
            return True
        if fault.was_asked_for and reads_zero(RECOVERY):
            return True
        # The monotonic clock cannot be set, but release 0.1.0 did not store its time.
        age_s = now + node.clock_offset - fault.last if fault.heard_at is None else now - fault.heard_at
        return fault.severity is WARNING and age_s > XID_WARNING_S

    def _doubt(self, entity: Entity, fault: Fault, now: float) -> str | None:
        """Why a fatal fault may be over, though no repair was seen."""
        if fault.severity is not FAILURE or fault.was_asked_for:
            return None
        if fault.is_old:
            minutes = (self._started - fault.last) / 60
            age = f"{minutes:.0f} minutes" if minutes < 120 else f"{minutes / 60:.0f} hours"
            return f"This is old evidence, from {age} before the engine started"
        if fault.is_doubtful and self._node.latest(entity, RECOVERY, now) == 0:
            return "The driver asks for no recovery now"
        return None

    def _open_on(self, entity: Entity) -> list[Fault]:
        """The logged ones."""
        if entity.kind != GPU:
            return []
        binding_id = self._node.describe(entity).binding_id
        return [fault for fault in self._faults.values() if fault.open_during == binding_id]

    def _binding_in(self, bus_id: str) -> str | None:
        for binding in self._node.host.bound:
            if binding.bus_id == bus_id:
                return self._node.binding_id(binding)
        return None

    def _find(self, binding_id: str | None, name: str, xid: int | None = None) -> int | None:
        for number, fault in self._faults.items():
            if (fault.open_during, fault.name, fault.xid) == (binding_id, name, xid):
                return number
        return None


def _repeated(old: Fault, new: Fault) -> Fault:
    total = old.count + new.count
    if old.severity is FAILURE and new.severity is WARNING:
        return replace(old, count=total)
    if old.severity is FAILURE:  # A repeat that may be over casts no doubt on one that is not.
        new = replace(new, is_doubtful=new.is_doubtful and old.is_doubtful, is_old=new.is_old and old.is_old)
    return replace(new, since=old.since, count=total)


def _importance(fault: Fault) -> tuple[bool, float]:
    """Open failures are the last to be dropped, and among the others the newest."""
    return fault.open_during is not None and fault.severity is FAILURE, fault.last


def _incident(entity: Entity, fault: Fault, doubt: str | None = None) -> Incident:
    """With a doubt whether it still holds, a failure is a warning."""
    evidence: dict[str, Value] = {"count": fault.count, "last_time": fault.last}
    if fault.xid is None:
        error = KERNEL_ERRORS[fault.name]
        about = meaning(error.xid)
        system = error.system
        message = error.message
    else:
        about = overridden_meaning(fault.xid, fault.recovery)
        system = about.system
        message = f"XID {fault.xid}, {about.name}"
        if fault.count > 1:
            message += f", {fault.count} times"
        evidence = {"xid": fault.xid} | evidence
    if doubt:
        message += f". {doubt}, so the GPU may have been reset since"
    clears = "with a reset of the GPU, a rebind, a reload of the module or a reboot"
    if fault.severity is WARNING:
        clears = f"an hour after the last one, or {clears}"
    return Incident(
        entity=entity,
        name=fault.name,
        xid=fault.xid,
        system=system,
        severity=WARNING if doubt else fault.severity,
        remedy=about.remedy,
        evidence=evidence,
        extent=Extent(fault.severity, {"count": fault.count}),
        since=fault.since,
        message=message,
        action=about.advice,
        clears=clears,
    )
