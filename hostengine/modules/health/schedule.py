"""Decides when a watched entity is looked at, and which of its rules then run.

A rule runs again only if its result could differ: one of its fields has changed, or it has asked for the time or for
another entity. Any change of the definitions or of an entity's state gives each entity a new schedule.
"""

from collections.abc import Collection, Mapping, Sequence
from math import inf

from hostengine.core.entity import GPU, Entity
from hostengine.core.fields import Missing, Value
from hostengine.core.node import Node
from hostengine.core.scans import Scanned
from hostengine.rules import Rule

IDLE_S = 5.5  # An entity is looked at this often without a scan. It is a little more than the time between two scans.
STEADY_S = 30  # Likewise while scans bring the same values. A rise is counted from the last look.


class Schedule:
    def __init__(self, node: Node, entity: Entity, rules: Sequence[Rule]) -> None:
        self._node = node
        self._entity = entity
        self._rules = rules
        self._unsettled = {rule.name for rule in rules}  # These run at the next look, whatever the values are.
        self._values: Mapping[int, Value] = {}  # What the other rules' results rest on, with the next two.
        self._injected: Mapping[int, Value] = {}
        self._thresholds = node.thresholds
        self._scan: Scanned | None = None
        self._has_passed = False  # At the last look, and for as long as the values stay the same.
        self._looked_at = -inf
        self._due_at = -inf

    def is_due(self, now: float) -> bool:
        node = self._node
        if (node.injections or self._injected) and node.injected(self._entity, now) != self._injected:
            return True
        scan = node.scans.get(self._entity)
        if scan is not self._scan:
            if not (self._has_passed and scan and self._scan and scan.values == self._scan.values):
                return True
            self._scan = scan
            self._due_at = min(scan.time + IDLE_S, self._looked_at + STEADY_S)
        return now >= self._due_at

    def due_rules(self, values: Mapping[int, Value], now: float) -> Sequence[Rule]:
        """The caller runs them on these values, and tells `note` of each."""
        node = self._node
        before = self._values
        was_drilled = bool(self._injected)
        had_other_thresholds = self._thresholds is not node.thresholds
        self._values = values
        self._injected = node.injected(self._entity, now)
        self._thresholds = node.thresholds
        # A rule that has failed, here or elsewhere, recovers only by running.
        if self._injected or was_drilled or had_other_thresholds or node.parts.failures:
            return self._rules
        if values == before and not self._unsettled:
            return ()
        changed = {field for field, value in values.items() if value != before.get(field)}
        return [rule for rule in self._rules if rule.name in self._unsettled or not changed.isdisjoint(rule.fields)]

    def note(self, rule: Rule, is_settled: bool) -> None:
        if is_settled:
            self._unsettled.discard(rule.name)
        else:
            self._unsettled.add(rule.name)

    def plan_next_look(self, fields: Collection[int], interval_s: float, is_sound: bool, now: float) -> None:
        """A sound GPU waits for the watch's next samples. One with anything amiss or undecided waits for one round."""
        self._looked_at = now
        self._scan = self._node.scans.get(self._entity)
        if self._entity.kind != GPU:
            self._has_passed = is_sound and not self._unsettled and Missing.STALE not in self._values.values()
            self._due_at = now + IDLE_S
            return
        oldest = self._node.cache.oldest_sample(self._entity, fields) if is_sound else None
        self._due_at = -inf if oldest is None else (oldest // interval_s + 1) * interval_s
