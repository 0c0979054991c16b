"""Field groups."""

from dcgmi_py import types
from hostengine.core.errors import Code, Refusal
from hostengine.dcgm.declaration import DcgmModule, Request, command
from hostengine.dcgm.layouts import Struct
from hostengine.dcgm.members import counted, fill, read_text, require_version, write_text
from hostengine.dcgm.session import Session
from hostengine.dcgm.status import Failure, Status

ONE_GROUP = {"dcgm_core_msg_fieldgroup_op_v1": 1}


@command(DcgmModule.CORE, 38, ONE_GROUP, result="info.cmdRet")
async def create_field_group(session: Session, request: Request) -> None:
    info = _info(request)
    name = read_text(info, "fieldGroupName")
    fields = counted(info.fieldIds, info.numFieldIds)
    try:
        group = await session.services.watches.create_dcgm_field_group(session.caller, name, fields)
    except Refusal as refusal:
        if refusal.code is Code.UNKNOWN_FIELD:
            raise Failure(Status.BADPARAM) from None  # As DCGM answers here.
        raise
    info.fieldGroupId = group["id"]


@command(DcgmModule.CORE, 39, ONE_GROUP, result="info.cmdRet")
async def delete_field_group(session: Session, request: Request) -> None:
    await session.services.watches.delete_field_group(session.caller, _info(request).fieldGroupId)


@command(DcgmModule.CORE, 40, ONE_GROUP, result="info.cmdRet")
async def get_field_group(session: Session, request: Request) -> None:
    info = _info(request)
    group = await session.services.watches.get_field_group(session.caller, info.fieldGroupId)
    _describe(info, group, group["fields"])


@command(DcgmModule.CORE, 49, {"dcgm_core_msg_fieldgroup_get_all_v1": 1}, result="info.cmdRet")
async def list_field_groups(session: Session, request: Request) -> None:
    """What does not fit is left out: DCGM's Python reader asks this at its start, and must not fail on another's."""
    reply = request.message.info.fg
    require_version(reply, 1)
    groups = await session.services.watches.list_field_groups(session.caller)
    for info, group in zip(reply.fieldGroups, groups, strict=False):
        _describe(info, group, group["fields"][: len(info.fieldIds)])
    reply.numFieldGroups = min(len(groups), len(reply.fieldGroups))


def _info(request: Request) -> Struct:
    info = request.message.info.fg
    require_version(info, 1)
    return info


def _describe(info: Struct, group: types.FieldGroup, fields: list[int]) -> None:
    info.fieldGroupId = group["id"]
    info.numFieldIds = fill(info.fieldIds, fields)
    write_text(info, "fieldGroupName", group["name"])
