"""Keeps the incidents up to date, whether or not anybody asks."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from time import monotonic

from hostengine.core.definitions import ALL_GPUS, Definitions, without
from hostengine.core.description import Description
from hostengine.core.entity import GPU, Entity, State
from hostengine.core.errors import Code, Refusal, quoted
from hostengine.core.fields import Missing, Value
from hostengine.core.host import parse_bus_id
from hostengine.core.kernel_lines import ErrorLine
from hostengine.core.module import Module
from hostengine.core.node import Node
from hostengine.core.notices import Detail, Notice
from hostengine.core.plan import LiveWatch
from hostengine.core.problems import Problem, empty_slot
from hostengine.core.remembered import AWAITED, MISSING
from hostengine.core.xids import Raised
from hostengine.modules.health import acknowledgements, blind_spots, expected, incidents, watches
from hostengine.modules.health.affected import Affected, TenantsAt
from hostengine.modules.health.causes import find_causes
from hostengine.modules.health.documents import ACKNOWLEDGEMENTS, BASELINES, WATCHES, Acknowledgement, HealthWatch
from hostengine.modules.health.evaluator import EntityResults, Evaluator
from hostengine.modules.health.events import DescribedIncident, IncidentEvents
from hostengine.modules.health.expected import Expectations
from hostengine.modules.health.faults import Faults
from hostengine.modules.health.ignored import is_ignored
from hostengine.modules.health.logged import LoggedIncidents
from hostengine.modules.health.stored import StoredIncidents
from hostengine.modules.health.watches import DEFAULT_WATCH, required_system
from hostengine.rules import FAILURE, RULES, Examination, Examiner, Incident, IncidentKey
from hostengine.rules.causes import is_needed_by

AGAINST_BASELINE = ("nvlink_down", "pcie_narrowed", "pcie_slowed")

# Gives another module's incidents. It is handed a way to find one that is open.
Source = Callable[[Callable[[IncidentKey], Incident | None]], Iterable[Incident]]


class Health(Module):
    def __init__(self, node: Node, started: float, tenants_at: TenantsAt = lambda *_: ()) -> None:
        gpu_rules = [rule for rule in RULES.values() if rule.kind == GPU]
        self.examiner = Examiner(watches.fields_of(gpu_rules), self.examine, self.watch_others, self.examine_others)
        self._node = node
        self._incidents: dict[IncidentKey, Incident] = {}  # With the ignored ones, whose rules go on.
        self.ignored: dict[IncidentKey, Incident] = {}
        self.expectations = Expectations(node, self._recall)
        self.sources: list[Source] = []
        self._causes: dict[IncidentKey, IncidentKey] = {}  # By effect.
        self._devices: dict[Entity, Description] = {}  # Those that were present in the last round.
        self._gpus: list[Entity] = []  # Among those.
        self._reset_gpus: set[Entity] = set()  # Whose reset is not over, so they have no new values yet.
        self._others_found: list[Incident] = []
        self._others_found_from: object = None
        self._known: list[Description] = []  # The node makes a new list whenever one of them changes.
        self._watch_all_reasons: set[str] = set()
        self._evaluator = Evaluator(node, self._open_incident)
        self._faults = Faults(node, started)
        self._logged = LoggedIncidents(node)
        self._stored = StoredIncidents(node)
        self.affected = Affected(node, tenants_at)
        self._events = IncidentEvents(node, self._stored.left_open(), self.affected.of)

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
        return [each for each in found if systems is None or _counts_under(each, systems)]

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

    def examine(self, entity: Entity, values: Mapping[int, Value], now: float) -> Examination:
        """Given fresh values of the examiner's fields. The entity need not be watched."""
        by_rules = self._evaluator.examine(entity, values, now)
        found = [*self._faults.incidents_of(entity, now), *by_rules.incidents]
        found += [incident for incident in self.of([entity]) if incident.name in expected.NAMES]
        return self._without_ignored(by_rules._replace(incidents=found))

    def watch_others(self, gpus: Sequence[Entity] | None) -> LiveWatch:
        fields = watches.fields_of(rule for rule in RULES.values() if rule.kind != GPU)
        return LiveWatch(fields, DEFAULT_WATCH.interval_s, entities=tuple(watches.others(self._node, gpus)))

    def examine_others(self, gpus: Sequence[Entity] | None, now: float) -> dict[Entity | None, Examination]:
        """Their open incidents, and a single look for what no watch covers. None stands for the node."""
        found: dict[Entity | None, Examination] = {}
        for entity in watches.others(self._node, gpus):
            look = self._evaluator.examine_unwatched(entity, now)
            standing = [each for each in self.of([entity]) if not each.is_injected and not incidents.is_gap(each)]
            found[entity] = self._without_ignored(look._replace(incidents=[*standing, *look.incidents]))
        if gpus is None:
            # The rest of the system "driver" are the blind spots, and the problems that each GPU's examination has.
            own = [each for each in self.of([None]) if each.system != "driver" or each.name in expected.NAMES]
            found[None] = Examination(own, [], {}, [])
        return found

    def objections(self, entity: Entity, values: Mapping[int, Value], now: float) -> list[Incident]:
        """What counts against giving the entity work, given the same values."""
        examination = self._without_ignored(self._evaluator.examine(entity, values, now))
        found = [incident for incident in examination.of_node if incident.blocks_work]
        found += [incident for incident in self.against(entity) if self._is_standing_failure(incident)]
        found += [each for each in examination.incidents if each.blocks_work or self._is_standing_failure(each)]
        unjudged = {RULES[name].part for name in examination.failed_rules}
        found += [each for each in self.of([None]) if each.subject in unjudged and not self.acknowledgement(each)]
        return found

    # What the node asks.

    def required_watches(self) -> Iterator[LiveWatch]:
        self._evaluator.set_watches(self._watches)
        for group, watch in self._watches:
            yield watches.live_watch(self._node, group, watch)
        yield from self.expectations.required_watches()
        yield from self._faults.required_watches(DEFAULT_WATCH.interval_s)

    def abandoned_slots(self) -> list[str]:
        acknowledged = self._node.definitions.rows(ACKNOWLEDGEMENTS)
        slots = self._node.definitions.slots
        return [bus_id for bus_id in slots if incidents.of_problem(empty_slot(bus_id)).key in acknowledged]

    def on_kernel_error(self, error: ErrorLine) -> None:
        self._faults.add_kernel_error(error)

    def on_xid(self, raised: Raised, now: float) -> None:
        self._faults.add_xid(raised)

    def on_xid_details(self, raised: Raised) -> None:
        self._faults.add_xid(raised)

    def on_reset(self, gpu: Entity) -> None:
        self._faults.end_logged(gpu)
        self._reset_gpus.add(gpu)

    def on_stop(self) -> None:
        self._evaluator.store_counters(monotonic())

    def evaluate(self, now: float) -> None:
        self._update_devices()
        self._forget_reset_gpus()
        self._stored.forget_unlisted()
        self._stored.update_awaited(now)
        self._faults.update(now)
        time = now + self._node.clock_offset
        found = [self._with_start(self._faults.escalate(each, time), time) for each in self._find_incidents(now)]
        self._faults.store()

        early = [*self._faults.ahead_of_attach(), *self._stored.still_standing()]
        current = {incident.key: incident for incident in (*early, *found)}
        ignored = {key: incident for key, incident in current.items() if is_ignored(self._node, incident)}
        if current.keys() != self._incidents.keys() or ignored.keys() != self.ignored.keys():
            self._node.revision += 1
        self._incidents = current
        self.ignored = ignored
        self._update_causes(now)

        self.affected.update(current, self._stored.dormant, now)
        self._events.update(filter(self._belongs_in_journal, current.values()), self._is_watched)
        self._end_dormant_incidents(now)
        self._stored.store(found, now)
        self._end_acknowledgements(now)

    # One round.

    @property
    def _watches(self) -> list[tuple[int, HealthWatch]]:
        found = list(self._node.definitions.rows(WATCHES).items())
        if self._watch_all_reasons:
            found.append((ALL_GPUS, DEFAULT_WATCH))
        return found

    def _update_devices(self) -> None:
        """Put aside what is known of those that have left, or have been bound anew."""
        node = self._node
        if node.known is self._known:
            return
        self._known = node.known
        devices = {entity: node.describe(entity) for entity in node.present if entity == entity.device}
        for entity, before in self._devices.items():
            after = devices.get(entity)
            if not after or after.binding_id != before.binding_id or after.name != before.name:
                self._evaluator.forget(entity)
                self._incidents = {key: each for key, each in self._incidents.items() if each.entity != entity}
                self._stored.suspend(entity)
            if not after and before.reason == MISSING:  # It was forgotten, so nothing of it is to return.
                self._stored.forget(entity)
        self._devices = devices
        self._gpus = [entity for entity in devices if entity.kind == GPU]
        self._others_found_from = None

    def _forget_reset_gpus(self) -> None:
        """As after a rebind, what they did before counts no longer."""
        while self._reset_gpus and not self._node.is_in_reset:
            gpu = self._reset_gpus.pop()
            self._evaluator.forget(gpu)
            self._incidents = {key: each for key, each in self._incidents.items() if each.entity != gpu}
            self._stored.forget(gpu)

    def _update_causes(self, now: float) -> None:
        standing = [incident for incident in self.incidents.values() if not self.acknowledgement(incident)]
        causes = find_causes(self._node, standing, now)
        if causes != self._causes:
            self._causes = causes
            self._node.revision += 1

    def _find_incidents(self, now: float) -> list[Incident]:
        of_entities: list[Incident] = []
        for gpu in self._gpus:
            of_entities += self._of_device(gpu, now)
            of_entities += self._faults.drills_on(gpu, now)
            of_entities += self._faults.incidents_of(gpu, now)
        of_entities += self._of_others(now)
        of_entities += self._logged.find(self._devices, now)
        of_entities += self.expectations.find({each.entity for each in of_entities}, now)
        of_entities += [incident for source in self.sources for incident in source(self._recall)]
        # The blind spots are found last, as they include a rule that has just failed.
        return [*incidents.of_problems(self._node), *blind_spots.find(self._node, now), *of_entities]

    def _of_others(self, now: float) -> list[Incident]:
        """Entities that are not GPUs are many, and in most rounds no scan has brought anything."""
        node = self._node
        facts = (node.plans, node.scan_count, bool(node.injections), now // DEFAULT_WATCH.interval_s)
        if facts != self._others_found_from or node.injections:
            self._others_found_from = facts
            others = [entity for entity in self._devices if entity.kind != GPU]
            self._others_found = [incident for entity in others for incident in self._of_device(entity, now)]
        return self._others_found

    def _of_device(self, entity: Entity, now: float) -> list[Incident]:
        found = self._evaluator.evaluate(entity, now)
        description = self._devices[entity]
        return found if description.state is State.OK else [*found, incidents.of_state(description)]

    def _open_incident(self, entity: Entity, rule: str) -> Incident | None:
        return self._recall(IncidentKey.of(entity, rule))

    def _recall(self, key: IncidentKey) -> Incident | None:
        return self._incidents.get(key) or self._stored.recall(key)

    def _without_ignored(self, examination: Examination) -> Examination:
        return examination._replace(
            incidents=[each for each in examination.incidents if not is_ignored(self._node, each)],
            of_node=[each for each in examination.of_node if not is_ignored(self._node, each)],
        )

    def _with_start(self, incident: Incident, time: float) -> Incident:
        if incident.since:
            return incident
        old = self._incidents.get(incident.key) or self._stored.recall(incident.key)
        return replace(incident, since=old.since if old else time)

    def _is_standing_failure(self, incident: Incident) -> bool:
        return incident.severity is FAILURE and not incident.is_injected and not self.acknowledgement(incident)

    def _belongs_in_journal(self, incident: Incident) -> bool:
        if incident.key in self.ignored:
            return False
        if incident.group is not None:
            return True
        if incident.is_quiet:
            return False
        if not incident.entity:
            return bool(self._watches)
        if incident.entity not in self._devices:  # It is awaited, and nothing new is known of it.
            return incident.key in self._events.journalled
        systems = self.watched_systems(incident.entity)
        return bool(systems) and _counts_under(incident, systems)

    def _is_watched(self, incident: Incident) -> bool:
        if not incident.entity or incident.group is not None:
            return bool(self._watches)
        systems = self.watched_systems(incident.entity)
        return incident.system in systems or (bool(systems) and not required_system(incident.name))

    def _end_dormant_incidents(self, now: float) -> None:
        for key, stored in list(self._stored.dormant.items()):
            if key not in self._incidents and self._is_over(key, stored.incident.entity, stored.binding_id, now):
                del self._stored.dormant[key]

    def _end_acknowledgements(self, now: float) -> None:
        ended = []
        for key, given in self._node.definitions.rows(ACKNOWLEDGEMENTS).items():
            if key in self._incidents:
                has_ended = not self.acknowledgement(self._incidents[key])
            else:
                has_ended = self._is_over(key, given.entity, given.binding_id, now)
            if has_ended:
                ended.append(key)
        if ended:
            self._node.amend(lambda definitions: definitions.without_rows(ACKNOWLEDGEMENTS, *ended))

    def _is_over(self, key: IncidentKey, entity: Entity | None, binding_id: str | None, now: float) -> bool:
        """For an incident that is not raised now. After a restart or in a detach, it may be yet to come back."""
        node = self._node
        if entity and key.rule == MISSING:
            is_back = entity in self._devices and self._devices[entity].reason not in (MISSING, AWAITED)
            return is_back or entity.path not in node.definitions.remembered
        if entity and entity.kind != GPU:  # The driver has no part in finding it.
            is_from_earlier_boot = binding_id != node.describe(entity).binding_id
            return is_from_earlier_boot or self._evaluator.has_judged(entity, key.rule, now)
        if not node.supervisor.is_settled or node.definitions.is_driver_detached:
            return False
        return not entity or entity not in self._devices or self._evaluator.has_judged(entity, key.rule, now)


def _counts_under(incident: Incident, systems: Collection[str]) -> bool:
    """What is wrong with the node, and a device that is dead or needs a recovery, count under any systems."""
    if not incident.entity or incident.system in systems:
        return True
    return incident.severity is FAILURE and not required_system(incident.name)
