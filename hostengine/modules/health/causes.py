"""Finds the incident that is at the root of each other one."""

from collections.abc import Iterable
from dataclasses import replace

from hostengine.core import problems
from hostengine.core.entity import GPU, Entity
from hostengine.core.kernel_lines import Trouble
from hostengine.core.node import Node
from hostengine.core.remembered import MISSING
from hostengine.modules.health import expected
from hostengine.rules import FAILURE, WARNING, Incident, IncidentKey
from hostengine.rules.causes import declare_cause, explains, relations, same_key
from hostengine.rules.declaration import HOLD_S

_SHORTFALLS = (expected.TOO_FEW, expected.ABSENT)
# What a GPU that leaves the bus shows, on itself and on its PCIe link. A fault of its memory is still one of its own.
_SILENCE = ("no_answer", "unreadable", "recovery_action", "xid_154", MISSING, "nvlink_down", "nvlink_fabric")
_BAD_LINK = ("pcie_replays", "pcie_narrowed", "pcie_slowed", "no_pcie_data")
_LINK_ERRORS = ("pcie_corrected_errors", "pcie_nonfatal_errors", "pcie_fatal_errors")
for loss in ("xid_79", Trouble.OFF_THE_BUS, "slot_empty"):
    declare_cause(GPU, loss, (*_SILENCE, *_BAD_LINK, *_LINK_ERRORS), where=same_key)


def find_causes(node: Node, incidents: Iterable[Incident], now: float) -> dict[IncidentKey, IncidentKey]:
    """By effect. A cause has no cause itself, so something is always left to page."""
    placed = {each.key: _placed(each) for each in incidents if not each.is_injected}
    oldest_first = sorted(placed, key=lambda key: placed[key].since or 0)
    direct: dict[IncidentKey, IncidentKey] = {}
    candidates: dict[tuple[str, str], list[IncidentKey]] = {}  # For all effects of one name and rule.
    for effect in reversed(oldest_first):  # Of two that explain each other, the older is the cause.
        names = (placed[effect].name, placed[effect].rule)
        if names not in candidates:
            candidates[names] = [key for key in oldest_first if _may_be_cause(placed[key], placed[effect])]
        for cause in candidates[names]:
            if _root(direct, cause) != effect and _is_cause(node, placed[cause], placed[effect], now):
                direct[effect] = cause
                break
    return {effect: _root(direct, effect) for effect in direct}


def _placed(incident: Incident) -> Incident:
    """A slot's problem is the node's, but is related to other entities as the slot's GPU would be."""
    if incident.name in problems.KINDS and incident.subject:
        return replace(incident, entity=Entity(GPU, incident.subject))
    return incident


def _root(direct: dict[IncidentKey, IncidentKey], key: IncidentKey) -> IncidentKey:
    while key in direct:
        key = direct[key]
    return key


def _may_be_cause(cause: Incident, effect: Incident) -> bool:
    """By their names alone, so that many incidents of one kind are not all held against each other."""
    return cause.name == MISSING or effect.name in _SHORTFALLS or bool(relations(cause, effect))


def _is_cause(node: Node, cause: Incident, effect: Incident, now: float) -> bool:
    if cause.is_quiet or (cause.severity is WARNING and effect.severity is FAILURE):  # The failure would not page.
        return False
    # Errors often come shortly before the loss that explains them. Those from long before are a fault of their own.
    if (effect.since or 0) < (cause.since or 0) - HOLD_S:
        return False
    if cause.name == MISSING and effect.entity and cause.entity in (effect.entity, effect.entity.parent):
        return True
    if effect.name in _SHORTFALLS:
        return _explains_shortfall(node, cause, effect, now)
    return explains(node, cause, effect)


def _explains_shortfall(node: Node, cause: Incident, shortfall: Incident, now: float) -> bool:
    """Whether the cause is the failure of an entity that is declared, and no longer counts."""
    entity = cause.entity
    if not entity or cause.severity is not FAILURE or shortfall.subject not in (entity.kind, entity.path):
        return False
    if entity.kind == GPU:
        return cause.name in problems.KINDS
    return entity in expected.census(node, entity.kind, now).left_out
