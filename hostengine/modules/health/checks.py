"""Keeps the incidents up to date, whether or not anybody asks."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from time import monotonic

from hostengine.core.definitions import ALL_GPUS
from hostengine.core.description import Description
from hostengine.core.entity import GPU, Entity, State
from hostengine.core.kernel_lines import ErrorLine
from hostengine.core.module import Module
from hostengine.core.node import Node
from hostengine.core.plan import LiveWatch
from hostengine.core.problems import empty_slot
from hostengine.core.remembered import AWAITED, MISSING
from hostengine.core.xids import Raised
from hostengine.modules.health import blind_spots, incidents, watches
from hostengine.modules.health.affected import Affected, TenantsAt
from hostengine.modules.health.causes import find_causes
from hostengine.modules.health.documents import ACKNOWLEDGEMENTS, WATCHES, HealthWatch
from hostengine.modules.health.evaluator import Evaluator
from hostengine.modules.health.events import IncidentEvents
from hostengine.modules.health.examinations import Examinations
from hostengine.modules.health.expected import Expectations
from hostengine.modules.health.faults import Faults
from hostengine.modules.health.ignored import is_ignored
from hostengine.modules.health.logged import LoggedIncidents
from hostengine.modules.health.stored import StoredIncidents
from hostengine.modules.health.view import HealthView, counts_under
from hostengine.modules.health.watches import DEFAULT_WATCH, required_system
from hostengine.rules import Incident, IncidentKey

# Gives another module's incidents. It is handed a way to find one that is open.
Source = Callable[[Callable[[IncidentKey], Incident | None]], Iterable[Incident]]


class Health(HealthView, Module):
    def __init__(self, node: Node, started: float, tenants_at: TenantsAt = lambda *_: ()) -> None:
        self._node = node
        self._incidents: dict[IncidentKey, Incident] = {}  # With the ignored ones, whose rules go on.
        self.ignored: dict[IncidentKey, Incident] = {}
        self.expectations = Expectations(node, self._recall)
        self.sources: list[Source] = []
        self._causes: dict[IncidentKey, IncidentKey] = {}  # By effect.
        self._devices: dict[Entity, Description] = {}  # Those that were present in the last round.
        self._reset_gpus: set[Entity] = set()  # Whose reset is not over, so they have no new values yet.
        self._known: list[Description] = []  # The node makes a new list whenever one of them changes.
        self._had_any = True  # The last round left an incident, open or dormant, which the next may have to end.
        self._watch_all_reasons: set[str] = set()
        self._evaluator = Evaluator(node, self._open_incident)
        self._faults = Faults(node, started)
        self._logged = LoggedIncidents(node)
        self._stored = StoredIncidents(node)
        self.affected = Affected(node, tenants_at)
        self._events = IncidentEvents(node, self._stored.left_open(), self.affected.of)
        self.examinations = Examinations(node, self, self._evaluator, self._faults)
        self.examiner = self.examinations.examiner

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
        if found or early or self._had_any or self._node.definitions.rows(ACKNOWLEDGEMENTS):
            self._take_on(found, early, now)

    # One round.

    def _take_on(self, found: list[Incident], early: list[Incident], now: float) -> None:
        self._had_any = True  # In case the rest raises.
        current = {incident.key: incident for incident in (*early, *found)}
        ignored = {key: incident for key, incident in current.items() if is_ignored(self._node, incident)}
        if current.keys() != self._incidents.keys() or ignored.keys() != self.ignored.keys():
            self._node.revision += 1
        self._incidents = current
        self.ignored = ignored
        self._update_causes(now)

        self._end_dormant_incidents(now)
        self.affected.update(current, self._stored.dormant, now)
        self._events.update(filter(self._belongs_in_journal, current.values()), self._is_watched)
        self._stored.store(found, now)
        self._end_acknowledgements(now)
        self._had_any = bool(current or self._stored.dormant)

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
        by_rules = self._evaluator.evaluate(now)
        has_faults = bool(self._node.injections) or self._faults.has_any
        of_entities: list[Incident] = []
        for entity, description in self._devices.items():
            of_entities += by_rules.get(entity, ())
            if description.state is not State.OK:
                of_entities.append(incidents.of_state(description))
            if has_faults and entity.kind == GPU:
                of_entities += self._faults.drills_on(entity, now)
                of_entities += self._faults.incidents_of(entity, now)
        of_entities += self._logged.find(self._devices, now)
        of_entities += self.expectations.find({each.entity for each in of_entities}, now)
        of_entities += [incident for source in self.sources for incident in source(self._recall)]
        # The blind spots are found last, as they include a rule that has just failed.
        return [*incidents.of_problems(self._node), *blind_spots.find(self._node, now), *of_entities]

    def _open_incident(self, entity: Entity, rule: str) -> Incident | None:
        return self._recall(IncidentKey.of(entity, rule))

    def _recall(self, key: IncidentKey) -> Incident | None:
        return self._incidents.get(key) or self._stored.recall(key)

    def _with_start(self, incident: Incident, time: float) -> Incident:
        if incident.since:
            return incident
        old = self._incidents.get(incident.key) or self._stored.recall(incident.key)
        return replace(incident, since=old.since if old else time)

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
        return bool(systems) and counts_under(incident, systems)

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
