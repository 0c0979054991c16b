"""The questions that other modules and the services ask of health. `Health` keeps the answers up to date."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from hostengine.core.definitions import ALL_GPUS, Definitions, without
from hostengine.core.description import Description
from hostengine.core.entity import GPU, Entity
from hostengine.core.errors import Code, Refusal, quoted
from hostengine.core.fields import Missing
from hostengine.core.host import parse_bus_id
from hostengine.core.node import Node
from hostengine.core.notices import Detail, Notice
from hostengine.core.plan import LiveWatch
from hostengine.core.problems import Problem
from hostengine.modules.health import acknowledgements, blind_spots, incidents, watches
from hostengine.modules.health.documents import BASELINES, WATCHES, Acknowledgement, HealthWatch
from hostengine.modules.health.evaluator import Evaluator
from hostengine.modules.health.events import DescribedIncident
from hostengine.modules.health.ignored import is_ignored
from hostengine.modules.health.results import EntityResults
from hostengine.modules.health.stored import StoredIncidents
from hostengine.modules.health.watches import DEFAULT_WATCH, required_system
from hostengine.rules import FAILURE, Incident, IncidentKey
from hostengine.rules.causes import is_needed_by

AGAINST_BASELINE = ("nvlink_down", "pcie_narrowed", "pcie_slowed")


class HealthView:
    ignored: dict[IncidentKey, Incident]
    _node: Node
    _incidents: dict[IncidentKey, Incident]
    _causes: dict[IncidentKey, IncidentKey]
    _watch_all_reasons: set[str]
    _evaluator: Evaluator
    _stored: StoredIncidents

    # Watches.

    def watch_all(self, reason: str, is_wanted: bool) -> None:
        """Watch every system of every entity while there is any reason to, whatever clients set or clear."""
        if is_wanted:
            self._watch_all_reasons.add(reason)
        else:
            self._watch_all_reasons.discard(reason)

    def declared(self, group: int) -> HealthWatch | None:
        definitions = self._node.definitions
        definitions.group(group)  # Refuses an unknown one.
        watch = definitions.rows(WATCHES).get(group)
        is_admins = watch is not None and watch.expires is None
        if group == ALL_GPUS and self._watch_all_reasons and not is_admins:
            return DEFAULT_WATCH
        return watch

    def required(self, group: int) -> HealthWatch:
        watch = self.declared(group)
        if not watch:
            message = f"Health watches not enabled. Please enable watches. (`dcgmi_py health -g {group} -s a`)"
            raise Refusal(Code.NOT_CONFIGURED, message)
        return watch

    def watch_of(self, group: int) -> LiveWatch:
        """What must have been read before the group's verdict is given."""
        return watches.live_watch(self._node, group, self.required(group))

    def node_watch(self) -> LiveWatch:
        """Likewise for the node's verdict. It asks for nothing that is not sampled on every entity."""
        if self._watch_all_reasons:
            return watches.live_watch(self._node, ALL_GPUS, DEFAULT_WATCH)
        if self.declared(ALL_GPUS):
            return self.watch_of(ALL_GPUS)
        return LiveWatch((), DEFAULT_WATCH.interval_s)

    def watched_systems(self, entity: Entity) -> set[str]:
        watched = self._evaluator.watched.get(entity)
        return watched.systems if watched else set()

    def results(self, entity: Entity) -> EntityResults:
        """What its watch could and could not check in the last round."""
        watched = self._evaluator.watched.get(entity)
        return watched.results if watched and watched.results else EntityResults()

    @property
    def awaited(self) -> list[Entity]:
        return self._stored.awaited

    # Incidents.

    @property
    def incidents(self) -> Mapping[IncidentKey, Incident]:
        """The failed parts are added here too, as this module may be one and then completes no round."""
        node = self._node
        counted = without(self._incidents, *self.ignored) if self.ignored else self._incidents
        if not node.parts.failures:
            return counted
        time = node.parts.now + node.clock_offset
        failed = (replace(incident, since=time) for incident in blind_spots.of_failed_parts(node))
        return counted | {each.key: each for each in failed if each.key not in self._incidents}

    def of(self, owners: Collection[Entity | None], systems: Collection[str] | None = None) -> list[Incident]:
        """Among the owners, None stands for the node. The incidents that count only in one group are left out."""
        found = [each for each in self.incidents.values() if each.entity in owners and each.group is None]
        return [each for each in found if systems is None or counts_under(each, systems)]

    def against(self, gpu: Entity, systems: Collection[str] | None = None) -> list[Incident]:
        """Those of the GPU, and of the entities that it needs."""
        troubled = {each.entity for each in self._incidents.values() if each.entity}
        return self.of([gpu, *(entity for entity in troubled if is_needed_by(self._node, entity, gpu))], systems)

    def cause_of(self, incident: Incident) -> Incident | None:
        """An acknowledged incident explains nothing, as nobody would hear of what is below it."""
        key = self._causes.get(incident.key)
        cause = self._incidents.get(key) if key else None
        return cause if cause and not self.acknowledgement(cause) else None

    def id_of(self, incident: Incident) -> str:
        return DescribedIncident.of(self._node, incident).id

    def find(self, incident_id: str) -> Incident:
        for incident in self.incidents.values():
            if self.id_of(incident).lower() == incident_id.lower():
                return incident
        message = f"there is no incident {quoted(incident_id)}: `dcgmi_py health --incidents` lists them"
        raise Refusal(Code.UNKNOWN_INCIDENT, message)

    def describe(self, incident: Incident) -> Description | None:
        return DescribedIncident.of(self._node, incident).description

    def notice(self, kind: str, text: str, incident: Incident, **more: Detail) -> Notice:
        return DescribedIncident.of(self._node, incident).notice(kind, text, **more)

    def acknowledge(self, incident: Incident, note: str, now: float) -> Definitions:
        return acknowledgements.acknowledge(self._node, incident, note, now)

    def acknowledgement(self, incident: Incident) -> Acknowledgement | None:
        return acknowledgements.find(self._node, incident)

    def is_acknowledged(self, problem: Problem) -> bool:
        """An ignored one counts as such."""
        incident = incidents.of_problem(problem)
        return self.acknowledgement(incident) is not None or is_ignored(self._node, incident)

    def forget_baseline(self, slot: str) -> Definitions | None:
        """None unless the GPU in that slot has fallen short of it."""
        bus_id = parse_bus_id(slot)
        if bus_id and any(IncidentKey.of(Entity(GPU, bus_id), rule) in self._incidents for rule in AGAINST_BASELINE):
            return self._node.definitions.without_rows(BASELINES, bus_id)
        return None

    # What other modules ask.

    def worst_by_system(self, entity: Entity) -> dict[str, str] | None:
        """The severities of the real incidents, acknowledged or not. None if the entity is not watched."""
        systems = self.watched_systems(entity)
        if not systems:
            return None
        worst: dict[str, str] = {}
        for incident in self.against(entity, systems):
            if not incident.is_injected and not incident.is_quiet and worst.get(incident.system) != FAILURE:
                worst[incident.system] = incident.severity.value
        return worst

    def covered_by(self, group: int) -> list[Entity]:
        return watches.covered_by(self._node, group)

    def standing(self, entity: Entity | None, group: int) -> list[Incident]:
        """Those that are news in the group's verdict, with drills. What counts only in that group is the node's."""
        found = []
        for incident in self.incidents.values():
            is_owned = (
                incident.entity == entity if incident.group is None else (incident.group, None) == (group, entity)
            )
            if is_owned and not incident.is_quiet and not self.acknowledgement(incident):
                found.append(incident)
        return found

    def awaits_judging(self, key: IncidentKey) -> bool:
        """Whether it was open before a restart or a detach, and may be yet to come back."""
        return key in self._stored.dormant

    def has_checked(self, entity: Entity, rule: str, now: float) -> bool:
        """Whether the lack of an incident of this rule, as clients name it, shows that the fault is gone."""
        gaps = (reason for each, reason in self.results(entity).unchecked if each.name == rule)
        has_gap = any(reason is not Missing.NOT_SUPPORTED for reason in gaps)
        return not has_gap and self._evaluator.has_judged(entity, rule, now)


def counts_under(incident: Incident, systems: Collection[str]) -> bool:
    """What is wrong with the node, and a device that is dead or needs a recovery, count under any systems."""
    if not incident.entity or incident.system in systems:
        return True
    return incident.severity is FAILURE and not required_system(incident.name)
