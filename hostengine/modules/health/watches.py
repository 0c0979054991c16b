"""Which entities a health watch covers, and with which rules."""

from collections.abc import Collection, Iterable, Sequence

from hostengine.core.definitions import ALL_GPUS, Definitions
from hostengine.core.entity import GPU, NVML_KINDS, Entity
from hostengine.core.errors import Code, Refusal, quoted, require_range
from hostengine.core.node import Node
from hostengine.core.plan import LiveWatch
from hostengine.modules.health.documents import MAX_INTERVAL_S, MIN_INTERVAL_S, WATCHES, HealthWatch
from hostengine.rules import RULES, Rule, all_systems
from hostengine.rules.causes import is_needed_by_any

ALWAYS_WATCHED = "driver"  # This system's rules run under any watch.
DEFAULT_WATCH = HealthWatch(None, interval_s=5)


def set_watch(
    node: Node, group: int, systems: Sequence[str], interval_s: float, expires: float | None = None
) -> Definitions:
    """With no systems, the watch ends."""
    node.definitions.group(group)  # Refuses an unknown one.
    require_range("interval_s", interval_s, MIN_INTERVAL_S, MAX_INTERVAL_S)
    known = all_systems()
    for system in systems:
        if system != "all" and system not in known:
            raise Refusal(Code.INVALID, f"{quoted(system)} is not a system: give all, or some of {', '.join(known)}")
    definitions = node.definitions.without_unreadable(WATCHES, group)
    if not systems:
        return definitions.without_rows(WATCHES, group)
    named = None if "all" in systems else tuple(system for system in known if system in systems)
    return definitions.with_row(WATCHES, group, HealthWatch(named, interval_s, expires))


def rules_under(systems: Collection[str]) -> list[Rule]:
    return [rule for rule in RULES.values() if rule.system in systems or rule.system == ALWAYS_WATCHED]


def fields_of(rules: Iterable[Rule]) -> tuple[int, ...]:
    return tuple({field for rule in rules for field in rule.fields})


def required_system(name: str) -> str | None:
    """The system that must be watched for an incident of this name to be raised. None if any watch will do."""
    rule = RULES.get(name)
    return rule.system if rule and rule.system != ALWAYS_WATCHED else None


def others(node: Node, gpus: Collection[Entity] | None) -> list[Entity]:
    """The entities of other kinds that these GPUs need, or all of them for None."""
    found = [entity for entity in node.present if entity.kind not in NVML_KINDS]
    if gpus is None:
        return found
    bus_ids = {gpu.key for gpu in gpus if gpu.kind == GPU}
    return [entity for entity in found if is_needed_by_any(node, entity, bus_ids)]


def covered_by(node: Node, group: int) -> list[Entity]:
    """A group's devices, and what its GPUs need. For health, group 0 stands for the whole node."""
    if group == ALL_GPUS:
        return [entity for entity in node.present if entity == entity.device]
    devices = node.devices(group) if node.definitions.has_group(group) else []
    return list(dict.fromkeys([*devices, *others(node, devices)]))


def live_watch(node: Node, group: int, watch: HealthWatch) -> LiveWatch:
    fields = fields_of(rules_under(watch.systems))
    entities = None if group == ALL_GPUS else tuple(covered_by(node, group))
    return LiveWatch(fields, watch.interval_s, group, entities=entities)
