"""Reads the node's health for a repair: its faults, and why a lack of them may prove nothing."""

from collections.abc import Container, Iterable, Iterator

from hostengine.core.entity import GPU, Entity
from hostengine.core.node import Node
from hostengine.core.remedy import Remedy
from hostengine.core.states import STARTING
from hostengine.modules.repair import faults
from hostengine.modules.repair.decisions import Observation
from hostengine.modules.repair.peers import Peers
from hostengine.modules.repair.stored import WHOLE_NODE, Fault, Repair
from hostengine.rules import FAILURE, RULES, Incident, IncidentKey
from hostengine.schedulers.scheduler import Finding

REPAIR_PENDING = "repair_pending"  # The rule.


class Observer:
    def __init__(self, node: Node, peers: Peers) -> None:
        self._node = node
        self._peers = peers
        self._health = peers.health
        self._last: object = None
        self._changed_at = 0.0

    def faults(self, repair_warnings: bool, will_test_node: bool = False) -> list[Fault]:
        """A pending remap starts no repair. But it would fail the test that ends one, so it gets its reset first."""
        found = [
            each
            for each in self._standing()
            if faults.calls_for_repair(each, repair_warnings or (will_test_node and each.name == REPAIR_PENDING))
        ]
        keys = {incident.key for incident in found}
        return [self._fault(incident, keys) for incident in found]

    def findings(self) -> dict[object, Finding]:
        """By what tells them apart. A message changes with each count."""
        return {
            (each.key, each.severity): Finding(each.system, each.rule, each.severity is FAILURE, self._message(each))
            for each in self._standing()
        }

    def acknowledged(self) -> list[Incident]:
        return [each for each in self._health.incidents.values() if self._health.acknowledgement(each)]

    def observe(self, repair: Repair, repair_warnings: bool, now: float) -> Observation:
        found = self.faults(repair_warnings, will_test_node=repair.is_of_node and not repair.is_of_checks)
        doubt = None if found else next(self._doubts(repair, now), None)
        pause = self.pause
        facts = ({fault.signature for fault in found}, doubt is None, pause is None, repair.attempts)
        if facts != self._last:
            self._last = facts
            self._changed_at = now
        return Observation(found, doubt, pause, now - self._changed_at)

    @property
    def pause(self) -> str | None:
        if self._node.definitions.is_driver_detached:
            return "the driver is detached on request"
        if self._node.is_in_reset:
            return "a reset is under way"
        if self._node.supervisor.status == STARTING:
            return "the driver has yet to be attached"
        return None

    def doubt_of_node(self) -> str | None:
        """Why any incident may be hidden now."""
        node = self._node
        if self.pause:
            return self.pause
        if self._health.part in node.parts.failures:
            return f"{self._health.part} has failed"
        if node.host.error:
            return "the host cannot be read"
        if node.host.cards and not node.supervisor.is_settled:
            return f"the driver is {node.supervisor.status.state}, and not every GPU has been tried"
        for entity in self._health.awaited:
            return f"{node.describe(entity).title} has yet to be read"
        return None

    def is_gone(self, entity: Entity | None, rule: str, now: float) -> bool:
        is_open = any((each.entity, each.rule) == (entity, rule) for each in self._standing())
        return not is_open and not self._doubt_of(entity, rule, now)

    def _doubt_of(self, entity: Entity | None, rule: str, now: float) -> str | None:
        """Why this incident may be hidden, and not gone."""
        if entity is None:
            return None
        about = self._node.describe(entity)
        if entity in self._node.present:
            return (
                None if self._health.has_checked(entity, rule, now) else f"{about.title} cannot be checked for {rule}"
            )
        if entity.kind == GPU:
            is_forgotten = entity.key not in self._node.definitions.slots
            return None if is_forgotten else f"{about.title} is detached ({about.reason})"
        if entity.path in self._node.definitions.remembered or self._has_failed_collector():
            return f"{about.title} has yet to be found"
        return None

    def _doubts(self, repair: Repair, now: float) -> Iterator[str]:
        if doubt := self.doubt_of_node():
            yield doubt
        own = {(fault.entity, fault.rule) for fault in repair.faults}
        # After a boot many a failure is only a warning at first.
        yield from (self._message(each) for each in self._standing() if (each.entity, each.rule) in own)
        if self._node.is_booting(now) or self._node.is_driver_new(now):  # The fabric and the ports may yet come up.
            yield from (self._message(each) for each in self._standing() if _fails_diagnostic(each))
        acknowledged = {(each.entity, each.rule) for each in self.acknowledged()}
        for entity, rule in sorted(own - acknowledged, key=str):
            if doubt := self._doubt_of(entity, rule, now):
                yield doubt
        if lack := self._peers.config.lacking(self._treated_slots(repair)):
            yield lack

    def _treated_slots(self, repair: Repair) -> set[str]:
        targets = {target for attempt in repair.attempts for target in attempt.targets}
        if WHOLE_NODE in targets or any(each.remedy is Remedy.RESTART_SERVICE for each in repair.attempts):
            return set(self._node.host.cards)
        return targets

    def _has_failed_collector(self) -> bool:
        return any(part.startswith("collector/") for part in self._node.parts.failures)

    def _standing(self) -> Iterable[Incident]:
        incidents = self._health.incidents.values()
        return (each for each in incidents if faults.is_real(each) and not self._health.acknowledgement(each))

    def _fault(self, incident: Incident, others: Container[IncidentKey]) -> Fault:
        cause = self._health.cause_of(incident)
        service = self._peers.daemons.service_of(incident.entity) if incident.entity else None
        return Fault(
            id=self._health.id_of(incident),
            entity=incident.entity,
            rule=incident.rule,
            cure=faults.cure_of(incident, service),
            message=self._message(incident),
            is_check=faults.is_check(incident),
            is_effect=cause is not None and cause.key in others,
        )

    def _message(self, incident: Incident) -> str:
        if not incident.entity:
            return incident.message
        return f"{self._node.describe(incident.entity).title}: {incident.message}"


def _fails_diagnostic(incident: Incident) -> bool:
    return incident.name in RULES and RULES[incident.name].fails_diagnostic
