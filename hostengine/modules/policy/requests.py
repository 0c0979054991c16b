"""A policy, from the form that clients give to the stored one, and back."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

from dcgmi_py import types
from hostengine.core import limits
from hostengine.core.declared import refuse_if_declared
from hostengine.core.definitions import ALL_GPUS, Definitions
from hostengine.core.entity import GPU, Entity
from hostengine.core.errors import Code, Refusal, quoted, require_range
from hostengine.core.fields import XID, Missing, find_field
from hostengine.core.node import Node
from hostengine.modules.policy.conditions import (
    ANY_XID,
    COUNTERS,
    EVENTS,
    HEALTH,
    INCIDENT,
    LIMITS,
    REPAIR,
    THRESHOLD,
    Condition,
)
from hostengine.modules.policy.stored import POLICIES, Action, Policy
from hostengine.rules import all_systems

LONGEST_CLEAR_AFTER_S = 3600
HIGHEST_XID = 999_999


def parse_policy(given: types.Conditions, actions: Sequence[types.Action], clear_after_s: float) -> Policy:
    require_range("clear_after_s", clear_after_s, 0, LONGEST_CLEAR_AFTER_S)
    require_range("the number of thresholds", len(given.get("thresholds", ())), 0, limits.THRESHOLDS)
    require_range("the number of incidents", len(given.get("incidents", ())), 0, limits.THRESHOLDS)
    require_range("the number of actions", len(actions), 0, limits.ACTIONS)
    conditions = tuple(dict.fromkeys(_parse_conditions(given)))
    if not conditions:
        names = ", ".join([HEALTH, "incidents", REPAIR, *LIMITS, *EVENTS, "xid_numbers", "xid_classes"])
        raise Refusal(Code.INVALID, f"a policy needs a condition: {names} or thresholds")
    return Policy(conditions, tuple(dict.fromkeys(map(_parse_action, actions))), clear_after_s)


def set_policy(node: Node, group: int, policy: Policy | None) -> Definitions:
    node.definitions.group(group)  # Refuses one that does not exist.
    refuse_if_declared(node.definitions, "policies", group)
    old = node.definitions.without_unreadable(POLICIES, group)
    if not policy:
        return old.without_rows(POLICIES, group)
    has_had_driver = old.is_driver_detached or any(known.entity.kind == GPU for known in node.known)
    is_being_set_up = group == ALL_GPUS and not has_had_driver
    if not node.devices(group) and not is_being_set_up:
        raise Refusal(Code.DETACHED, f"group {group} has no attached GPU: see `dcgmi_py discovery -l -a`")
    return old.with_row(POLICIES, group, policy)


def view(node: Node, group: int, now: float, with_secrets: bool) -> types.Policy:
    node.definitions.group(group)  # Refuses one that does not exist.
    policy = node.definitions.rows(POLICIES).get(group)
    if not policy:
        return types.Policy(group=group, gpus=[], conditions={}, actions=[], clear_after_s=None, unarmed=[])
    entities = node.devices(group)
    gpu_ids = [node.describe(entity).gpu for entity in entities]
    return types.Policy(
        group=group,
        gpus=[gpu_id for gpu_id in gpu_ids if gpu_id is not None],
        conditions=_view_conditions(policy.conditions),
        actions=[_view_action(action, with_secrets) for action in policy.actions],
        clear_after_s=policy.clear_after_s,
        unarmed=list(_unarmed(node, entities, policy.conditions, now)),
    )


def _parse_conditions(given: types.Conditions) -> Iterator[Condition]:
    by_name = cast(dict[str, Any], given)
    for name, limit in LIMITS.items():
        value = by_name.get(name)
        if value is None:
            continue
        require_range(name, value, limit.lowest, limit.highest)
        if limit.is_count and value != int(value):
            raise Refusal(Code.INVALID, f"{name} must be a whole number from {limit.lowest} to {limit.highest}")
        yield Condition(name, above=value)
    yield from (Condition(name) for name in COUNTERS if by_name.get(name))
    if given.get("xid") or "xid_numbers" in given or "xid_classes" in given:
        yield _parse_xids(given)
    yield from map(_parse_threshold, given.get("thresholds", ()))
    if given.get("health"):
        yield Condition(HEALTH, severity=given["health"])
    yield from map(_parse_incident, given.get("incidents", ()))
    if given.get("repair_needs_person"):
        yield Condition(REPAIR)


def _parse_xids(given: types.Conditions) -> Condition:
    numbers = given.get("xid_numbers", [])
    classes = given.get("xid_classes", [])
    if given.get("xid") is False:
        raise Refusal(Code.INVALID, "xid_numbers and xid_classes do not go with xid: false")
    if not numbers and not classes and ("xid_numbers" in given or "xid_classes" in given):
        raise Refusal(
            Code.INVALID, "xid_numbers and xid_classes name no XID: leave them out, or give xid alone for all"
        )
    require_range("the length of xid_numbers", len(numbers), 0, limits.LIST_LENGTH)
    for number in numbers:
        require_range("an XID's number", number, 1, HIGHEST_XID)
    return Condition(ANY_XID, xid_numbers=tuple(sorted(set(numbers))), xid_classes=tuple(sorted(set(classes))))


def _parse_incident(given: types.IncidentCondition) -> Condition:
    system = given.get("system")
    rule = given.get("rule")
    if (system is None) == (rule is None):
        raise Refusal(Code.INVALID, "each of `incidents` needs either a system or a rule. For all of them, use health")
    if system is not None and system not in all_systems():
        raise Refusal(Code.INVALID, f"{quoted(system)} is not a system: give one of {', '.join(all_systems())}")
    return Condition(INCIDENT, severity=given.get("severity", "warning"), system=system, rule=rule)


def _parse_threshold(given: types.Threshold) -> Condition:
    field = find_field(given["field"])
    if field is XID:
        raise Refusal(Code.INVALID, f"{field.name} is not a quantity: use the condition xid")
    if not field.is_numeric:
        raise Refusal(Code.INVALID, f"{field.name} is not a quantity: a threshold needs a numeric field")
    above = given.get("above")
    below = given.get("below")
    sides = [limit for limit in (above, below) if limit is not None]
    if len(sides) != 1:
        raise Refusal(Code.INVALID, f"the threshold on {field.name} needs either above or below")
    require_range(f"the threshold on {field.name}", sides[0], min(field.low, 0), field.high)
    return Condition(THRESHOLD, above, below, field.id)


def _parse_action(given: types.Action) -> Action:
    if given["type"] == "reset":
        if given.keys() != {"type"}:
            raise Refusal(Code.INVALID, "a reset action takes nothing else")
        return Action("reset", "")
    if "rehearse" in given and given["type"] != "program":
        raise Refusal(Code.INVALID, "only a program takes rehearse: a webhook and a notify action hear of every drill")
    key = "name" if given["type"] == "program" else "url"
    target = given.get(key)
    if not target or given.keys() - {"rehearse"} != {"type", key}:
        raise Refusal(Code.INVALID, f"a {given['type']} action takes a {key} that is not empty, and nothing else")
    return Action(given["type"], str(target), given.get("rehearse", False))


def _view_conditions(conditions: Sequence[Condition]) -> types.Conditions:
    shown: dict[str, Any] = {}
    for condition in conditions:
        if condition.field is not None:
            threshold = types.Threshold(field=condition.field, above=condition.above, below=condition.below)
            shown.setdefault("thresholds", []).append(threshold)
        elif condition.name == HEALTH:
            shown[HEALTH] = condition.severity
        elif condition.name == INCIDENT:
            which = {"system": condition.system} if condition.system else {"rule": condition.rule}
            shown.setdefault("incidents", []).append(which | {"severity": condition.severity})
        elif condition.xid_numbers or condition.xid_classes:
            filters = {"xid_numbers": condition.xid_numbers, "xid_classes": condition.xid_classes}
            shown |= {key: list(values) for key, values in filters.items() if values}
        elif condition.is_event or condition.name == REPAIR:
            shown[condition.name] = True
        else:
            shown[condition.name] = condition.above
    return cast(types.Conditions, shown)


def _view_action(action: Action, with_secrets: bool) -> types.Action:
    if action.only_informs:
        return types.Action(type=action.type, url=action.target if with_secrets else None)
    if action.type == "reset":
        return types.Action(type="reset")
    if action.rehearse:
        return types.Action(type="program", name=action.target, rehearse=True)
    return types.Action(type="program", name=action.target)


def _unarmed(
    node: Node, entities: list[Entity], conditions: Sequence[Condition], now: float
) -> Iterator[types.Unarmed]:
    on_fields = [condition for condition in conditions if condition.fields]
    for entity in entities:
        description = node.describe(entity)
        for condition in on_fields:
            is_for_others = not condition.applies_to(entity) and any(map(condition.applies_to, entities))
            reason = None if is_for_others else _why_unarmed(node, entity, condition, now)
            if not reason:
                continue
            unarmed = types.Unarmed(gpu=description.gpu, condition=condition.label, reason=reason.value)
            if description.gpu is None:
                unarmed["entity"] = description.name
            yield unarmed


def _why_unarmed(node: Node, entity: Entity, condition: Condition, now: float) -> Missing | None:
    values = [node.latest(entity, field, now) for field in condition.fields]
    reasons = [value for value in values if isinstance(value, Missing)]
    if len(reasons) < len(values):
        return None
    if condition.name == ANY_XID and reasons == [Missing.NO_SAMPLE]:  # There has been none yet.
        return None
    return reasons[0]
