"""Holds each entity's values against the rules of its kind."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from math import inf

from hostengine.core.entity import GPU, Entity, State
from hostengine.core.fields import Missing, Value
from hostengine.core.node import Node
from hostengine.modules.health import incidents
from hostengine.modules.health.documents import COUNTERS, CountersAtStop, HealthWatch
from hostengine.modules.health.results import EntityResults, Outcome, combine
from hostengine.modules.health.schedule import Schedule
from hostengine.modules.health.surroundings import surroundings_of
from hostengine.modules.health.watches import ALWAYS_WATCHED, covered_by, fields_of, required_system, rules_under
from hostengine.rules import FAILURE, RULES, Evidence, Examination, Incident, Rule, RuleHistory, counters_of, run_rule
from hostengine.rules.declaration import HOLD_S
from hostengine.rules.surroundings import Surroundings

STORE_S = 300  # The rises of an entity's counters are stored once in each such span at most.


@dataclass
class WatchedEntity:
    systems: set[str]  # As the watches name them.
    rules: list[Rule]
    fields: tuple[int, ...]
    interval_s: float  # The shortest of any system.
    schedule: Schedule
    results: EntityResults | None  # The latest.
    counters: dict[str, tuple[int, ...]] = field(default_factory=dict)  # By system, as is the next.
    histories: dict[str, RuleHistory] = field(default_factory=dict)
    outcomes: dict[str, Outcome] = field(default_factory=dict)  # By rule.

    @property
    def is_sound(self) -> bool:
        """Nothing is amiss or undecided."""
        if not self.results or self.results.incidents or self.results.failed_rules:
            return False
        return not any(history.true_since for history in self.histories.values())

    @property
    def totals(self) -> dict[int, float]:
        totals: dict[int, float] = {}
        for system in self.counters:
            totals |= self.histories[system].totals
        return totals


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
            watched.schedule = Schedule(self._node, entity, watched.rules)
            self._drop_totals(entity)

    def evaluate(self, now: float) -> dict[Entity, list[Incident]]:
        """One round of the watches, on the cached values. Returns the entities that have incidents."""
        self._first_round = min(self._first_round, now)
        found = {}
        for entity, watched in self.watched.items():
            if watched.schedule.is_due(now):
                self._look_at(entity, watched, now)
            if watched.results and watched.results.incidents:
                found[entity] = watched.results.incidents
        return found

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
        values = self._node.latest_of(entity, fields_of(_rules_of(entity)), now)
        look = self.examine(entity, values, now)
        watched = {rule.name for rule in self.watched[entity].rules} if entity in self.watched else set()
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
        before = self.watched.get(entity)
        intervals: dict[str, float] = {}
        for watch in watches:
            for system in (*watch.systems, ALWAYS_WATCHED):
                intervals[system] = min(watch.interval_s, intervals.get(system, inf))
        systems = {system for watch in watches for system in watch.systems}
        rules = [rule for rule in rules_under(systems) if rule.kind == entity.kind]
        shortest_s = min((intervals[rule.system] for rule in rules), default=inf)
        schedule = Schedule(self._node, entity, rules)
        results = before.results if before else None
        watched = WatchedEntity(systems, rules, fields_of(rules), shortest_s, schedule, results)
        histories = before.histories if before else {}
        for system in {rule.system for rule in rules}:
            history = histories.get(system) or RuleHistory()
            history.interval_s = intervals[system]
            watched.histories[system] = history
            if counters := counters_of(system, entity.kind):
                watched.counters[system] = counters
        return watched

    def _look_at(self, entity: Entity, watched: WatchedEntity, now: float) -> None:
        node = self._node
        values = node.latest_of(entity, watched.fields, now)
        # After a pause of the engine, the last results stand until there are fresh values.
        is_behind = node.is_catching_up(now) and Missing.STALE in values.values()
        is_behind |= node.is_in_reset and entity.kind == GPU
        if watched.results and is_behind:
            return
        self._note_counters(entity, watched, values, now)
        self._store_changed_totals(entity, watched.totals, now)
        self._run_rules(entity, watched, values, now)
        watched.schedule.plan_next_look(watched.fields, watched.interval_s, watched.is_sound, now)

    def _note_counters(self, entity: Entity, watched: WatchedEntity, values: Mapping[int, Value], now: float) -> None:
        stored = self._counters_at_stop.get(entity.path)
        if stored:
            stopped_at = self._first_round if stored.is_running else stored.time  # The latest that it can have been.
            # Errors during a longer stop may be older than their hold.
            if now - stopped_at >= HOLD_S or stored.binding_id != self._node.describe(entity).binding_id:
                stored = None
        for system, counters in watched.counters.items():
            history = watched.histories[system]
            if stored and (entity, system) not in self._resumed:
                self._resumed.add((entity, system))
                totals = {counter: total for counter, total in stored.totals.items() if counter in counters}
                history.resume(totals, stored.time)
            history.note(values, counters, now)

    def _run_rules(self, entity: Entity, watched: WatchedEntity, values: Mapping[int, Value], now: float) -> None:
        rules = watched.schedule.due_rules(values, now)
        surroundings = surroundings_of(self._node, entity, values, now) if rules else None
        before = watched.outcomes
        watched.outcomes = before | {
            rule.name: self._run_rule(rule, entity, values, surroundings, now) for rule in rules
        }
        if not watched.results or not before or watched.outcomes != before:
            answers = self._node.describe(entity).state is State.OK
            watched.results = combine(entity, watched.outcomes.values(), answers)

    def _run_rule(
        self, rule: Rule, entity: Entity, values: Mapping[int, Value], surroundings: Surroundings | None, now: float
    ) -> Outcome:
        node = self._node
        watched = self.watched[entity]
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
        incident = old if result.has_failed else _next_incident(old, result.incident, evidence.gaps, now)
        watched.schedule.note(rule, not result.has_failed and evidence.is_timeless and _is_settled(old, incident, now))
        found = [incident] if incident else []

        # A drill is judged beside the real values, so that it cannot hide a real fault.
        injected = node.injected(entity, now)
        if injected and injected.keys() & rule.fields and node.describe(entity).state is State.OK:
            drill = Evidence(
                values, history, now, node=node, entity=entity, surroundings=surroundings, injected=injected
            )
            drilled = run_rule(rule, entity, drill, node).incident
            if drilled:
                found.append(incidents.as_drill(drilled))
        return Outcome(rule, found, result.has_failed, evidence.is_judged, evidence.gaps, evidence.are_gaps_reported)


def _rules_of(entity: Entity) -> list[Rule]:
    return [rule for rule in RULES.values() if rule.kind == entity.kind]


def _is_settled(old: Incident | None, new: Incident | None, now: float) -> bool:
    """The next run would start from what this one did, and no hold is running."""
    if not old or not new:
        return old is new
    return old.severity is new.severity and max(old.held_until, new.held_until, new.rise_ends) <= now


def _next_incident(
    old: Incident | None, new: Incident | None, gaps: Mapping[int, Missing], now: float
) -> Incident | None:
    """Missing data clears nothing, and a failure does not fade to a warning while it is held."""
    if not old:
        return new
    is_held = now < old.held_until
    if not new:
        is_unread = any(reason is not Missing.NOT_SUPPORTED for reason in gaps.values())
        return old if is_held or is_unread else None
    if is_held and old.severity is FAILURE:
        return replace(new, severity=FAILURE)
    return new
