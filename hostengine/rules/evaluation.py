"""Runs a rule on an entity: for a watch, a drill, a diagnostic or a selection."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from hostengine.core.entity import Entity
from hostengine.core.fields import Missing, Value
from hostengine.core.node import Node
from hostengine.core.plan import LiveWatch
from hostengine.rules.declaration import Rule, Violation
from hostengine.rules.evidence import Evidence
from hostengine.rules.incident import Extent, Incident


class RuleResult(NamedTuple):
    incident: Incident | None
    has_failed: bool  # The rule raised an exception, so the lack of an incident is no pass.


class Examination(NamedTuple):
    """All that is really wrong with one entity, acknowledged or not."""

    incidents: Sequence[Incident]
    of_node: Sequence[Incident]
    gaps: Mapping[int, Missing]  # What the rules could not read.
    failed_rules: Sequence[str]


class Examiner(NamedTuple):
    """How another module has a GPU judged. It reads `fields` afresh, and passes their values and the time.

    The other entities are judged on the samples of `watch_others`. Those two are given GPUs, and cover the entities
    that these need. Given None, they cover the whole node.
    """

    fields: tuple[int, ...]
    examine: Callable[[Entity, Mapping[int, Value], float], Examination]
    watch_others: Callable[[Sequence[Entity] | None], LiveWatch]
    examine_others: Callable[[Sequence[Entity] | None, float], Mapping[Entity | None, Examination]]


def run_rule(rule: Rule, entity: Entity, evidence: Evidence, node: Node) -> RuleResult:
    incident = None
    if rule.limits:
        evidence.limits = {**rule.limits, **node.thresholds.get(rule.name, {})}
    with node.parts.running(rule.part) as attempt:
        violation = evidence.judge(rule.check)
        if violation:
            incident = _incident(rule, entity, violation, evidence)
    return RuleResult(incident, attempt.has_failed)


def _incident(rule: Rule, entity: Entity, violation: Violation, evidence: Evidence) -> Incident:
    clearing = rule.clearing
    now = evidence.now if clearing.hold_s or clearing.lasts_for_window else 0
    return Incident(
        entity=entity,
        name=rule.name,
        system=rule.system,
        severity=violation.severity,
        remedy=violation.advice.remedy,
        evidence=evidence.relevant,
        extent=Extent(violation.severity, evidence.read if rule.reopens_on_change else {}),
        blocks_work=violation.blocks_work,
        held_until=now + clearing.hold_s,
        rise_ends=now + evidence.history.window_s if clearing.lasts_for_window else 0,
        message=violation.message,
        action=violation.advice.text,
        clears=clearing.text,
    )
