"""Holds the node against what the configuration file says that it should have."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from hostengine.core.entity import GPU, Entity, State
from hostengine.core.fields import Missing, Value
from hostengine.core.node import Node
from hostengine.core.plan import LiveWatch
from hostengine.core.problems import counted_cards
from hostengine.core.scans import FIRST_SCAN_S
from hostengine.core.site import Expected, Wanted
from hostengine.modules.health.stored import lacks_first_scan
from hostengine.modules.health.watches import DEFAULT_WATCH
from hostengine.rules import FAILURE, WARNING, Evidence, Extent, Incident, IncidentKey, Remedy, RuleHistory
from hostengine.rules.expectable import EXPECTABLE, ExpectableField

TOO_FEW = "too_few"
ABSENT = "expected_absent"
UNEXPECTED = "unexpected"
UNREAD = "expected_unread"
NAMES = (TOO_FEW, ABSENT, UNEXPECTED, UNREAD)

ACTION = "Bring the node into line. If it is right as it is, change `expect` in the configuration file and reload it"
NAMED_ENTITIES = 4  # In a message.


class Census(NamedTuple):
    """The entities of one kind."""

    counted: list[Entity]
    left_out: list[Entity]
    unknown: dict[Entity, Missing]  # What decides it could not be read.


def census(node: Node, kind: str, now: float) -> Census:
    expectable = EXPECTABLE[kind]
    found = Census([], [], {})
    for entity in (each for each in node.present if each.kind == kind):
        if node.describe(entity).state is not State.OK:
            found.left_out.append(entity)
            continue
        values = {field: node.latest(entity, field, now) for field in expectable.reads}
        evidence = Evidence(values, RuleHistory(), now, node=node, entity=entity)
        counts = evidence.judge(expectable.counts) if expectable.counts else True
        is_unread = any(reason is not Missing.NOT_SUPPORTED for reason in evidence.gaps.values())
        if counts:
            found.counted.append(entity)
        elif counts is None or is_unread:
            found.unknown[entity] = next(iter(evidence.gaps.values()), Missing.NO_SAMPLE)
        else:
            found.left_out.append(entity)
    return found


class Expectations:
    def __init__(self, node: Node, open_incident: Callable[[IncidentKey], Incident | None]) -> None:
        self.postponed: list[tuple[Entity, str]] = []  # With the rule. Such a value falls short, as it may when idle.
        self._node = node
        self._open_incident = open_incident
        self._histories: dict[Entity, RuleHistory] = {}
        self._troubled: Collection[Entity | None] = ()
        self._first_round: float | None = None

    def required_watches(self) -> Iterator[LiveWatch]:
        for kind, expected in self._node.expected.items():
            fields = [*EXPECTABLE[kind].reads]
            for key in {*expected.values, *(key for own in expected.named.values() for key in own)}:
                declared = EXPECTABLE[kind].fields[key]
                fields += [declared.field, *declared.reads]
            yield LiveWatch(tuple(fields), DEFAULT_WATCH.interval_s)

    def find(self, troubled: Collection[Entity | None], now: float) -> list[Incident]:
        """`troubled` are the entities that have an incident of their own."""
        self._troubled = troubled
        if self._first_round is None:
            self._first_round = now
        self.postponed = []
        is_starting = now - self._first_round < FIRST_SCAN_S or lacks_first_scan(self._node)
        found: list[Incident] = []
        for kind, expected in self._node.expected.items():
            if kind == GPU and self._node.definitions.is_driver_detached:  # The others are read without the driver.
                continue
            entities = census(self._node, kind, now)
            if kind == GPU:
                found += self._of_cards(expected, now)
            else:
                found += self._of_census(kind, expected, entities, is_starting, now)
            for entity in (*entities.counted, *entities.unknown):
                wanted = {**expected.values, **expected.named.get(entity.key, {})}
                found += self._of_values(entity, wanted, entities.unknown.get(entity), now)
        return found

    def _of_cards(self, expected: Expected, now: float) -> Iterator[Incident]:
        """GPUs count as they do for --expect-gpus, which wins. One that does not answer has an incident for that."""
        bound = counted_cards(self._node.host, self._node.definitions)
        if len(bound) < expected.at_least and not self._node.expected_gpus:
            yield self._too_few(GPU, len(bound), expected.at_least, [], now)
        for bus_id in sorted(expected.named.keys() - bound):
            yield self._absent(Entity(GPU, bus_id), now)

    def _of_census(
        self, kind: str, expected: Expected, entities: Census, is_starting: bool, now: float
    ) -> Iterator[Incident]:
        awaits_scan = is_starting and not any(entities)
        counted = len(entities.counted)
        if counted < expected.at_least:
            incident = self._too_few(kind, counted, expected.at_least, entities.left_out, now)
            if awaits_scan:
                yield self._undecided(incident, Missing.NO_SAMPLE)
            elif counted + len(entities.unknown) >= expected.at_least:
                yield self._undecided(incident, next(iter(entities.unknown.values())))
            else:
                yield incident
        unknown = {entity.key: reason for entity, reason in entities.unknown.items()}
        for key in sorted(expected.named.keys() - {entity.key for entity in entities.counted}):
            incident = self._absent(Entity(kind, key), now)
            reason = Missing.NO_SAMPLE if awaits_scan else unknown.get(key)
            yield self._undecided(incident, reason) if reason else incident

    def _of_values(
        self, entity: Entity, wanted: Mapping[str, Wanted], doubt: Missing | None, now: float
    ) -> Iterator[Incident]:
        """`doubt` is why it is not known whether the entity counts."""
        for key, want in wanted.items():
            declared = EXPECTABLE[entity.kind].fields[key]
            value = doubt or self._node.latest(entity, declared.field, now)
            if isinstance(value, Missing):
                yield self._undecided(self._unexpected(entity, key, value, want, now), value)
            elif self._is_fault(entity, declared, not _meets(value, want), now):
                yield self._unexpected(entity, key, value, want, now)

    def _is_fault(self, entity: Entity, declared: ExpectableField, falls_short: bool, now: float) -> bool:
        if not declared.when:
            return falls_short
        rule = f"{UNEXPECTED}:{declared.key}"
        was_raised = self._open_incident(IncidentKey.of(entity, rule)) is not None
        history = self._histories.setdefault(entity, RuleHistory(DEFAULT_WATCH.interval_s))
        values = {field: self._node.latest(entity, field, now) for field in declared.reads}
        e = Evidence(values, history, now, node=self._node, entity=entity, is_watched=True, was_raised=was_raised)
        is_fault = e.is_confirmed(rule, falls_short and (was_raised or bool(e.judge(declared.when))))
        if falls_short and not is_fault:
            self.postponed.append((entity, rule))
        return is_fault

    def _undecided(self, incident: Incident, reason: Missing) -> Incident:
        """Missing data clears nothing, and is no pass."""
        return self._open_incident(incident.key) or replace(
            incident,
            name=UNREAD,
            severity=WARNING,
            remedy=Remedy.NONE,  # Nothing is known to be broken.
            evidence={"reason": reason},
            extent=Extent(WARNING, {}),
            is_quiet=reason is Missing.NO_SAMPLE,
            message=f"what is declared of {incident.subject} cannot be checked: {reason}",
            action="`dcgmi_py fields` shows what can be read. If this cannot be, take it out of `expect`",
            clears="when it can be read",
        )

    def _too_few(self, kind: str, found: int, at_least: int, left_out: list[Entity], now: float) -> Incident:
        message = f"the node has {found} of the {at_least} {EXPECTABLE[kind].plural} that are declared"
        if left_out:
            message += f". These do not count: {', '.join(entity.path for entity in left_out[:NAMED_ENTITIES])}"
        if len(left_out) > NAMED_ENTITIES:
            message += f" and {len(left_out) - NAMED_ENTITIES} more"
        evidence = {"found": found, "expected": at_least}
        is_explained = found + sum(entity in self._troubled for entity in left_out) >= at_least
        return _incident(None, TOO_FEW, kind, message, evidence, self._is_booting(now) or is_explained)

    def _absent(self, entity: Entity, now: float) -> Incident:
        message = f"{entity.path} is declared, and is not among the node's {EXPECTABLE[entity.kind].plural}"
        is_explained = any(each and each.path == entity.path for each in self._troubled)
        return _incident(
            None, ABSENT, entity.path, message, {"expected": entity.path}, self._is_booting(now) or is_explained
        )

    def _unexpected(self, entity: Entity, key: str, value: Value, want: Wanted, now: float) -> Incident:
        is_text = isinstance(want, tuple)
        shown = " or ".join(want) if isinstance(want, tuple) else f"at least {want:g}"
        message = f"{key} is {value}, where {shown} is declared"
        evidence: dict[str, Value] = {key: value, "expected": shown}
        return _incident(entity, UNEXPECTED, key, message, evidence, self._is_booting(now) and not is_text)

    def _is_booting(self, now: float) -> bool:
        return self._node.is_booting(now)


def _meets(value: Value, want: Wanted) -> bool:
    if isinstance(want, tuple):
        return str(value).casefold() in map(str.casefold, want)
    return not isinstance(value, str) and value >= want


def _incident(
    entity: Entity | None, name: str, subject: str, message: str, evidence: Mapping[str, Value], is_warning: bool
) -> Incident:
    """It is only a warning in two cases.

    Drivers load and links train for minutes after a boot, and until then the node is neither broken nor ready. And
    where an entity's own incident explains it, that decides: a port that drops for a moment must not fail the node.
    """
    severity = WARNING if is_warning else FAILURE
    return Incident(
        entity=entity,
        name=name,
        subject=subject,
        system="driver",
        severity=severity,
        remedy=Remedy.NONE if is_warning else Remedy.SERVICE,
        evidence=evidence,
        extent=Extent(severity, evidence),
        message=message,
        action=ACTION,
        clears="when the node has what is declared",
    )
