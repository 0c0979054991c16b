"""What each GPU must sample: a pure function of the watches and the GPUs present."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from hostengine.core import limits
from hostengine.core.definitions import ALL_GPUS, Definitions
from hostengine.core.fields import FIELDS, Kind
from hostengine.core.host import Binding

EVENT_SAMPLES = 1000  # Kept of a field that has no interval to size its history by.
UPKEEP_BYTES = 512  # Of one history, however short.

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
    group: int = ALL_GPUS
    gpus: tuple[int, ...] | None = None  # Ids, in place of the group.


Histories = dict[Binding, dict[int, dict[float, float]]]
Plan = dict[Binding, dict[int, Need]]


def has_history(field_id: int) -> bool:
    return FIELDS[field_id].is_numeric and FIELDS[field_id].kind is not Kind.STATIC


def source_of(binding: Binding, field_id: int) -> Binding:
    """Where a field is cached. A MIG instance shares most fields with its GPU."""
    return binding._replace(instance="") if binding.instance and not FIELDS[field_id].is_per_instance else binding


def plan_histories(definitions: Definitions, entities: Collection[tuple[Binding, str | None]]) -> Histories:
    """What the stored watches keep on each card and instance. Those with the same interval share one history."""
    histories: Histories = {binding: {} for binding, _ in entities}
    for watch in definitions.watches.values():
        fields = FIELDS.keys() & watch.fields  # A later release may have stored a field that this one lacks.
        members = definitions.group(watch.group).members
        for binding, member in entities:
            if member in members or (watch.group == ALL_GPUS and not binding.instance):
                for field in fields:
                    ages = histories[source_of(binding, field)].setdefault(field, {})
                    ages[watch.interval_s] = max(watch.max_age_s, ages.get(watch.interval_s, 0))
    return histories


def history_bytes(histories: Histories) -> float:
    """What they take once they are full."""
    return sum(
        UPKEEP_BYTES + limits.SAMPLE_BYTES * (EVENT_SAMPLES if FIELDS[field].kind is Kind.EVENT else age / interval)
        for fields in histories.values()
        for field in filter(has_history, fields)
        for interval, age in fields[field].items()
    )


def plan(histories: Histories, live: Iterable[tuple[LiveWatch, Collection[Binding]]]) -> Plan:
    """Each field is read once, at the shortest interval that anything asks for."""
    # Watches over the budget are refused, but GPUs that attach later add to the cost. Then all ages shrink alike.
    share = min(1, limits.HISTORY_BYTES / (history_bytes(histories) or 1))
    needs: Plan = {
        binding: {field: Need(min(ages), {i: age * share for i, age in ages.items()}) for field, ages in fields.items()}
        for binding, fields in histories.items()
    }
    for watch, bindings in live:
        for binding in needs.keys() & bindings:
            for field in watch.fields:
                _ask(needs[binding], field, watch.interval_s)

    # The driver process reads a field on a GPU and on all of its instances together.
    instances = [(needs[binding], needs[binding._replace(instance="")]) for binding in needs if binding.instance]
    for own, whole in instances:
        for field, need in own.items():
            _ask(whole, field, need.interval_s)
    for own, whole in instances:
        for field, need in whole.items():
            if FIELDS[field].is_per_instance:
                _ask(own, field, need.interval_s)
    return needs


def _ask(needs: dict[int, Need], field: int, interval_s: float) -> None:
    need = needs.get(field)
    if not need or interval_s < need.interval_s:
        needs[field] = Need(interval_s, need.ages if need else {})
