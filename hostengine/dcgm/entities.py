"""DCGM's entities, states and groups, to and from ours."""

from enum import IntEnum
from typing import NamedTuple

from dcgmi_py import types
from hostengine.core.definitions import ALL_GPUS, ALL_SWITCHES
from hostengine.core.entity import COMPUTE_INSTANCE, GPU, GPU_INSTANCE, NVSWITCH, State
from hostengine.dcgm.session import Session
from hostengine.dcgm.status import Failure, Status


class EntityGroup(IntEnum):
    """DCGM's word for a kind of entity."""

    NONE = 0
    GPU = 1
    VGPU = 2
    SWITCH = 3
    GPU_I = 4
    GPU_CI = 5
    LINK = 6
    CPU = 7
    CPU_CORE = 8
    CONNECTX = 9


class EntityStatus(IntEnum):
    UNKNOWN = 0
    OK = 1
    LOST = 4
    DETACHED = 7


class Pair(NamedTuple):
    """It can be assigned to a member of the type `dcgmGroupEntityPair_t`."""

    group: EntityGroup
    id: int


# DCGM has no state for a hung GPU, and gives up on one that is lost.
STATUS_OF_STATE: dict[str, EntityStatus] = {
    State.OK: EntityStatus.OK,
    State.LOST: EntityStatus.LOST,
    State.HUNG: EntityStatus.LOST,
    State.DETACHED: EntityStatus.DETACHED,
}

_GROUP_OF_KIND = {
    GPU: EntityGroup.GPU,
    GPU_INSTANCE: EntityGroup.GPU_I,
    COMPUTE_INSTANCE: EntityGroup.GPU_CI,
    NVSWITCH: EntityGroup.SWITCH,
    "port": EntityGroup.CONNECTX,
}
_PREFIXES: dict[int, str] = {group: kind for kind, group in _GROUP_OF_KIND.items()} | {EntityGroup.CONNECTX: "cx"}
_BUILT_IN_GROUPS = {0x7FFFFFFF: ALL_GPUS, 0x7FFFFFFE: ALL_SWITCHES}


def our_group(group_id: int) -> int:
    """Each built-in group has a second id. All others are the same on both sides."""
    return _BUILT_IN_GROUPS.get(group_id, group_id)


def name_of(entity_group: int, entity_id: int) -> str:
    """A name that the services take. That of an adapter stands for all its ports."""
    if entity_group not in _PREFIXES:
        is_a_kind = EntityGroup.NONE < entity_group <= max(EntityGroup)
        raise Failure(Status.NOT_SUPPORTED if is_a_kind else Status.BADPARAM)
    return f"{_PREFIXES[entity_group]}:{entity_id}"


def pair_of(entry: types.EntityEntry) -> Pair | None:
    """None for what DCGM does not know, such as a PCI bridge. The ports of an adapter share one."""
    group = _GROUP_OF_KIND.get(entry["kind"])
    if group is None:
        return None
    number = entry["dcgm_number"]
    return Pair(group, int(entry["name"].partition(":")[2]) if number is None else number)


async def pairs_by_name(session: Session) -> dict[str, Pair]:
    """By the names that the services give. Detached entities are among them."""
    entries = await session.services.node.list_entities(session.caller)
    return {entry["name"]: pair for entry in entries if (pair := pair_of(entry))}


async def members_of(session: Session, group_id: int, with_detached: bool = False) -> list[Pair]:
    """DCGM's groups keep their GPUs while the driver is detached, so its clients expect to see them."""
    group = await session.services.groups.get_group(session.caller, our_group(group_id))
    if with_detached and group["id"] == ALL_GPUS:
        return [Pair(EntityGroup.GPU, number) for number in await ids_of(session, EntityGroup.GPU)]
    names = group["entities"] + group["pending"] if with_detached else group["entities"]
    pairs = await pairs_by_name(session)
    return list(dict.fromkeys(pairs[name] for name in names if name in pairs))


async def ids_of(session: Session, entity_group: int, only_ok: bool = False) -> list[int]:
    """Of all entities of one kind, in order."""
    entries = await session.services.node.list_entities(session.caller)
    pairs = (pair_of(entry) for entry in entries if entry["state"] == "ok" or not only_ok)
    return sorted({pair.id for pair in pairs if pair and pair.group == entity_group})
