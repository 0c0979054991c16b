"""What each GPU must sample: a pure function of the watches and the GPUs present."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from hostengine.core import limits
from hostengine.core.definitions import ALL_GPUS, Definitions
from hostengine.core.fields import FIELDS, Kind
from hostengine.core.host import Binding

EVENT_SAMPLES = 1000  # Kept of a field that has no interval to size its history by.


class Retention(NamedTuple):
    interval_s: float
    max_age_s: float

    def samples(self, field_id: int) -> int:
        """The most that its history can hold."""
        field = FIELDS[field_id]
        if field.type == "str" or field.kind is Kind.STATIC:
            return 0
        return EVENT_SAMPLES if field.kind is Kind.EVENT else int(self.max_age_s / self.interval_s) + 1


class Need(NamedTuple):
    interval_s: float
    retention: Retention | None = None


@dataclass(frozen=True, eq=False)
class LiveWatch:
    """Keeps the newest values fresh for a reader inside the engine. It is not stored, and adds no history."""

    fields: tuple[int, ...]
    interval_s: float
    group: int = ALL_GPUS
    gpus: tuple[int, ...] | None = None  # Ids, in place of the group.


Histories = dict[Binding, dict[int, Retention]]
Plan = dict[Binding, dict[int, Need]]


def plan_histories(definitions: Definitions, uuids: Mapping[Binding, str | None]) -> Histories:
    """Merge the stored watches on each card: the shortest interval and the longest age win."""
    by_group: dict[int, dict[int, Retention]] = defaultdict(dict)
    for watch in definitions.watches.values():
        retention = Retention(watch.interval_s, watch.max_age_s)
        # A later release may have stored a field that this one lacks.
        _merge(by_group[watch.group], ((field, retention) for field in watch.fields if field in FIELDS))
    histories: Histories = {binding: {} for binding in uuids}
    for group, retentions in by_group.items():
        for binding, uuid in uuids.items():
            if group == ALL_GPUS or uuid in definitions.groups[group].members:
                _merge(histories[binding], retentions.items())
    return histories


def history_bytes(histories: Iterable[Mapping[int, Retention]]) -> int:
    return limits.SAMPLE_BYTES * sum(kept.samples(field) for fields in histories for field, kept in fields.items())


def plan(histories: Histories, live: Iterable[tuple[LiveWatch, Collection[Binding]]]) -> Plan:
    # Watches over the budget are refused, but GPUs that attach later add to the cost. Then all ages shrink alike.
    share = min(1, limits.HISTORY_BYTES / (history_bytes(histories.values()) or 1))
    needs: Plan = {
        binding: {field: Need(step, Retention(step, age * share)) for field, (step, age) in fields.items()}
        for binding, fields in histories.items()
    }
    for watch, bindings in live:
        wanted = Need(watch.interval_s)
        for binding in needs.keys() & bindings:
            for field in watch.fields:
                need = needs[binding].get(field, wanted)
                needs[binding][field] = Need(min(need.interval_s, watch.interval_s), need.retention)
    return needs


def _merge(merged: dict[int, Retention], retentions: Iterable[tuple[int, Retention]]) -> None:
    for field, new in retentions:
        old = merged.get(field, new)
        merged[field] = Retention(min(old.interval_s, new.interval_s), max(old.max_age_s, new.max_age_s))
