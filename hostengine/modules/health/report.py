"""Health as clients see it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, cast

from dcgmi_py import types
from hostengine.core.definitions import ALL_GPUS
from hostengine.core.description import Description
from hostengine.core.entity import GPU, Entity
from hostengine.core.fields import Missing
from hostengine.core.node import Node
from hostengine.core.sessions import OUT_OF_REACH
from hostengine.engine.journal import tenant_view
from hostengine.modules.health.checks import Health
from hostengine.modules.health.watches import covered_by, required_system
from hostengine.rules import FAILURE, RULES, Incident, all_systems

NOT_WATCHED = "not_watched"


def report(node: Node, health: Health, group: int) -> types.Health:
    """The verdict on a group's entities and on the node, in the systems of the group's watch."""
    return _report(node, health, group, health.required(group).systems)


def node_report(node: Node, health: Health) -> types.Health:
    """The verdict on every entity and on the node, in all systems. A GPU that nothing watches makes it a warning."""
    found = _report(node, health, ALL_GPUS, all_systems())
    for entity in covered_by(node, ALL_GPUS):
        watched = health.watched_systems(entity)
        for system in _unwatched_systems(entity, watched):
            found["unchecked"].append(_unchecked(node.describe(entity), system, None, NOT_WATCHED))
        if entity.kind == GPU and not watched and found["overall"] == "healthy":
            found["overall"] = "warning"
    return found


def view(health: Health, incident: Incident) -> types.Incident:
    given = health.acknowledgement(incident)
    description = health.describe(incident)
    cause = health.cause_of(incident)
    return types.Incident(
        id=health.id_of(incident),
        entity=description.name if description else None,
        gpu=description.gpu if description else None,
        uuid=description.uuid if description else None,
        system=incident.system,
        rule=incident.rule,
        severity=cast(Any, incident.severity.value),
        remedy=cast(Any, incident.remedy.value),
        message=incident.message,
        action=incident.action,
        clears=incident.clears,
        evidence=dict(incident.evidence),
        since=incident.since or 0,
        injected=incident.is_injected,
        acknowledged=types.Acknowledgement(time=given.time, note=given.note) if given else None,
        cause=health.id_of(cause) if cause else None,
        tenants=[tenant_view(tenant) for tenant in health.affected.of(incident)],
        hidden_tenants=0,
    )


def _report(node: Node, health: Health, group: int, systems: Sequence[str]) -> types.Health:
    devices = covered_by(node, group)
    members = node.definitions.group(group).members
    awaited = [entity for entity in health.awaited if group == ALL_GPUS or node.describe(entity).member in members]
    found = health.of([None, *devices, *awaited], systems)
    found += [incident for incident in health.incidents.values() if incident.group == group]
    standing = [incident for incident in found if not health.acknowledgement(incident)]
    acknowledged = [incident for incident in found if health.acknowledgement(incident)]

    ids = (node.describe(entity).gpu for entity in devices)
    gpus = [gpu for gpu in ids if gpu is not None]
    holds_only_other_kinds = group != ALL_GPUS and bool(devices) and not node.pending(group)
    lacks_gpus = not gpus and not holds_only_other_kinds
    unchecked = [_unchecked(None, system, None, "no_attached_gpu") for system in systems] if lacks_gpus else []
    unchecked += _unchecked_rules(node, health, devices, systems)
    if node.is_in_reset:  # Their last results stand.
        held = [node.describe(entity) for entity in devices if entity.kind == GPU]
        unchecked += [_unchecked(gpu, system, None, "in_reset") for gpu in held for system in systems]
    if group == ALL_GPUS:
        unchecked += _out_of_reach(node, systems)
    if node.xids.log_access.needs_root:
        unchecked.append(_unchecked(None, "driver", "kernel_log", Missing.NO_PERMISSION))
    unchecked += [_unchecked(node.describe(entity), "driver", None, Missing.NO_SAMPLE) for entity in awaited]
    postponed = (each for each in health.expectations.postponed if each[0] in devices)
    unchecked += [_unchecked(node.describe(entity), "driver", rule, "not_under_load") for entity, rule in postponed]
    ignored = [incident for incident in health.ignored.values() if incident.entity in (None, *devices)]

    verdict = types.Health(
        overall=_overall(standing, is_incomplete=lacks_gpus or bool(awaited)),
        incidents=[view(health, incident) for incident in standing],
        acknowledged=[view(health, incident) for incident in acknowledged],
        unchecked=unchecked,
        gpus=gpus,
        systems=list(systems),
    )
    if ignored:
        verdict["ignored"] = [view(health, incident) for incident in ignored]
    return verdict


def _overall(standing: Iterable[Incident], is_incomplete: bool) -> Literal["healthy", "warning", "failure"]:
    severities = {incident.severity for incident in standing if not incident.is_injected}  # A drill drains no node.
    if FAILURE in severities:
        return "failure"
    if severities or is_incomplete:
        return "warning"
    return "healthy"


def _unwatched_systems(entity: Entity, watched: set[str]) -> list[str]:
    rules = [rule for rule in RULES.values() if rule.kind == entity.kind]
    if watched:
        rules = [rule for rule in rules if required_system(rule.name) and rule.system not in watched]
    return list(dict.fromkeys(rule.system for rule in rules))


def _unchecked_rules(
    node: Node, health: Health, devices: Iterable[Entity], systems: Sequence[str]
) -> Iterator[types.Unchecked]:
    for entity in devices:
        for rule, reason in health.results(entity).unchecked:
            if rule.system in systems:
                yield _unchecked(node.describe(entity), rule.system, rule.name, reason)


def _out_of_reach(node: Node, systems: Sequence[str]) -> Iterator[types.Unchecked]:
    for known in node.known:
        if known.entity.kind == GPU and known.reason == OUT_OF_REACH:
            yield from (_unchecked(known, system, None, OUT_OF_REACH) for system in systems)


def _unchecked(description: Description | None, system: str, rule: str | None, reason: str) -> types.Unchecked:
    found = types.Unchecked(gpu=description.gpu if description else None, system=system, rule=rule, reason=reason)
    if description and description.gpu is None:
        found["entity"] = description.name
    return found
