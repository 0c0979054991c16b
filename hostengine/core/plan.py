"""What each entity must sample: a pure function of the watches and the entities present."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from hostengine.core import limits
from hostengine.core.definitions import ALL_GPUS, ALL_SWITCHES, Definitions
from hostengine.core.entity import GPU_INSTANCE, NVSWITCH, Entity
from hostengine.core.fields import FIELDS, Kind

EVENT_SAMPLES = 1000  # Kept of a field that has no interval to size its history by.
OVERHEAD_BYTES = 512  # Of one history, however short.

Ages = Mapping[float, float]
"""For each interval that a field is watched at, how long those samples are kept."""


class Need(NamedTuple):
    interval_s: float
    ages: Ages


@dataclass(frozen=True, eq=False)
class LiveWatch:
    """Keeps the newest values fresh for a reader inside the engine. It is not stored, and adds no history."""

    fields: tuple[int, ...]
    interval_s: float
    group: int = ALL_GPUS  # Group 0 reaches every device that has the field, whatever its kind.
    entities: tuple[Entity, ...] | None = None  # In place of the group.


Histories = dict[Entity, dict[int, dict[float, float]]]
Plan = dict[Entity, dict[int, Need]]


def has_history(field_id: int) -> bool:
    return FIELDS[field_id].is_numeric and FIELDS[field_id].kind is not Kind.STATIC


def source_of(entity: Entity, field_id: int) -> Entity | None:
    """Whose value counts: its own, or that of the nearest parent whose kind has the field."""
    if entity.kind in FIELDS[field_id].kinds:
        return entity
    return source_of(entity.parent, field_id) if entity.parent else None


def plan_histories(definitions: Definitions, members: Mapping[Entity, str | None]) -> Histories:
    """What the stored watches keep on each entity. Those with the same interval share one history."""
    histories: Histories = {entity: {} for entity in members}
    for watch in definitions.watches.values():
        fields = FIELDS.keys() & watch.fields  # A later release may have stored a field that this one lacks.
        if watch.member:
            watched = [entity for entity, member in members.items() if member == watch.member]
        elif watch.group == ALL_GPUS:
            watched = [entity for entity in members if entity == entity.device]
        elif watch.group == ALL_SWITCHES:
            watched = [entity for entity in members if entity.kind == NVSWITCH]
        else:
            in_group = definitions.group(watch.group).members
            watched = [entity for entity, member in members.items() if member in in_group]
        for source, field in _sources(watched, fields, histories):
            ages = histories[source].setdefault(field, {})
            ages[watch.interval_s] = max(watch.max_age_s, ages.get(watch.interval_s, 0))
    return histories


def history_bytes(histories: Histories) -> float:
    """What they take once they are full."""
    total = 0.0
    for fields in histories.values():
        for field, ages in fields.items():
            total += sum(series_bytes(field, interval_s, age_s) for interval_s, age_s in ages.items())
    return total


def series_bytes(field: int, interval_s: float, age_s: float) -> float:
    if not has_history(field):
        return 0
    samples = EVENT_SAMPLES if FIELDS[field].kind is Kind.EVENT else age_s / interval_s
    return OVERHEAD_BYTES + limits.SAMPLE_BYTES * samples


def plan(histories: Histories, live: Iterable[tuple[LiveWatch, Collection[Entity]]]) -> Plan:
    """Each field is read once, at the shortest interval that anything asks for."""
    # Watches over the budget are refused, but GPUs that attach later add to the cost. Then all ages shrink alike.
    share = min(1, limits.HISTORY_BYTES / (history_bytes(histories) or 1))
    needs: Plan = {entity: {} for entity in histories}
    for entity, fields in histories.items():
        for field, ages in fields.items():
            needs[entity][field] = Need(min(ages), {interval_s: age_s * share for interval_s, age_s in ages.items()})
    for watch, entities in live:
        for source, field in _sources(entities, watch.fields, needs):
            _ask(needs[source], field, watch.interval_s)
    _align_instances(needs)
    return needs


def _sources(
    entities: Iterable[Entity], fields: Collection[int], known: Collection[Entity]
) -> list[tuple[Entity, int]]:
    pairs = ((source_of(entity, field), field) for entity in entities for field in fields)
    return [(source, field) for source, field in pairs if source and source in known]


def _align_instances(needs: Plan) -> None:
    """The driver process reads a field on a GPU and on all of its instances together."""
    instances = [entity for entity in needs if entity.kind == GPU_INSTANCE]
    for instance in instances:
        for field, need in needs[instance].items():
            _ask(needs[instance.root], field, need.interval_s)
    for instance in instances:
        for field, need in needs[instance.root].items():
            if FIELDS[field].is_per_instance:
                _ask(needs[instance], field, need.interval_s)


def _ask(needs: dict[int, Need], field: int, interval_s: float) -> None:
    need = needs.get(field)
    if not need or interval_s < need.interval_s:
        needs[field] = Need(interval_s, need.ages if need else {})
