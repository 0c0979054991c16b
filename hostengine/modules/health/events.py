"""Journals each incident when it is raised, when it changes, and when it goes."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from hostengine.core.description import Description
from hostengine.core.node import Node
from hostengine.core.notices import Detail, Notice
from hostengine.core.tenant import Tenant
from hostengine.modules.health import acknowledgements
from hostengine.modules.health.documents import ACKNOWLEDGEMENTS
from hostengine.rules import Incident, IncidentKey


class DescribedIncident(NamedTuple):
    """With what its entity was called at the time. The slot may have another card when the incident goes."""

    incident: Incident
    description: Description | None

    @classmethod
    def of(cls, node: Node, incident: Incident) -> "DescribedIncident":
        return cls(incident, node.describe(incident.entity) if incident.entity else None)

    @property
    def id(self) -> str:
        """What clients know it by."""
        if not self.description:
            owner = "node"
        elif self.description.gpu is not None:
            owner = str(self.description.gpu)
        else:
            owner = self.description.name
        suffix = ":injected" if self.incident.is_injected else ""
        return f"{owner}:{self.incident.rule}{suffix}"

    def notice(self, kind: str, text: str, **more: Detail) -> Notice:
        incident = self.incident
        data: dict[str, Detail] = {
            "incident": self.id,
            "system": incident.system,
            "severity": incident.severity.value,
            **more,
            "remedy": incident.remedy.value,
            "action": incident.action,
            "injected": incident.is_injected,
            "since": incident.since,
        }
        text = f"{text}: {incident.message}"
        if self.description:
            return self.description.notice(kind, text, **data)
        return Notice(kind, f"the node {text}", data=data)


class IncidentEvents:
    def __init__(
        self, node: Node, already_journalled: Iterable[Incident], affected: Callable[[Incident], tuple[Tenant, ...]]
    ) -> None:
        self._node = node
        self._affected = affected
        self.journalled = self._describe(already_journalled)

    def update(self, incidents: Iterable[Incident], is_watched: Callable[[Incident], bool]) -> None:
        """`incidents` are all that the journal should now have as open."""
        current = self._describe(incidents)
        for key, old in self.journalled.items():
            if key not in current:
                reason = self._why_gone(old, is_watched)
                self._node.notices.append(old.notice("health_cleared", f"no longer reports ({reason})", reason=reason))
        for new in current.values():
            if self._is_news(new.incident):
                notice = new.notice("health_incident", f"has a health {new.incident.severity}")
                self._node.notices.append(notice._replace(tenants=self._affected(new.incident)))
        self.journalled = current

    def _describe(self, incidents: Iterable[Incident]) -> dict[IncidentKey, DescribedIncident]:
        return {incident.key: DescribedIncident.of(self._node, incident) for incident in incidents}

    def _why_gone(self, old: DescribedIncident, is_watched: Callable[[Incident], bool]) -> str:
        if old.description:
            there_now = self._node.describe(old.description.entity)
            if not there_now.is_attached or there_now.gpu != old.description.gpu:
                return "detached"
        return "cleared" if is_watched(old.incident) else "unwatched"

    def _is_news(self, incident: Incident) -> bool:
        if acknowledgements.find(self._node, incident):
            return False
        old = self.journalled.get(incident.key)
        has_outgrown_acknowledgement = incident.key in self._node.definitions.rows(ACKNOWLEDGEMENTS)
        return not old or old.incident.severity != incident.severity or has_outgrown_acknowledgement
