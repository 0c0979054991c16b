"""What one scan of a collector changes in the node's memory."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from hostengine.core.definitions import Definitions
from hostengine.core.entity import Entity, State
from hostengine.core.fields import FIELDS, Value
from hostengine.core.registry import Found
from hostengine.core.remembered import MISSING, Remembered

FIRST_SCAN_S = 10  # For a collector to find its entities after a start.

Values = Mapping[Entity, Mapping[int, Value]]


class Scanned(NamedTuple):
    time: float
    values: Mapping[int, Value]


def news_in(definitions: Definitions, collector: str, found: list[Found], values: Values) -> dict[str, Remembered]:
    """The rows to store, by path."""
    news = {}
    for each in found:
        stored = definitions.remembered.get(each.entity.path)
        if stored and each.model in (stored.model, None):
            row = stored
        elif each.must_stay or each.keeps_best:
            row = Remembered(each.entity, collector, each.model, must_stay=each.must_stay)
        else:
            continue
        best = _raised(row.best, values.get(each.entity, {})) if each.is_steady else row.best
        if best != row.best:
            row = replace(row, best=best)
        if each.must_stay and not (row.must_stay and each.below.issubset(row.below)):
            row = replace(row, must_stay=True, below=tuple(sorted(each.below.union(row.below))))
        if row is not stored:
            news[each.entity.path] = row
    return news


def with_missing(definitions: Definitions, collector: str, found: list[Found]) -> list[Found]:
    """What was found, and then what should have been."""
    paths = {each.entity.path for each in found}
    own = (row for path, row in definitions.remembered.items() if row.collector == collector and path not in paths)
    return [*found, *(Found(row.entity, State.LOST, MISSING, model=row.model) for row in own if row.must_stay)]


def without_forgotten(definitions: Definitions, found: list[Found]) -> list[Found]:
    return [each for each in found if each.reason != MISSING or each.entity.path in definitions.remembered]


def with_new_names(definitions: Definitions, moves: Mapping[str, Entity | None]) -> Definitions:
    """Each move gives a remembered path its new entity, or None to forget it."""
    old = definitions.remembered
    remembered = {path: row for path, row in old.items() if path not in moves}
    for path, entity in moves.items():
        if entity and path in old:
            remembered[entity.path] = replace(old[path], entity=entity)
    for table, rows in definitions.tables.items():
        if not (table.entity_of and table.renamed):
            continue
        moved = []
        for key, row in rows.items():
            entity = table.entity_of(key, row)
            if entity and entity.path in moves:
                if new := moves[entity.path]:
                    moved.append(table.renamed(key, row, new))
            elif not entity or entity not in moves.values():  # Nothing is inherited from a name's last holder.
                moved.append((key, row))
        definitions = definitions.with_rows(table, dict(moved))
    return replace(definitions, remembered=remembered)


def _raised(best: Mapping[int, float], values: Mapping[int, Value]) -> dict[int, float]:
    raised = dict(best)
    for field_id, value in values.items():
        if FIELDS[field_id].keeps_best and not isinstance(value, str):
            raised[field_id] = max(value, best.get(field_id, value))
    return raised
