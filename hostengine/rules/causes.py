"""How entities depend on each other: which incidents explain others, and which count against a GPU."""

from collections.abc import Callable, Collection, Set
from typing import NamedTuple

from hostengine.core.entity import GPU, Entity
from hostengine.core.host import parse_bus_id
from hostengine.core.view import NodeView
from hostengine.rules.incident import Incident

# Whether the second entity depends on the first.
Relation = Callable[[NodeView, Entity, Entity], bool]
# The bus ids of the GPUs that depend on an entity.
Served = Callable[[NodeView, Entity], Collection[str]]


def anywhere(node: NodeView, first: Entity, second: Entity) -> bool:
    return True


def same_entity(node: NodeView, first: Entity, second: Entity) -> bool:
    return first == second


def same_key(node: NodeView, first: Entity, second: Entity) -> bool:
    """As a GPU and the PCI device at its bus id have, though NVML and sysfs spell that differently."""
    return (parse_bus_id(first.key) or first.key) == (parse_bus_id(second.key) or second.key)


def child(node: NodeView, first: Entity, second: Entity) -> bool:
    return second.parent == first


class Cause(NamedTuple):
    effects: Collection[str] | None
    where: Relation


CAUSES: dict[tuple[str, str], list[Cause]] = {}  # By the kind and the name of the incident that explains.
NEEDED_BY_GPUS: dict[str, Served | None] = {}  # By kind.


def declare_cause(kind: str, name: str, effects: Collection[str] | None = None, *, where: Relation = anywhere) -> None:
    """An incident of this name, on an entity of this kind, explains others while both are open.

    name: that of a rule, or another such as "missing". One with a number, such as "sxid_20034", may go without it.
    effects: the names of those that it explains, or None for all.
    where: the entities on which it does.
    """
    CAUSES.setdefault((kind, name), []).append(Cause(effects, where))


def declare_needed_by_gpus(kind: str, served: Served | None = None) -> None:
    """The incidents of such an entity also count in the verdict, diagnosis and selection of the GPUs that need it.

    served: those GPUs, if they are not all.
    """
    NEEDED_BY_GPUS[kind] = served


def relations(cause: Incident, effect: Incident) -> list[Relation]:
    """Those under which the one explains the other. Of the effect, only the name and the rule count."""
    if not cause.entity:
        return []
    declared = (each for name in {cause.name, cause.rule} for each in CAUSES.get((cause.entity.kind, name), ()))
    names = {effect.name, effect.rule}
    return [each.where for each in declared if each.effects is None or not names.isdisjoint(each.effects)]


def explains(node: NodeView, cause: Incident, effect: Incident) -> bool:
    if not cause.entity or not effect.entity:
        return False
    return any(where(node, cause.entity, effect.entity) for where in relations(cause, effect))


def is_needed_by(node: NodeView, entity: Entity, gpu: Entity) -> bool:
    return gpu.kind == GPU and is_needed_by_any(node, entity, {gpu.key})


def is_needed_by_any(node: NodeView, entity: Entity, bus_ids: Set[str]) -> bool:
    if not bus_ids or entity.kind not in NEEDED_BY_GPUS:
        return False
    served = NEEDED_BY_GPUS[entity.kind]
    return served is None or not bus_ids.isdisjoint(served(node, entity))
