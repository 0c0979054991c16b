"""Watching field by field, as DCGM's clients do. They name no watch: a second request for a field replaces the first.

The fields that one owner watches in the same place, at the same interval and for the same time, share one watch.
"""

from collections.abc import Callable, Collection
from dataclasses import asdict, replace
from typing import NamedTuple

from hostengine.core import changes
from hostengine.core.definitions import ALL_GPUS, Definitions, Owned, Watch
from hostengine.core.errors import Code, Refusal
from hostengine.core.names import require_attached
from hostengine.core.node import Node


class Place(NamedTuple):
    group: int
    member: str | None = None


def find_place(node: Node, target: int | str) -> Place:
    """From a group's id, or an entity's name."""
    if isinstance(target, int):
        return Place(node.definitions.group(target).id)
    known = node.describe(node.find([target])[0])
    if not known.member:
        raise Refusal(Code.CONFLICT, f"{known.title} is {known.state}, and its UUID cannot be read")
    return Place(ALL_GPUS, known.member)


def watch(
    node: Node,
    target: int | str,
    fields: tuple[int, ...],
    interval_s: float,
    max_age_s: float,
    owned: Owned,
    affordable_age: Callable[[Definitions, Watch], float],
) -> Definitions:
    """A group whose members are detached can be watched, and is sampled once they are back."""
    place = find_place(node, target)
    if isinstance(target, str):
        require_attached(map(node.describe, node.find([target])))
    if not fields:
        return node.definitions
    old = unwatch(node, target, fields, owned)
    new = Watch(old.last_watch + 1, place.group, fields, interval_s, max_age_s, place.member, True, **asdict(owned))
    max_age_s = affordable_age(old, new)
    alike = (each for each in _own(old, place, owned) if (each.interval_s, each.max_age_s) == (interval_s, max_age_s))
    shared = next(alike, None)
    if shared:
        new = replace(shared, fields=shared.fields + fields, expires=owned.expires)
    else:
        changes.require_room_for_watch(old)
        new = replace(new, max_age_s=max_age_s)
    watches = {**old.watches, new.id: new}
    return changes.within_budget(node, replace(old, watches=watches, last_watch=max(old.last_watch, new.id)))


def unwatch(node: Node, target: int | str, fields: Collection[int], owned: Owned) -> Definitions:
    old = node.definitions
    watches = dict(old.watches)
    for each in _own(old, find_place(node, target), owned):
        if left := tuple(field for field in each.fields if field not in fields):
            watches[each.id] = replace(each, fields=left)
        else:
            del watches[each.id]
    return replace(old, watches=watches)


def _own(definitions: Definitions, place: Place, owned: Owned) -> list[Watch]:
    return [
        each
        for each in definitions.watches.values()
        if each.is_by_field
        and (each.group, each.member) == place
        and (each.owner, each.connection) == (owned.owner, owned.connection)
    ]
