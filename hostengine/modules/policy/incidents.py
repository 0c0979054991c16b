"""Conditions on health's incidents."""

from collections.abc import Sequence
from typing import Protocol

from hostengine.core.entity import Entity
from hostengine.core.node import Node
from hostengine.core.notices import Detail
from hostengine.modules.policy.conditions import Condition
from hostengine.modules.policy.monitors import Monitor, PolicyViolation
from hostengine.modules.policy.stored import Episode
from hostengine.modules.policy.subjects import THE_NODE
from hostengine.rules import FAILURE, Incident, IncidentKey


class IncidentSource(Protocol):
    """What policies ask of health."""

    def watch_all(self, reason: str, is_wanted: bool) -> None: ...

    def covered_by(self, group: int) -> list[Entity]: ...

    def standing(self, entity: Entity | None, group: int) -> Sequence[Incident]: ...

    def awaits_judging(self, key: IncidentKey) -> bool: ...

    def id_of(self, incident: Incident) -> str: ...


class IncidentMonitor(Monitor):
    def __init__(self, node: Node, entity: Entity, condition: Condition, group: int, health: IncidentSource) -> None:
        super().__init__(node, entity, condition)
        self._owner = None if entity == THE_NODE else entity
        self._group = group
        self._health = health

    def violations(self, now: float) -> list[PolicyViolation]:
        standing = self._health.standing(self._owner, self._group)
        return [self._violation(incident) for incident in standing if _matches(self.condition, incident)]

    def is_unknown(self, episode: Episode) -> bool:
        return self._health.awaits_judging(IncidentKey.of(self._owner, episode.rule or ""))

    def _violation(self, incident: Incident) -> PolicyViolation:
        details: dict[str, Detail] = {
            "incident": self._health.id_of(incident),
            "system": incident.system,
            "severity": incident.severity.value,
            "remedy": incident.remedy.value,
        }
        message = incident.message.removesuffix(" (injected)")  # The event is marked as a whole.
        return PolicyViolation(
            value=None,
            text=f"health {incident.severity}: {message}",
            is_drill=incident.is_injected,
            rule=incident.rule,
            is_failure=incident.severity is FAILURE,
            details=details,
            advice=incident.action,
        )


def _matches(condition: Condition, incident: Incident) -> bool:
    if condition.severity == FAILURE and incident.severity is not FAILURE:
        return False
    return condition.system in (None, incident.system) and condition.rule in (None, incident.name, incident.rule)
