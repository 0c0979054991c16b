"""What one rule has found on an entity, and what a watch's rules have found together."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from hostengine.core.entity import Entity
from hostengine.core.fields import Missing
from hostengine.modules.health import incidents
from hostengine.rules import Incident, Rule

HARMLESS = (Missing.NOT_SUPPORTED, Missing.NO_PERMISSION)  # Reasons that say nothing against the entity.


class Outcome(NamedTuple):
    """Of a rule's latest run."""

    rule: Rule
    incidents: list[Incident]  # The real one, and a drill's.
    has_failed: bool  # It raised an exception.
    is_judged: bool
    gaps: Mapping[int, Missing]
    are_gaps_reported: bool  # By another rule.


@dataclass
class EntityResults:
    incidents: list[Incident] = field(default_factory=list)
    checked: set[str] = field(default_factory=set)  # The systems that have a verdict.
    unchecked: list[tuple[Rule, Missing]] = field(default_factory=list)
    failed_rules: list[Rule] = field(default_factory=list)


def combine(entity: Entity, outcomes: Iterable[Outcome], answers: bool) -> EntityResults:
    results = EntityResults()
    gaps: dict[str, dict[int, Missing]] = {}  # By system.
    for outcome in outcomes:
        results.incidents += outcome.incidents
        if outcome.has_failed:
            results.failed_rules.append(outcome.rule)
            results.unchecked.append((outcome.rule, Missing.FAILED))
        elif answers:  # An entity that does not answer has an incident for that, and none for each gap.
            _note_gaps(outcome, results, gaps)
    results.incidents += [incidents.of_gaps(entity, system, unread) for system, unread in gaps.items()]
    results.checked -= {rule.system for rule in results.failed_rules}
    return results


def _note_gaps(outcome: Outcome, results: EntityResults, gaps: dict[str, dict[int, Missing]]) -> None:
    rule = outcome.rule
    unread = {field_id: reason for field_id, reason in outcome.gaps.items() if reason not in HARMLESS}
    if unread and not outcome.are_gaps_reported:
        gaps.setdefault(rule.system, {}).update(unread)
    if unread or outcome.is_judged:  # A gap is a warning, so the system has a verdict.
        results.checked.add(rule.system)
    if Missing.NO_PERMISSION in outcome.gaps.values():
        results.unchecked.append((rule, Missing.NO_PERMISSION))
    elif not unread and not outcome.is_judged:
        results.unchecked.append((rule, Missing.NOT_SUPPORTED))
