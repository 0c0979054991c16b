"""Holds each entity's values against the rules of its kind."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from math import inf

from hostengine.core.entity import GPU, Entity, State
from hostengine.core.fields import FIELDS, Missing, Value
from hostengine.core.node import Node
from hostengine.core.scans import Scanned
from hostengine.modules.health import incidents
from hostengine.modules.health.documents import COUNTERS, CountersAtStop, HealthWatch
from hostengine.modules.health.surroundings import surroundings_of
from hostengine.modules.health.watches import ALWAYS_WATCHED, covered_by, fields_of, required_system, rules_under
from hostengine.rules import FAILURE, RULES, Evidence, Examination, Incident, Rule, RuleHistory, counters_of, run_rule
from hostengine.rules.declaration import HOLD_S

HARMLESS = (Missing.NOT_SUPPORTED, Missing.NO_PERMISSION)  # Reasons that say nothing against the entity.
IDLE_S = 5.5  # Rules run this often without a scan. It is a little more than the time between two scans.
STEADY_S = 30  # Likewise while scans bring the same values, which have passed. A rise is counted from the last run.
STORE_S = 300  # The rises of an entity's counters are stored once in each such span at most.


@dataclass
class EntityResults:
    """Of one round of a watch."""

    incidents: list[Incident] = field(default_factory=list)
    checked: set[str] = field(default_factory=set)  # The systems that have a verdict.
    unchecked: list[tuple[Rule, Missing]] = field(default_factory=list)
    failed_rules: list[Rule] = field(default_factory=list)  # They raised an exception.
    passed_values: Mapping[int, Value] | None = None  # Set if the rules would pass these again at any later time.


@dataclass
class WatchedEntity:
    systems: set[str] = field(default_factory=set)  # As the watches name them.
    rules: list[Rule] = field(default_factory=list)
    fields: tuple[int, ...] = ()
    counters: dict[str, tuple[int, ...]] = field(default_factory=dict)  # By system, as is the next.
    histories: dict[str, RuleHistory] = field(default_factory=dict)
    results: EntityResults | None = None  # The latest.
    judged_from: object = None  # What those were made from, and when.
    judged_scan: Scanned | None = None
    judged_at: float = -inf
    passes_until: float = -inf  # Of a GPU: when the watch's next samples are due.

    @property
    def totals(self) -> dict[int, float]:
        return {counter: total for history in self.histories.values() for counter, total in history.totals.items()}


class Evaluator:
    def __init__(self, node: Node, open_incident: Callable[[Entity, str], Incident | None]) -> None:
        self.watched: dict[Entity, WatchedEntity] = {}
        self._node = node
        self._open_incident = open_incident
        self._counters_at_stop = node.definitions.rows(COUNTERS)
        self._resumed: set[tuple[Entity, str]] = set()
        self._first_round = inf
        self._rise_stored_in: dict[Entity, float] = {}  # The number of the span.

    def set_watches(self, watches: Iterable[tuple[int, HealthWatch]]) -> None:
        by_entity: dict[Entity, list[HealthWatch]] = {}
        for group, watch in watches:
            for entity in covered_by(self._node, group):
                by_entity.setdefault(entity, []).append(watch)
        for entity in self.watched.keys() - by_entity.keys():
            self._drop_totals(entity)
        self.watched = {entity: self._plan(entity, own) for entity, own in by_entity.items()}

    def forget(self, entity: Entity) -> None:
        """It was detached, so its earlier samples say nothing of its next ones."""
        watched = self.watched.get(entity)
        if watched:
            watched.histories = {system: RuleHistory(old.interval_s) for system, old in watched.histories.items()}
            watched.results = None
            self._drop_totals(entity)

    def evaluate(self, entity: Entity, now: float) -> list[Incident]:
        """One round of the watch, on the cached values."""
        self._first_round = min(self._first_round, now)
        watched = self.watched.get(entity)
        if not watched:
            return []
        scan = self._node.scans.get(entity)
        facts = (self._node.describe(entity), self._node.injected(entity, now))
        if watched.results and facts == watched.judged_from and _results_hold(entity, watched, scan, now):
            return watched.results.incidents
        watched.judged_from = facts
        watched.judged_scan = scan
        watched.judged_at = now
        values = {field_id: self._node.latest(entity, field_id, now) for field_id in watched.fields}
        # After a pause of the engine, the last results stand until there are fresh values.
        is_behind = self._node.is_catching_up(now) and Missing.STALE in values.values()
        is_behind |= self._node.is_in_reset and entity.kind == GPU
        if not watched.results or not is_behind:
            self._note_counters(entity, watched, values, now)
            self._store_changed_totals(entity, watched.totals, now)
            if not watched.results or watched.results.passed_values != values or entity in self._node.injections:
                watched.results = self._run_watch(entity, watched, values, now)
        if entity.kind == GPU:
            watched.passes_until = self._next_samples_at(entity, watched, values)
        return watched.results.incidents

    def _next_samples_at(self, gpu: Entity, watched: WatchedEntity, values: Mapping[int, Value]) -> float:
        """A sound GPU is judged once in each interval. One with anything amiss or undecided is judged in each round."""
        histories = watched.histories.values()
        results = watched.results
        if not results or results.incidents or results.failed_rules or any(each.true_since for each in histories):
            return -inf
        interval_s = min((each.interval_s for each in histories), default=inf)
        polled = (
            each for each, value in values.items() if not isinstance(value, Missing) and not FIELDS[each].is_lasting
        )
        oldest = min((self._node.sampled_at(gpu, field_id) for field_id in polled), default=-inf)
        return (oldest // interval_s + 1) * interval_s if oldest > -inf else -inf

    def examine(self, entity: Entity, values: Mapping[int, Value], now: float) -> Examination:
        """A single look at fresh values with every rule, and with what a watch knows of their past."""
        histories = self.watched[entity].histories if entity in self.watched else {}
        surroundings = surroundings_of(self._node, entity, values, now)
        found = []
        gaps: dict[int, Missing] = {}
        failed_rules = []
        for rule in _rules_of(entity):
            history = histories.get(rule.system) or RuleHistory()
            was_raised = self._open_incident(entity, rule.name) is not None
            evidence = Evidence(
                values, history, now, node=self._node, entity=entity, surroundings=surroundings, was_raised=was_raised
            )
            result = run_rule(rule, entity, evidence, self._node)
            gaps |= evidence.gaps
            if result.has_failed:
                failed_rules.append(rule.name)
            elif result.incident:
                found.append(result.incident)
        return Examination(found, incidents.of_problems(self._node), gaps, failed_rules)

    def examine_unwatched(self, entity: Entity, now: float) -> Examination:
        """A single look at the cached values. Of a rule that a watch runs, it has only the gaps."""
        if self._node.describe(entity).state is not State.OK:
            return Examination([], [], {}, [])
        values = {field_id: self._node.latest(entity, field_id, now) for field_id in fields_of(_rules_of(entity))}
        look = self.examine(entity, values, now)
        watched = {rule.name for rule in self.watched.get(entity, WatchedEntity()).rules}
        return look._replace(incidents=[incident for incident in look.incidents if incident.name not in watched])

    def has_judged(self, entity: Entity, rule: str, now: float) -> bool:
        """Whether an incident of this rule would have been raised by now."""
        watched = self.watched.get(entity)
        if not watched or not watched.results:
            return False
        if any(failed.name == rule for failed in watched.results.failed_rules):
            return False
        system = required_system(rule)
        if system and system not in watched.systems:
            return False
        return self._node.describe(entity).state is State.OK and self._node.has_read([entity], watched.fields, now)

    def store_counters(self, now: float) -> None:
        """At a stop."""
        rows = dict(self._node.definitions.rows(COUNTERS))
        for entity, watched in self.watched.items():
            if totals := watched.totals:
                rows[entity.path] = CountersAtStop(self._node.describe(entity).binding_id, totals, now)
        self._node.amend(lambda definitions: definitions.with_rows(COUNTERS, rows))

    def _store_changed_totals(self, entity: Entity, totals: Mapping[int, float], now: float) -> None:
        """For the next engine, if this one is killed. A rise that has had to wait is at worst counted again."""
        if not totals:
            return
        binding_id = self._node.describe(entity).binding_id
        old = self._node.definitions.rows(COUNTERS).get(entity.path)
        if old and old.is_running and old.binding_id == binding_id:
            if totals == old.totals:
                return
            if all(total >= old.totals.get(counter, inf) for counter, total in totals.items()):
                if self._rise_stored_in.get(entity) == now // STORE_S:
                    return
                self._rise_stored_in[entity] = now // STORE_S
        row = CountersAtStop(binding_id, totals, now, is_running=True)
        self._node.amend(lambda definitions: definitions.with_row(COUNTERS, entity.path, row))

    def _drop_totals(self, entity: Entity) -> None:
        if entity.path in self._node.definitions.rows(COUNTERS):
            self._node.amend(lambda definitions: definitions.without_rows(COUNTERS, entity.path))

    def _plan(self, entity: Entity, watches: list[HealthWatch]) -> WatchedEntity:
        before = self.watched.get(entity) or WatchedEntity()
        intervals: dict[str, float] = {}
        for watch in watches:
            for system in (*watch.systems, ALWAYS_WATCHED):
                intervals[system] = min(watch.interval_s, intervals.get(system, inf))
        systems = {system for watch in watches for system in watch.systems}
        rules = [rule for rule in rules_under(systems) if rule.kind == entity.kind]
        watched = WatchedEntity(systems, rules, fields_of(rules), results=before.results)
        if watched.results:  # There may be other rules now.
            watched.results.passed_values = None
        for system in {rule.system for rule in rules}:
            history = before.histories.get(system) or RuleHistory()
            history.interval_s = intervals[system]
            watched.histories[system] = history
            watched.counters[system] = counters_of(system, entity.kind)
        return watched

    def _note_counters(self, entity: Entity, watched: WatchedEntity, values: Mapping[int, Value], now: float) -> None:
        stored = self._counters_at_stop.get(entity.path)
        if stored:
            stopped_at = self._first_round if stored.is_running else stored.time  # The latest that it can have been.
            # Errors during a longer stop may be older than their hold.
            if now - stopped_at >= HOLD_S or stored.binding_id != self._node.describe(entity).binding_id:
                stored = None
        for system, history in watched.histories.items():
            counters = watched.counters[system]
            if stored and (entity, system) not in self._resumed:
                self._resumed.add((entity, system))
                totals = {counter: total for counter, total in stored.totals.items() if counter in counters}
                history.resume(totals, stored.time)
            history.note(values, counters, now)

    def _run_watch(
        self, entity: Entity, watched: WatchedEntity, values: Mapping[int, Value], now: float
    ) -> EntityResults:
        node = self._node
        answers = node.describe(entity).state is State.OK
        injected = node.injected(entity, now)
        surroundings = surroundings_of(node, entity, values, now)
        results = EntityResults()
        gaps: dict[str, dict[int, Missing]] = {}  # By system.
        needs_change = answers
        for rule in watched.rules:
            history = watched.histories[rule.system]
            old = self._open_incident(entity, rule.name)
            evidence = Evidence(
                values,
                history,
                now,
                node=node,
                entity=entity,
                surroundings=surroundings,
                is_watched=True,
                was_raised=bool(old),
                was_failure=old is not None and old.severity is FAILURE,
            )
            result = run_rule(rule, entity, evidence, node)
            incident = old if result.has_failed else _next_incident(old, result.incident, evidence)
            if incident:
                results.incidents.append(incident)
            if result.has_failed or evidence.has_read_node or not rule.needs_change:
                needs_change = False
            if result.has_failed:
                results.failed_rules.append(rule)
                results.unchecked.append((rule, Missing.FAILED))
            elif answers:  # An entity that does not answer has an incident for that, and none for each gap.
                _note_gaps(rule, evidence, results, gaps)

            # A drill is judged beside the real values, so that it cannot hide a real fault.
            if answers and injected.keys() & rule.fields:
                drill = Evidence(
                    values, history, now, node=node, entity=entity, surroundings=surroundings, injected=injected
                )
                drilled = run_rule(rule, entity, drill, node).incident
                if drilled:
                    results.incidents.append(incidents.as_drill(drilled))
        results.incidents += [incidents.of_gaps(entity, system, unread) for system, unread in gaps.items()]
        results.checked -= {rule.system for rule in results.failed_rules}
        if needs_change and not results.incidents:
            results.passed_values = values
        return results


def _rules_of(entity: Entity) -> list[Rule]:
    return [rule for rule in RULES.values() if rule.kind == entity.kind]


def _results_hold(entity: Entity, watched: WatchedEntity, scan: Scanned | None, now: float) -> bool:
    """Whether running the rules now could give nothing new."""
    if entity.kind == GPU:
        return now < watched.passes_until
    has_passed = watched.results is not None and watched.results.passed_values is not None
    if has_passed and scan and watched.judged_scan and scan.values == watched.judged_scan.values:
        is_fresh = now < scan.time + IDLE_S
        return is_fresh and now < watched.judged_at + STEADY_S
    return scan is watched.judged_scan and now < watched.judged_at + IDLE_S


def _next_incident(old: Incident | None, new: Incident | None, evidence: Evidence) -> Incident | None:
    """Missing data clears nothing, and a failure does not fade to a warning while it is held."""
    if not old:
        return new
    is_held = evidence.now < old.held_until
    if not new:
        is_unread = any(reason is not Missing.NOT_SUPPORTED for reason in evidence.gaps.values())
        return old if is_held or is_unread else None
    if is_held and old.severity is FAILURE:
        return replace(new, severity=FAILURE)
    return new


def _note_gaps(rule: Rule, evidence: Evidence, results: EntityResults, gaps: dict[str, dict[int, Missing]]) -> None:
    unread = {field_id: reason for field_id, reason in evidence.gaps.items() if reason not in HARMLESS}
    if unread and not evidence.are_gaps_reported:
        gaps.setdefault(rule.system, {}).update(unread)
    if unread or evidence.is_judged:  # A gap is a warning, so the system has a verdict.
        results.checked.add(rule.system)
    if Missing.NO_PERMISSION in evidence.gaps.values():
        results.unchecked.append((rule, Missing.NO_PERMISSION))
    elif not unread and not evidence.is_judged:
        results.unchecked.append((rule, Missing.NOT_SUPPORTED))
