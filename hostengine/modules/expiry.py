"""Removes what users have left behind, since an epilog may never run.

Setting the clock must delete nothing. So a row goes only when its time is over by the monotonic clock too. It gets
that deadline when it is first seen in a boot.
"""

from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from typing import Any

from hostengine.core.definitions import FIELD_GROUPS, GROUPS, WATCHES, Definitions, without
from hostengine.core.documents import AnyTable, Table
from hostengine.core.module import Module
from hostengine.core.node import Node
from hostengine.core.shares import NO_OWNER

SWEEP_S = 60
GRACE_S = 3600  # A node may boot with a wrong clock, and set it soon after.

# A row's kind and key, and when it expires by the wall clock. That time tells it from a newer row with the same key.
Expiring = tuple[str, int | str, float]
DEADLINES = Table[Expiring, float]("deadline", ends_with_boot=True)  # In monotonic seconds.


class Expiry(Module):
    def __init__(self, node: Node) -> None:
        self._node = node
        self._sweep_at = 0.0

    def required_watches(self) -> tuple[()]:
        self._sweep_at = 0  # The definitions may have a new row, which needs its deadline now.
        return ()

    def evaluate(self, now: float) -> None:
        if now < self._sweep_at:
            return
        self._sweep_at = now + SWEEP_S
        node = self._node
        known = node.definitions.rows(DEADLINES)
        deadlines = {}
        expired = set()
        for table, row in _expiring(node.definitions):
            by_wall_clock = row[-1] - node.clock_offset
            deadlines[row] = known.get(row, max(by_wall_clock, now + GRACE_S))
            if now > max(deadlines[row], by_wall_clock) and not _is_needed(node.definitions, table, row[1]):
                expired.add(row)
        if deadlines != known:
            node.amend(lambda old: old.with_rows(DEADLINES, deadlines))
        if expired:
            node.amend(lambda old: _without(old, expired))


def _expiring(definitions: Definitions) -> Iterator[tuple[AnyTable, Expiring]]:
    tables: dict[AnyTable, Mapping[Any, Any]] = {
        GROUPS: definitions.groups,
        FIELD_GROUPS: definitions.field_groups,
        WATCHES: definitions.watches,
        **definitions.tables,
    }
    for table, rows in tables.items():
        if not table.expires:
            continue
        for key, value in rows.items():
            expires = table.expires(value)
            if expires is not None:
                yield table, (table.kind, key, expires)


def _is_needed(definitions: Definitions, table: AnyTable, key: Any) -> bool:
    """`dcgmi group -c` makes a group with no owner even for root, whose policy must not end with it."""
    if table is not GROUPS or definitions.groups[key].owner != NO_OWNER:
        return False
    if any(watch.group == key and watch.owner is None for watch in definitions.watches.values()):
        return True
    return any(
        other.group_of(other_key, row) == key and not (other.expires and other.expires(row))
        for other, rows in definitions.tables.items()
        if other.group_of
        for other_key, row in rows.items()
    )


def _without(old: Definitions, expired: Container[Expiring]) -> Definitions:
    new = old
    for table, row in _expiring(old):
        if row in expired:
            _, key, _ = row
            new = _without_row(new, table, key)
    return new


def _without_row(old: Definitions, table: AnyTable, key: Any) -> Definitions:
    if table is GROUPS:
        return old.without_group(key)
    if table is FIELD_GROUPS:
        return replace(old, field_groups=without(old.field_groups, key))
    if table is WATCHES:
        return replace(old, watches=without(old.watches, key))
    return old.without_rows(table, key)
