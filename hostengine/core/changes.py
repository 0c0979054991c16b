"""The changes that clients can ask for. Each returns new definitions or raises a Refusal, and alters nothing."""

from collections.abc import Callable, Sequence, Sized
from dataclasses import asdict, replace

from hostengine.core import limits
from hostengine.core.declared import refuse_if_declared
from hostengine.core.definitions import ALL_GPUS, ALL_SWITCHES, Definitions, FieldGroup, Group, Owned, Watch, without
from hostengine.core.entity import COMPUTE_INSTANCE, GPU, GPU_INSTANCE, NVML_KINDS, Entity
from hostengine.core.errors import Code, Refusal, quoted
from hostengine.core.fields import field_ids
from hostengine.core.host import parse_bus_id
from hostengine.core.inventory import Gpu
from hostengine.core.names import parse_uuid, require_attached
from hostengine.core.node import Node
from hostengine.core.plan import LiveWatch, history_bytes, plan_histories

Names = Sequence[int | str]

BY_ADMIN = Owned()

_WILDCARDS = {"*": GPU, "*/*": GPU_INSTANCE, "*/*/*": COMPUTE_INSTANCE}


def create_group(node: Node, name: str, entities: Names, owned: Owned = BY_ADMIN) -> Definitions:
    # As in DCGM, group names may repeat: a prolog must not fail on the group that an earlier job left behind.
    old = node.definitions
    _require_name(name)
    _require_room(old.groups, limits.GROUPS, "groups")
    group = _with_members(node, Group(old.last_group + 1, name, **asdict(owned)), entities)
    return replace(old, groups={**old.groups, group.id: group}, last_group=group.id)


def add_members(node: Node, group_id: int, entities: Names) -> Definitions:
    old = node.definitions
    group = _with_members(node, _user_group(old, group_id), entities)
    return within_budget(node, replace(old, groups={**old.groups, group.id: group}))


def remove_members(node: Node, group_id: int, entities: Names) -> Definitions:
    old = node.definitions
    group = _user_group(old, group_id)
    listed = {*group.members, *group.removed}
    leaving: set[str | None] = set()
    for name in entities:
        members = _members_named(node, name, listed)
        if not members <= listed:
            raise Refusal(Code.NOT_A_MEMBER, f"{quoted(name)} is not in group {group.id}")
        leaving |= members
    removed = tuple(member for member in group.removed if member not in leaving)
    group = replace(group.without(leaving), removed=removed)
    return replace(old, groups={**old.groups, group.id: group})


def delete_group(node: Node, group_id: int) -> Definitions:
    old = node.definitions
    return old.without_group(_user_group(old, group_id).id)


def create_field_group(
    node: Node, name: str, fields: Names, owned: Owned = BY_ADMIN, as_given: tuple[int, ...] = ()
) -> Definitions:
    old = node.definitions
    _require_name(name)
    _require_room(old.field_groups, limits.FIELD_GROUPS, "field groups")
    for other in old.field_groups.values():
        # Nobody can make an admin's script fail by taking its name first.
        if other.name == name and (other.owner is None or owned.owner is not None):
            raise Refusal(Code.DUPLICATE, f"field group {other.id} already has the name {quoted(name)}")
    group = FieldGroup(old.last_field_group + 1, name, field_ids(fields), as_given, **asdict(owned))
    return replace(old, field_groups={**old.field_groups, group.id: group}, last_field_group=group.id)


def delete_field_group(node: Node, group_id: int) -> Definitions:
    old = node.definitions
    return replace(old, field_groups=without(old.field_groups, old.field_group(group_id).id))


def chosen_fields(node: Node, fields: Names | None, field_group: int | None) -> tuple[int, ...]:
    if fields and field_group is None:
        return field_ids(fields)
    if field_group is not None and not fields:
        if served := node.definitions.field_group(field_group).fields:
            return served
        raise Refusal(Code.NOT_SUPPORTED, f"this engine has none of the fields in field group {field_group}")
    raise Refusal(Code.INVALID, "give either fields or field_group")


def create_watch(
    node: Node, group: int, fields: tuple[int, ...], interval_s: float, max_age_s: float, owned: Owned = BY_ADMIN
) -> Definitions:
    old = node.definitions
    _require_watchable(node, group)
    require_room_for_watch(old)
    watch = Watch(old.last_watch + 1, group, fields, interval_s, max_age_s, **asdict(owned))
    return within_budget(node, replace(old, watches={**old.watches, watch.id: watch}, last_watch=watch.id))


def require_room_for_watch(definitions: Definitions) -> None:
    _require_room(definitions.watches, limits.WATCHES, "watches")


def delete_watch(node: Node, watch_id: int) -> Definitions:
    old = node.definitions
    refuse_if_declared(old, "watches", watch_id)
    return replace(old, watches=without(old.watches, old.watch(watch_id).id))


def live_watch(
    node: Node, fields: tuple[int, ...], interval_s: float, group: int | None, entities: Names | None
) -> tuple[LiveWatch, Callable[[], list[Entity]]]:
    """The watch for a stream, and what gives the entities that it covers at any later time."""
    if entities and group is not None:
        raise Refusal(Code.INVALID, "give either entities or group")
    named = node.find(entities or [])
    require_attached(map(node.describe, named))
    if not entities:
        chosen = group or ALL_GPUS
        _require_watchable(node, chosen)
        return LiveWatch(fields, interval_s, chosen), lambda: node.entities(chosen)

    names = {node.describe(entity).name for entity in named}
    kinds = _wildcard_kinds(entities)

    def covered() -> list[Entity]:
        present = (known for known in node.known if known.is_attached)
        return [known.entity for known in present if known.name in names or known.entity.kind in kinds]

    return LiveWatch(fields, interval_s, entities=None if kinds else tuple(named)), covered


def forget_slot(node: Node, name: str) -> Definitions:
    """Acknowledge that a slot is empty on purpose."""
    old = node.definitions
    bus_id = parse_bus_id(name)
    if bus_id is None or bus_id not in old.slots:
        empty = ", ".join(sorted(old.slots.keys() - node.host.cards.keys())) or "none"
        raise Refusal(Code.UNKNOWN_SLOT, f"{quoted(name)} is not the bus id of a known slot (empty ones: {empty})")
    if bus_id in node.host.cards:
        raise Refusal(Code.CONFLICT, f"slot {bus_id} holds a GPU: only an empty slot can be forgotten")
    return old.without_slot(bus_id)


def forget_entity(node: Node, name: str) -> Definitions:
    """Acknowledge that an entity is gone, or is worse than it was, on purpose."""
    old = node.definitions
    entities = node.find([name]) if name not in old.remembered else [old.remembered[name].entity]
    if any(entity.kind in NVML_KINDS for entity in entities):
        raise Refusal(Code.INVALID, f"{quoted(name)} is a GPU: give its bus id to `dcgmi_py set --forget-slot`")
    paths = {entity.path for entity in entities}
    if not paths & old.remembered.keys():
        raise Refusal(Code.CONFLICT, f"nothing is remembered of {quoted(name)}")
    return replace(old, remembered={path: row for path, row in old.remembered.items() if path not in paths})


def attached_gpus(node: Node, group_id: int, whole: bool = False) -> list[Gpu]:
    """The GPUs that a change to a group acts on. With `whole`, not those of which it has only instances."""
    gpus = node.members(group_id) if whole else node.gpus_under(group_id)
    if gpus:
        return gpus
    if node.entities(group_id):
        raise Refusal(Code.NOT_CONFIGURED, f"group {group_id} has only MIG instances: give a group with their GPUs")
    raise Refusal(Code.DETACHED, f"group {group_id} has no attached GPU: see `dcgmi_py discovery -l -a`")


def _user_group(definitions: Definitions, group_id: int) -> Group:
    if group_id == ALL_GPUS:
        raise Refusal(Code.BUILT_IN, f"group {ALL_GPUS} always holds all attached GPUs, and cannot be changed")
    if group_id == ALL_SWITCHES:
        raise Refusal(Code.BUILT_IN, f"group {ALL_SWITCHES} always holds all NVSwitches, and cannot be changed")
    refuse_if_declared(definitions, "groups", group_id)
    return definitions.group(group_id)


def _members_named(node: Node, name: int | str, listed: set[str]) -> set[str | None]:
    """A member that is not known now, as after a reboot, can only go by what the group holds."""
    for member in (str(name), parse_uuid(name)):
        if member in listed:
            return {member}
    return {node.describe(entity).member for entity in node.find([name])}


def _with_members(node: Node, group: Group, entities: Names) -> Group:
    joining = [node.describe(entity) for entity in node.find(entities)]
    require_attached(joining)
    for each in joining:
        if not each.member:
            raise Refusal(Code.CONFLICT, f"GPU {each.gpu} is {each.state}, and cannot join until its UUID can be read")
        if each.member in group.members:
            name = f"GPU {each.gpu}" if each.entity.kind == GPU else each.name
            raise Refusal(Code.DUPLICATE, f"{name} is already in group {group.id}")
    return group.with_members(entity.member for entity in joining if entity.member)


def _wildcard_kinds(names: Names) -> set[str]:
    """A wildcard, such as `*` or `pci:*`, also takes in the entities that come later."""
    kinds = set()
    for name in names:
        text = str(name).strip().lower()
        if text in _WILDCARDS:
            kinds.add(_WILDCARDS[text])
        elif text.endswith(":*"):
            kinds.add(text.removesuffix(":*"))
    return kinds


def _require_watchable(node: Node, group_id: int) -> None:
    if node.pending(group_id) and not node.entities(group_id):
        raise Refusal(Code.DETACHED, f"every member of group {group_id} is detached")


def _require_name(name: str) -> None:
    if not name.strip() or not name.isprintable() or len(name) > limits.NAME_LENGTH:
        raise Refusal(Code.INVALID, f"name must be 1 to {limits.NAME_LENGTH} printable characters, not {quoted(name)}")


def _require_room(existing: Sized, limit: int, what: str) -> None:
    if len(existing) >= limit:
        raise Refusal(Code.LIMIT, f"the limit of {limit} {what} is reached: delete one first")


def within_budget(node: Node, new: Definitions) -> Definitions:
    after = history_bytes(plan_histories(new, node.sources))
    # What is over the budget already, because GPUs attached, does not bar a change that adds nothing.
    if after > limits.HISTORY_BYTES and after > history_bytes(plan_histories(node.definitions, node.sources)):
        raise Refusal(
            Code.LIMIT,
            f"history would take {after / 2**20:.0f} MiB, over the budget of {limits.HISTORY_BYTES // 2**20} MiB: "
            "use a longer interval_s, a shorter max_age_s, or fewer fields or GPUs",
        )
    return new
