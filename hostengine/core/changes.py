"""The changes that clients can ask for. Each returns new definitions or raises a Refusal, and alters nothing."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import replace
from typing import TypeVar

from hostengine.core import limits
from hostengine.core.definitions import ALL_GPUS, Definitions, FieldGroup, Group, Watch
from hostengine.core.entities import find_gpus, parse_uuid, require_attached
from hostengine.core.errors import Code, Refusal, quoted
from hostengine.core.fields import field_ids
from hostengine.core.host import parse_bus_id
from hostengine.core.node import Node
from hostengine.core.plan import LiveWatch, history_bytes, plan_histories

Names = Sequence[int | str]
K = TypeVar("K")
V = TypeVar("V")


def create_group(node: Node, name: str, entities: Names) -> Definitions:
    # As in DCGM, group names may repeat: a prolog must not fail on the group that an earlier job left behind.
    old = node.definitions
    _require_name(name)
    _require_room(old.groups, limits.GROUPS, "groups")
    group = _with_members(node, Group(old.last_group + 1, name), entities)
    return replace(old, groups={**old.groups, group.id: group}, last_group=group.id)


def add_members(node: Node, group_id: int, entities: Names) -> Definitions:
    old = node.definitions
    group = _with_members(node, _user_group(old, group_id), entities)
    return _within_budget(node, replace(old, groups={**old.groups, group.id: group}))


def remove_members(node: Node, group_id: int, entities: Names) -> Definitions:
    old = node.definitions
    group = _user_group(old, group_id)
    leaving: set[str | None] = set()
    for name in entities:
        # After a restart, a pending member has a UUID and no id.
        uuid = parse_uuid(name)
        uuids = {uuid} if uuid in group.members else {gpu.uuid for gpu in find_gpus(node.inventory, [name])}
        if not uuids <= set(group.members):
            raise Refusal(Code.NOT_A_MEMBER, f"{quoted(name)} is not in group {group.id}")
        leaving |= uuids
    group = replace(group, members=tuple(uuid for uuid in group.members if uuid not in leaving))
    return replace(old, groups={**old.groups, group.id: group})


def delete_group(node: Node, group_id: int) -> Definitions:
    old = node.definitions
    group = _user_group(old, group_id)
    watches = {watch.id: watch for watch in old.watches.values() if watch.group != group.id}
    return replace(old, groups=_without(old.groups, group.id), watches=watches)


def create_field_group(node: Node, name: str, fields: Names) -> Definitions:
    old = node.definitions
    _require_name(name)
    _require_room(old.field_groups, limits.FIELD_GROUPS, "field groups")
    for other in old.field_groups.values():
        if other.name == name:
            raise Refusal(Code.DUPLICATE, f"field group {other.id} already has the name {quoted(name)}")
    group = FieldGroup(old.last_field_group + 1, name, field_ids(fields))
    return replace(old, field_groups={**old.field_groups, group.id: group}, last_field_group=group.id)


def delete_field_group(node: Node, group_id: int) -> Definitions:
    old = node.definitions
    return replace(old, field_groups=_without(old.field_groups, old.field_group(group_id).id))


def chosen_fields(node: Node, fields: Names | None, field_group: int | None) -> tuple[int, ...]:
    if fields and field_group is None:
        return field_ids(fields)
    if field_group is not None and not fields:
        return node.definitions.field_group(field_group).fields
    raise Refusal(Code.INVALID, "give either fields or field_group")


def create_watch(node: Node, group: int, fields: tuple[int, ...], interval_s: float, max_age_s: float) -> Definitions:
    old = node.definitions
    _require_watchable(node, group)
    _require_room(old.watches, limits.WATCHES, "watches")
    watch = Watch(old.last_watch + 1, group, fields, interval_s, max_age_s)
    return _within_budget(node, replace(old, watches={**old.watches, watch.id: watch}, last_watch=watch.id))


def delete_watch(node: Node, watch_id: int) -> Definitions:
    old = node.definitions
    return replace(old, watches=_without(old.watches, old.watch(watch_id).id))


def live_watch(
    node: Node, fields: tuple[int, ...], interval_s: float, group: int | None, entities: Names | None
) -> LiveWatch:
    if entities and group is not None:
        raise Refusal(Code.INVALID, "give either entities or group")
    gpus = find_gpus(node.inventory, entities or [])
    require_attached(gpus)
    if not entities or "*" in entities:
        _require_watchable(node, group or ALL_GPUS)
        return LiveWatch(fields, interval_s, group or ALL_GPUS)
    return LiveWatch(fields, interval_s, gpus=tuple(gpu.id for gpu in gpus))


def forget_slot(node: Node, name: str) -> Definitions:
    """Acknowledge that a slot is empty on purpose."""
    old, bus_id = node.definitions, parse_bus_id(name)
    if bus_id is None or bus_id not in old.slots:
        empty = ", ".join(sorted(old.slots.keys() - node.host.cards.keys())) or "none"
        raise Refusal(Code.UNKNOWN_SLOT, f"{quoted(name)} is not the bus id of a known slot (empty ones: {empty})")
    if bus_id in node.host.cards:
        raise Refusal(Code.CONFLICT, f"slot {bus_id} holds a GPU: only an empty slot can be forgotten")
    return replace(old, slots=_without(old.slots, bus_id))


def _user_group(definitions: Definitions, group_id: int) -> Group:
    if group_id == ALL_GPUS:
        raise Refusal(Code.BUILT_IN, f"group {ALL_GPUS} always holds all attached GPUs, and cannot be changed")
    return definitions.group(group_id)


def _with_members(node: Node, group: Group, entities: Names) -> Group:
    gpus = find_gpus(node.inventory, entities)
    require_attached(gpus)
    for gpu in gpus:
        if not gpu.uuid:
            raise Refusal(Code.CONFLICT, f"GPU {gpu.id} is {gpu.state}, and cannot join until its UUID can be read")
        if gpu.uuid in group.members:
            raise Refusal(Code.DUPLICATE, f"GPU {gpu.id} is already in group {group.id}")
    return replace(group, members=(*group.members, *(gpu.uuid for gpu in gpus if gpu.uuid)))


def _require_watchable(node: Node, group_id: int) -> None:
    if node.pending(group_id) and not node.members(group_id):
        raise Refusal(Code.DETACHED, f"every GPU of group {group_id} is detached")


def _require_name(name: str) -> None:
    if not name.strip() or not name.isprintable() or len(name) > limits.NAME_LENGTH:
        raise Refusal(Code.INVALID, f"name must be 1 to {limits.NAME_LENGTH} printable characters, not {quoted(name)}")


def _require_room(existing: Sized, limit: int, what: str) -> None:
    if len(existing) >= limit:
        raise Refusal(Code.LIMIT, f"the limit of {limit} {what} is reached: delete one first")


def _within_budget(node: Node, new: Definitions) -> Definitions:
    after = history_bytes(plan_histories(new, node.uuids))
    # What is over the budget already, because GPUs attached, does not bar a change that adds nothing.
    if after > limits.HISTORY_BYTES and after > history_bytes(plan_histories(node.definitions, node.uuids)):
        raise Refusal(
            Code.LIMIT,
            f"history would take {after / 2**20:.0f} MiB, over the budget of {limits.HISTORY_BYTES // 2**20} MiB: "
            "use a longer interval_s, a shorter max_age_s, or fewer fields or GPUs",
        )
    return new


def _without(mapping: Mapping[K, V], key: K) -> dict[K, V]:
    return {other: value for other, value in mapping.items() if other != key}
