"""A monitor watches one condition on one entity.

A new kind of condition is a class here and a line in `create`. Episodes and actions need not know what it reads.
"""

from collections.abc import Mapping
from typing import NamedTuple

from hostengine.core.entity import Entity
from hostengine.core.fields import FIELDS, XID, Missing, Value
from hostengine.core.node import Node
from hostengine.core.notices import Detail
from hostengine.core.xids import Meaning, meaning
from hostengine.modules.policy.conditions import ANY_XID, COUNTERS, Condition
from hostengine.modules.policy.stored import Episode
from hostengine.modules.policy.subjects import describe
from hostengine.rules import Evidence, RuleHistory


class PolicyViolation(NamedTuple):
    value: float | None
    text: str
    xid: int | None = None
    is_drill: bool = False
    fields: Mapping[int, float] = {}  # The parts of a limit's sum, or the counters that rose.
    # These are an incident's, or a repair's.
    rule: str | None = None
    is_failure: bool = False
    details: Mapping[str, Detail] = {}
    advice: str = "See what else is wrong with `dcgmi_py health -c`, and what runs there with `dcgmi_py top`"


class Monitor:
    def __init__(self, node: Node, entity: Entity, condition: Condition) -> None:
        self.entity = entity
        self.condition = condition
        self.binding_id = describe(node, entity).binding_id
        self._node = node

    def violations(self, now: float) -> list[PolicyViolation]:
        """One that is over as soon as it happens is returned again until `mark_reported`, so no exception loses it."""
        raise NotImplementedError

    def mark_reported(self) -> None:
        pass

    def is_unknown(self, episode: Episode) -> bool:
        """Whether, at the latest look, something that could have kept the episode open was not known."""
        return False


class FieldMonitor(Monitor):
    """Runs its check on the same evidence as a health rule."""

    def __init__(self, node: Node, entity: Entity, condition: Condition) -> None:
        super().__init__(node, entity, condition)
        self.has_value = False
        self._has_gaps = False
        self._history = RuleHistory()

    def violations(self, now: float) -> list[PolicyViolation]:
        values = {field: self._node.latest(self.entity, field, now) for field in self.condition.fields}
        self._note(values, now)
        evidence = Evidence(values, self._history, now)
        real = evidence.judge(self._check)
        self.has_value = evidence.is_judged
        self._has_gaps = any(reason is not Missing.NOT_SUPPORTED for reason in evidence.gaps.values())
        found = [real] if real else []

        injected = self._node.injected(self.entity, now)
        if injected.keys() & values.keys():
            drill = Evidence(values, self._history, now, injected=injected).judge(self._check)
            if drill:
                found.append(drill._replace(is_drill=True))
        return found

    def is_unknown(self, episode: Episode) -> bool:
        return self._has_gaps

    def _note(self, values: Mapping[int, Value], now: float) -> None:
        pass

    def _known(self, evidence: Evidence) -> dict[int, float]:
        return {field: value for field in self.condition.fields if (value := evidence.get(field)) is not None}

    def _check(self, evidence: Evidence) -> PolicyViolation | None:
        raise NotImplementedError


class LimitMonitor(FieldMonitor):
    def _check(self, evidence: Evidence) -> PolicyViolation | None:
        condition = self.condition
        total = evidence.total(condition.fields)
        if condition.above is not None and total > condition.above:
            comparison = f"over the limit of {self._with_unit(condition.above)}"
        elif condition.below is not None and total < condition.below:
            comparison = f"under the limit of {self._with_unit(condition.below)}"
        else:
            return None
        text = f"{self._with_unit(total)} is {comparison} on {condition.label}"
        return PolicyViolation(total, text, fields=self._known(evidence))

    def _with_unit(self, value: float) -> str:
        unit = FIELDS[self.condition.fields[0]].unit
        return f"{value:.15g} {unit}".strip()


class CounterMonitor(FieldMonitor):
    def __init__(self, node: Node, entity: Entity, condition: Condition) -> None:
        super().__init__(node, entity, condition)
        self.reported_totals: dict[int, float] = {}  # A rise counts from these.

    def mark_reported(self) -> None:
        self.reported_totals = dict(self._history.totals)

    def _note(self, values: Mapping[int, Value], now: float) -> None:
        self._history.resume(self.reported_totals, now)
        self._history.note(values, self.condition.fields, now)

    def _check(self, evidence: Evidence) -> PolicyViolation | None:
        rise = evidence.latest_rise(self.condition.fields)
        if not rise:
            return None
        total = evidence.total(self.condition.fields)
        risen = {field: value for field, value in self._known(evidence).items() if evidence.latest_rise([field])}
        return PolicyViolation(total, f"{self.condition.label} rose by {rise:.15g}, to {total:.15g}", fields=risen)


class XidMonitor(Monitor):
    def __init__(self, node: Node, entity: Entity, condition: Condition) -> None:
        super().__init__(node, entity, condition)
        self._unreported: list[tuple[int, bool]] = []  # Each code, and whether it is a drill.

    def add(self, code: int, about: Meaning, is_drill: bool) -> None:
        if self.condition.counts_xid(code, about.severity) and (code, is_drill) not in self._unreported:
            self._unreported.append((code, is_drill))

    def violations(self, now: float) -> list[PolicyViolation]:
        injected = self._node.injected(self.entity, now)
        if XID.id in injected:  # A drill's episode lasts as long as its value.
            drilled = int(injected[XID.id])
            self.add(drilled, meaning(drilled), is_drill=True)
        return [
            PolicyViolation(code, f"XID {code}, {meaning(code).name}", code, is_drill, advice=meaning(code).advice)
            for code, is_drill in self._unreported
        ]

    def mark_reported(self) -> None:
        self._unreported.clear()


def create(node: Node, entity: Entity, condition: Condition) -> Monitor:
    if condition.name == ANY_XID:
        return XidMonitor(node, entity, condition)
    if condition.name in COUNTERS:
        return CounterMonitor(node, entity, condition)
    return LimitMonitor(node, entity, condition)
