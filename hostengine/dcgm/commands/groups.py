"""Groups of entities."""

import time

from hostengine.core.definitions import BUILT_IN_GROUPS
from hostengine.core.entity import COMPUTE_INSTANCE, GPU, GPU_INSTANCE, NVSWITCH
from hostengine.core.errors import Code, Refusal
from hostengine.dcgm.declaration import DcgmModule, Request, command
from hostengine.dcgm.entities import members_of, name_of, our_group
from hostengine.dcgm.members import fill, read_text, write_text
from hostengine.dcgm.session import Session
from hostengine.dcgm.status import Failure, Status
from hostengine.services.groups import Members, NewGroup

# What a new group starts with, by its type.
KINDS_OF_TYPE = {
    0: {GPU},
    1: set(),
    2: {NVSWITCH},
    3: {GPU_INSTANCE},
    4: {COMPUTE_INSTANCE},
    5: {GPU, NVSWITCH, GPU_INSTANCE, COMPUTE_INSTANCE},
}


@command(DcgmModule.CORE, 11, {"dcgm_core_msg_create_group_v1": 1}, result="cg.cmdRet")
async def create_group(session: Session, request: Request) -> None:
    new = request.message.cg
    if new.groupType not in KINDS_OF_TYPE:
        raise Failure(Status.BADPARAM)
    members = await _able_to_join(session, KINDS_OF_TYPE[new.groupType])
    wanted = NewGroup.of(name=read_text(new, "groupName"), entities=members)
    group = await session.services.groups.create_group(session.caller, wanted)
    new.newGroupId = group["id"]


@command(DcgmModule.CORE, 13, {"dcgm_core_msg_group_destroy_v1": 1}, result="gd.cmdRet")
async def delete_group(session: Session, request: Request) -> None:
    await session.services.groups.delete_group(session.caller, _changeable(request.message.gd.groupId))


@command(DcgmModule.CORE, 35, {"dcgm_core_msg_add_remove_entity_v1": 1}, result="re.cmdRet")
async def add_to_group(session: Session, request: Request) -> None:
    change = request.message.re
    members = Members.of(entities=[name_of(change.entityGroupId, change.entityId)])
    try:
        await session.services.groups.add_to_group(session.caller, _changeable(change.groupId), members)
    except Refusal as refusal:
        if refusal.code in (Code.DUPLICATE, Code.DETACHED):
            raise Failure(Status.BADPARAM) from None  # As DCGM answers both.
        raise


@command(DcgmModule.CORE, 12, {"dcgm_core_msg_add_remove_entity_v1": 1}, result="re.cmdRet")
async def remove_from_group(session: Session, request: Request) -> None:
    change = request.message.re
    members = Members.of(entities=[name_of(change.entityGroupId, change.entityId)])
    await session.services.groups.remove_from_group(session.caller, _changeable(change.groupId), members)


@command(DcgmModule.CORE, 15, {"dcgm_core_msg_group_get_all_ids_v1": 1}, result="groups.cmdRet")
async def list_groups(session: Session, request: Request) -> None:
    groups = await session.services.groups.list_groups(session.caller)
    reply = request.message.groups
    reply.numGroups = fill(reply.groupIds, sorted({*BUILT_IN_GROUPS, *(group["id"] for group in groups)}))


@command(
    DcgmModule.CORE,
    16,
    {"dcgm_core_msg_group_get_info_v1": 1, "dcgm_core_msg_group_get_info_v2": 2},
    result="gi.cmdRet",
)
async def get_group(session: Session, request: Request) -> None:
    reply = request.message.gi
    group = await session.services.groups.get_group(session.caller, our_group(reply.groupId))
    write_text(reply.groupInfo, "groupName", group["name"])
    members = await members_of(session, reply.groupId, with_detached=True)
    reply.groupInfo.count = fill(reply.groupInfo.entityList, members)
    reply.timestamp = time.time_ns() // 1000  # Clients take it for the start of their next read of values.


def _changeable(group_id: int) -> int:
    """A built-in group is refused as such, before the question of whose it is."""
    if our_group(group_id) in BUILT_IN_GROUPS:
        raise Failure(Status.NOT_CONFIGURED)
    return group_id


async def _able_to_join(session: Session, kinds: set[str]) -> list[str]:
    """Lost and hung GPUs are among them, or the group's health would pass. Only one without a UUID cannot join."""
    node = session.services.node
    unopened = {f"{GPU}:{gpu['id']}" for gpu in await node.list_gpus(session.caller) if not gpu["uuid"]}
    return [
        entry["name"]
        for entry in await node.list_entities(session.caller)
        if entry["kind"] in kinds and entry["state"] != "detached" and entry["name"] not in unopened
    ]
